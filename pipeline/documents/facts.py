"""What a rewrite must not lose or invent: URLs, e-mail addresses, dates and numbers, each in one spelling."""

import re
import unicodedata
from collections.abc import Callable

Facts = dict[str, set[str]]  # by kind

_MONTH_NAMES = "January February March April May June July August September October November December"
_MONTHS = {name[:3]: number for number, name in enumerate(_MONTH_NAMES.split(), 1)}
_MONTH = "|".join([*_MONTH_NAMES.split(), _MONTH_NAMES.upper().replace(" ", "|"), "Sept", *_MONTHS])
_DAY = r"(?:[12]\d|3[01]|0?[1-9])(?:st|nd|rd|th)?\b"

_DIGIT = re.compile(r"\d")
_DIGITS = re.compile(r"\d+")
_ANY_MONTH = re.compile(_MONTH)
_URL = re.compile(r"(?:https?://|s?ftp://|www\.)[!#-&(-;=?-Z\\^_a-z~\xc0-\u052f]+")
_EMAIL = re.compile(r"(?<![\w.%+-])[\w.%+-]++@[\w-]++(?:\.[\w-]++)+", re.ASCII)
_DATE_IN_DIGITS = re.compile(
    r"\d(?<![\d.]\d)(?:\d{3}([-/.])\d\d?\1\d\d?|\d?([-/.])\d\d?\2\d{4}|\d{3}年\d\d?月\d\d?)(?!\d)"
)
_DATE_IN_WORDS = re.compile(
    rf"\b(?:(?:{_DAY}(?: day)?(?: of)?\s(?:{_MONTH})\b|(?:{_MONTH})\.?\s{_DAY})(?:\.?,?\s\d{{4}}\b)?"
    rf"|(?:{_MONTH})\.?,?\s\d{{4}}\b)"
)
_NUMBER = re.compile(r"\d\d*+(?:[.,]\d++|[\xa0\u202f]\d{3}\b)*+")
_LIST_NUMBER = re.compile(r"\n[ \t]*+\d\d?[.)](?=\s)")
_THOUSANDS = re.compile(r"[,\xa0\u202f](?=\d{3}(?!\d))")
_NO_CENTS = re.compile(r"\.00?$")

_UNITS = (
    "zero one two three four five six seven eight nine ten "
    "eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_NUMBER_WORDS = {word: number for number, word in enumerate(_UNITS.split())} | {
    word: 10 * number for number, word in enumerate(_TENS.split(), 2)
}
_NUMBER_WORD = re.compile(
    rf"\b(?:({_TENS.replace(' ', '|')})(?:[- ]({'|'.join(_UNITS.split()[1:10])}))?|({_UNITS.replace(' ', '|')}))\b"
)


def facts_in(text: str) -> Facts:
    """Each fact is of one kind: a date's digits are no numbers. Cheap looks spare most texts the costly patterns."""
    facts: Facts = {"url": set(), "email": set(), "date": set(), "number": set()}

    def take(kind: str, pattern: re.Pattern[str], spelling: Callable[[str], str]) -> str:
        found = {spelling(match[0]) for match in pattern.finditer(text)}
        facts[kind] |= found
        return pattern.sub(" ", text) if found else text

    if "://" in text or "www." in text:
        text = take("url", _URL, _url)
    if "@" in text:
        text = take("email", _EMAIL, str.lower)
    if _DIGIT.search(text):
        text = take("date", _DATE_IN_DIGITS, _date_in_digits)
        if _ANY_MONTH.search(text):
            text = take("date", _DATE_IN_WORDS, _date_in_words)
        facts["number"] = set(map(_number, _NUMBER.findall(_LIST_NUMBER.sub("\n", f"\n{text}"))))
    return facts


def numbers_in_words(text: str) -> set[str]:
    """In English, and below a hundred."""
    return {str(sum(_NUMBER_WORDS[word] for word in words if word)) for words in _NUMBER_WORD.findall(text.lower())}


def _url(url: str) -> str:
    return url.rstrip(".,;:!?)*_/")


def _date_in_digits(date: str) -> str:
    first, second, third = map(int, _DIGITS.findall(date))
    if first > 31:
        return f"{first}-{second}-{third}"
    if first > 12 or first == second or "." in date:
        return f"{third}-{second}-{first}"
    return f"{third}-{first}-{second}" if second > 12 else f"{first}/{second}/{third}"  # which is the month?


def _date_in_words(date: str) -> str:
    numbers = list(map(int, _DIGITS.findall(date)))
    year, day = max(numbers), min(numbers)
    month = _MONTHS[_ANY_MONTH.findall(date)[0][:3].title()]
    return f"{year if year > 31 else ''}-{month}-{day if day <= 31 else ''}"


def _number(number: str) -> str:
    if not number.isascii():
        number = "".join(str(unicodedata.decimal(sign, sign)) for sign in number)
    return number if number.isdigit() else _NO_CENTS.sub("", _THOUSANDS.sub("", number))
