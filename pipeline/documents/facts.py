"""What a rewrite must not lose or invent: URLs, e-mail addresses, dates and numbers, however they are spelled."""

import re
import unicodedata
from collections.abc import Callable, Iterator
from decimal import Decimal
from itertools import takewhile
from typing import NamedTuple


class Fact(NamedTuple):
    readings: tuple[str, ...]  # two facts are the same if they share one
    parts: tuple[str, ...] = ()  # the numbers that it may be taken apart into


_SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_SHORT_SCALES = {"k": 10**3, "m": 10**6, "b": 10**9, "bn": 10**9}  # or a unit
_NUMBER = re.compile(
    r"(?P<label>(?:\b(?:section|clause|article|version|figure|table)s?|§|\bv) ?)?"
    r"(?P<minus>(?<![\w)\]%.-])(?<!\d )[-\u2212]|\bminus )?"
    r"(?P<digits>(?:(?<![^\s$])\.)?(?:\d{1,3}(?:[ '\u2019\xa0\u202f]\d{3}(?!\d))++|\d++)(?:[.,]\d++)*+)"
    rf"(?:\s(?P<scale>{'|'.join(_SCALES)})\b|(?P<short>{'|'.join(_SHORT_SCALES)})\b)?",
)
# With a decimal point, and with a decimal comma.
_NOTATIONS = [
    re.compile(rf"(\d*|[1-9]\d{{0,2}}(?:[{group}]\d{{2,3}})*[{group}]\d{{3}})(?:{point}(\d+))?")
    for group, point in ((", '\u2019\xa0\u202f", r"\."), (". '\u2019\xa0\u202f", ","))
]
_LIST_NUMBER = re.compile(r"^[ \t>#*]*+\(?\d\d?[.)]\**(?=\s)", re.MULTILINE)
_TIME = re.compile(r"(?<![\d:])(\d\d?):(\d\d)(?![\d:])")
_RAISED = re.compile("[\xb2\xb3\xb9\xbc-\xbe\u2070-\u2089\u2150-\u215e]+")  # also lowered digits, and fractions

_UNITS = (
    "zero one two three four five six seven eight nine ten "
    "eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_VALUES = {word: value for value, word in enumerate(_UNITS.split())}
_VALUES |= {word: 10 * value for value, word in enumerate(_TENS.split(), 2)}
_VALUES |= {re.sub("y$", "ie", word) + "th": value for word, value in _VALUES.items()}
_VALUES |= {"first": 1, "second": 2, "third": 3, "fifth": 5, "eighth": 8, "ninth": 9, "twelfth": 12}
_VALUES |= {"once": 1, "twice": 2, "dozen": 12}
_WORD = rf"(?:{'|'.join([*_VALUES, *_SCALES])})\b"
_WORDS = re.compile(rf"\b{_WORD}(?:(?:-|\s+(?:and\s+)?){_WORD}){{0,16}}")
_BRACKETED = re.compile(rf"(?:\b{_WORD}\s)?\(\d\d?\)")  # "two (2) days" is no item


def numbers_in(text: str) -> set[Fact]:
    """Those in digits, but for the numbers of a list's items."""
    text = text.lower()
    if "(2)" in text:
        marks = set(takewhile(text.__contains__, (f"({item})" for item in range(1, 20))))
        text = _BRACKETED.sub(lambda own: " " if own[0] in marks else own[0], text)
    if ":" in text:
        text = _TIME.sub(lambda time: f"{int(time[1])}:{time[2]}".removesuffix(":00"), text)
    return set(map(_number, _NUMBER.finditer(_LIST_NUMBER.sub("", text))))


def with_plain_digits(text: str) -> str:
    """For the digits of other scripts, and for signs such as ² and ½."""
    if text.isascii():
        return text
    text = _RAISED.sub(lambda signs: f" {unicodedata.normalize('NFKC', signs[0])} ", text)
    return re.sub(r"[^\D0-9]", lambda digit: str(int(digit[0])), text)


def numbers_in_words(text: str) -> set[str]:
    return {str(value) for words in _WORDS.findall(text.lower()) for value in _values(re.split(r"[-\s]+", words))}


def _number(match: re.Match[str]) -> Fact:
    label, minus, digits, scale, short = match.groups()
    is_grouped = re.fullmatch(r"\d{1,3}(,\d{3})+", digits)
    parts = tuple(re.split("[, ]", digits)) if (" " in digits or "," in digits) and not is_grouped else ()
    is_name = label and not (scale or short or is_grouped)
    if is_name or len(digits) > 24 or (digits.isdigit() and not (minus or scale or short)):
        return Fact((digits,), parts)  # section 1.10 isn't section 1.1, nor 007 just 7
    notations = filter(None, (notation.fullmatch(digits) for notation in _NOTATIONS))
    values = [Decimal(f"0{re.sub(r'[^0-9]', '', read[1])}.{read[2] or 0}") for read in notations][:1]
    values = [value * _SCALES.get(scale, 1) for value in values]
    if short:  # an amount of money has no unit
        is_money = match.string.endswith(("$", "€", "£"), 0, match.start("digits"))
        values = [*([] if is_money else values), *(value * _SHORT_SCALES[short] for value in values)]
    signs = ["-", ""] if minus == "minus " else ["-"] if minus else [""]
    readings = [f"{sign}{value.normalize():f}" for sign in signs for value in values]
    return Fact((*readings, *([] if minus or scale or short else [digits])) or (digits,), parts)


def _values(words: list[str]) -> Iterator[int]:
    """Of the numbers that these words spell, one after another."""
    total = group = 0
    room = 100  # what the next word must be below to belong to the same number
    for at, word in enumerate(words):
        if word == "and":
            if room == 100:  # as in "between one hundred and five"
                yield total + group
            room = room if room == 100 else 0
        elif word in _SCALES:
            group, room = (group or 1) * _SCALES[word], 100
            if word != "hundred":
                total, group = total + group, 0
        else:
            if at and _VALUES[word] >= room:
                yield total + group
                total = group = 0
            group, room = group + _VALUES[word], 10 if _VALUES[word] >= 20 else 0
    yield total + group


Facts = dict[str, set[Fact]]  # by kind

_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTHS = {name[:3]: number for number, name in enumerate(_MONTH_NAMES.split(), 1)}
_MONTH = rf"(?!may\b(?![\s\d,a-z]{{0,7}}\d{{4}}))(?i:{'|'.join([*_MONTH_NAMES.split(), 'sept', *_MONTHS])})"
_DAY = r"(?:[12]\d|3[01]|0?[1-9])(?:st|nd|rd|th)?\b"
_GAP, _COMMA = r"(?:\s{1,3}|-)", r"\.?(?:\s?,\s{0,3}|\s{1,3}(?:of\s)?|-)"

_DIGIT = re.compile(r"\d")
_DIGITS = re.compile(r"\d+")
_ANY_MONTH = re.compile("|".join(_MONTHS))
_URL_SIGN = r"[!#-&*-;=?-Z\\^_a-z~\xc0-\u052f]"
_URL_REST = rf"(?:{_URL_SIGN}|\({_URL_SIGN}*+\))"  # a bracket that it didn't open is the text's
_URL = re.compile(rf"(?i:https?://|s?ftp://|(?<![\w@])www\.){_URL_REST}++")
_BARE_URL = re.compile(rf"(?<![\w.-])(?:[\w-]++\.){{1,8}}(?:com|org|gov|edu)\b(?:/{_URL_REST}*+)?", re.ASCII)
_EMAIL = re.compile(r"(?<![\w.%+\xc0-\u024f-])[\w.%+\xc0-\u024f-]++@[\w-]++(?:\.[\w-]++)+", re.ASCII)
_DATE_IN_DIGITS = re.compile(
    r"\d(?<![\d.]\d)(?:\d{3}([-/.])\d\d?\1\d\d?|\d?([-/.])\d\d?\2\d{4}|\d?/\d\d?/\d\d|\d{3}年\d\d?月\d\d?)(?!\d)"
)
_DATE_IN_WORDS = re.compile(
    rf"\b(?:(?:{_DAY}(?: day)?(?: of)?{_GAP}{_MONTH}\b|{_MONTH}\.?{_GAP}(?:the )?{_DAY})(?:{_COMMA}\d{{4}}\b)?"
    rf"|{_MONTH}{_COMMA}\d{{4}}\b)"
)


def facts_in(text: str) -> Facts:
    """Each fact is of one kind: a date's digits are no numbers. Cheap looks spare most texts the costly patterns."""
    facts: Facts = {"url": set(), "email": set(), "date": set(), "number": set()}

    def take(kind: str, pattern: re.Pattern[str], read: Callable[[str], Fact]) -> str:
        found = {read(match[0]) for match in pattern.finditer(text)}
        facts[kind] |= found
        return pattern.sub(" ", text) if found else text

    if "://" in text or "www." in text:
        text = take("url", _URL, _url)
    if "@" in text:
        text = take("email", _EMAIL, lambda address: Fact((address.lower().strip("_"),)))
    if any(ending in text for ending in (".com", ".org", ".gov", ".edu")):
        text = take("url", _BARE_URL, _url)
    text = with_plain_digits(text)
    if _DIGIT.search(text):
        text = take("date", _DATE_IN_DIGITS, _date_in_digits)
        if _ANY_MONTH.search(text.lower()):
            text = take("date", _DATE_IN_WORDS, _date_in_words)
        facts["number"] = numbers_in(text)
    return facts


def differences(before: Facts, after: Facts) -> tuple[Facts, Facts]:
    """What is lost, and what is invented."""
    lost, invented = missing(before, after), missing(after, before)
    _settle_parts(lost, invented, after)
    _settle_parts(invented, lost, before)
    return lost, invented


def missing(facts: Facts, others: Facts) -> Facts:
    known = {kind: _readings(own) for kind, own in others.items()}
    return {kind: {fact for fact in own if known[kind].isdisjoint(fact.readings)} for kind, own in facts.items()}


def _readings(facts: set[Fact]) -> set[str]:
    return {reading for fact in facts for reading in fact.readings}


def _settle_parts(odd: Facts, other_odd: Facts, other: Facts) -> None:
    """One text's fact may be the other's loose numbers: a date whose month is misspelt or foreign, or `1,2,3`."""
    loose = _readings(other_odd["number"])
    present = _readings(other["number"]).union(*(date.parts[1:] for date in other["date"]))
    used: set[str] = set()
    for facts in odd.values():
        settled = {fact for fact in facts if present.issuperset(fact.parts) and not loose.isdisjoint(fact.parts)}
        facts -= settled
        used.update(*(fact.parts for fact in settled))
    other_odd["number"] = {fact for fact in other_odd["number"] if used.isdisjoint(fact.readings)}


def _url(url: str) -> Fact:
    scheme, _, rest = url.rstrip(".,;:!?*_/").rpartition("://")
    host, slash, path = rest.partition("/")
    place = host.lower().removeprefix("www.") + slash + path
    return Fact(tuple(f"{own}://{place}" for own in ([scheme.lower()] if scheme else ["http", "https"])))


def _date_in_digits(date: str) -> Fact:
    first, second, third = map(int, _DIGITS.findall(date))
    if first > 31:
        return _date(first, second, third)
    year = third if third > 99 else third + (2000 if third < 70 else 1900)
    if first > 12 or first == second or "." in date:
        return _date(year, second, first)
    if second > 12:
        return _date(year, first, second)
    # Either may be the month. That agrees with a date that tells, but not with the same digits swapped.
    return Fact((f"{year}-{first}-{second}", f"{year}-{second}-{first} or swapped"))


def _date_in_words(date: str) -> Fact:
    numbers = list(map(int, _DIGITS.findall(date)))
    year, day = max(numbers), min(numbers)
    month = _MONTHS[_ANY_MONTH.findall(date.casefold())[0]]
    if day <= 31 < year:
        return _date(year, month, day)
    return Fact((f"{year}-{month}-" if year > 31 else f"-{month}-{day}",))


def _date(year: int, month: int, day: int) -> Fact:
    return Fact((f"{year}-{month}-{day}", f"{year}-{month}-{day} or swapped"), (str(day), str(year)))
