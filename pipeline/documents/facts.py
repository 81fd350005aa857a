"""What a rewrite must not lose or invent: URLs, e-mail addresses, dates and numbers, however they are spelled."""

import math
import re
import unicodedata
from collections.abc import Callable, Iterator
from decimal import Decimal
from itertools import takewhile
from typing import NamedTuple

_SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_SCALES |= {f"{word}{plural}": value for word, value in (("lakh", 10**5), ("crore", 10**7)) for plural in ("", "s")}
_SHORT_SCALES = {"k": 10**3, "m": 10**6, "b": 10**9, "bn": 10**9, "cr": 10**7}  # each may also be a unit, as in 5m
_NUMBER = re.compile(
    r"(?P<label>(?:\b(?:section|clause|article|version|figure|table)s?|§|\bv) ?)?"
    r"(?P<minus>(?<![\w)\]%.-])(?<!\d )[-\u2212]|\bminus )?"
    r"(?P<digits>(?:(?<![^\s$])\.)?(?:\d{1,3}(?:[ '\u2019\xa0\u202f]\d{3}(?!\d))++|\d++)(?:[.,]\d++)*+)"
    rf"(?:(?P<scales>(?:[\s-]?(?:{'|'.join(_SCALES)})\b){{1,2}})"
    rf"|(?: (?=bn|cr))?(?P<short>{'|'.join(_SHORT_SCALES)})\b)?",
)
# With a decimal point, and with a decimal comma.
_NOTATIONS = [
    re.compile(rf"(\d*|[1-9]\d{{0,2}}(?:[{group}]\d{{2,3}})*[{group}]\d{{3}})(?:{point}(\d+))?")
    for group, point in ((", '\u2019\xa0\u202f", r"\."), (". '\u2019\xa0\u202f", ","))
]
_LIST_NUMBER = re.compile(r"^[ \t>#*]*+\(?\d\d?[.)]\**(?=\s)", re.MULTILINE)
_TIME = re.compile(r"(?<![\d:])(\d\d?):(\d\d)(?![\d:])")
_SPECIAL_DIGITS = re.compile(
    "[\xb2\xb3\xb9\xbc-\xbe\u2070-\u2089\u2150-\u215e]+"
)  # superscripts, subscripts and fractions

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
_BRACKETED = re.compile(rf"(?:\b{_WORD}\s)?\(\d\d?\)")  # "two (2) days" is no list item

_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTHS = {name[:3]: number for number, name in enumerate(_MONTH_NAMES.split(), 1)}
_MONTH = rf"(?!may\b(?![\s\d,a-z]{{0,7}}\d{{4}}))(?i:{'|'.join([*_MONTH_NAMES.split(), 'sept', *_MONTHS])})"
_DAY = r"(?:[12]\d|3[01]|0?[1-9])(?:st|nd|rd|th)?\b"
_GAP = r"(?:\s{1,3}|-)"
_DAY_WITH_POINT = rf"{_DAY}\. ?(?!{_MONTH}\.?{_GAP}{_DAY})"  # 4. April, but not in "see 4. April 5 is next"
_COMMA = r"\.?(?:\s?,\s{0,3}|\s{1,3}(?:of\s)?|-)"

_DIGIT = re.compile(r"\d")
_DIGITS = re.compile(r"\d+")
_ANY_MONTH = re.compile("|".join(_MONTHS))
_URL_CHARACTER = r"[!#-&*-;=?-Z\\^_a-z~\xc0-\u052f]"
_URL_REST = rf"(?:{_URL_CHARACTER}|\({_URL_CHARACTER}*+\))"  # an unmatched bracket ends the URL
_URL = re.compile(rf"(?i:https?://|s?ftp://|(?<![\w@])www\.){_URL_REST}++")
_BARE_URL = re.compile(rf"(?<![\w.-])(?:[\w-]++\.){{1,8}}(?:com|org|gov|edu)\b(?:/{_URL_REST}*+)?", re.ASCII)
_EMAIL = re.compile(r"(?<![\w.%+\xc0-\u024f-])[\w.%+\xc0-\u024f-]++@[\w-]++(?:\.[\w-]++)+", re.ASCII)
_DATE_IN_DIGITS = re.compile(
    r"\d(?<![\d.]\d)(?:\d{3}([-/.])\d\d?\1\d\d?|\d?([-/]|\. ?)\d\d?\2\d{4}|\d?/\d\d?/\d\d|\d{3}年\d\d?月\d\d?)(?!\d)"
)
_DATE_IN_WORDS = re.compile(
    rf"\b(?:(?:(?:{_DAY}(?: day)?(?: of)?{_GAP}|{_DAY_WITH_POINT}){_MONTH}\b|{_MONTH}\.?{_GAP}(?:the )?{_DAY})"
    rf"(?:{_COMMA}\d{{4}}\b)?|{_MONTH}{_COMMA}\d{{4}}\b)"
)


class Fact(NamedTuple):
    """A URL, an address, a date or a number that was found in a text."""

    readings: tuple[str, ...]  # its normalized forms; two facts are the same if they share one
    parts: tuple[str, ...] = ()  # the numbers that it may be taken apart into


Facts = dict[str, set[Fact]]  # by kind


def facts_in(text: str) -> Facts:
    """Each fact is of one kind, so that a date's digits don't also count as numbers.

    The substring tests let most texts skip the costly patterns.
    """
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
    text = _with_ascii_digits(text)
    if _DIGIT.search(text):
        text = take("date", _DATE_IN_DIGITS, _date_in_digits)
        if _ANY_MONTH.search(text.lower()):
            text = take("date", _DATE_IN_WORDS, _date_in_words)
        facts["number"] = _numbers_in(text)
    return facts


def differences(before: Facts, after: Facts) -> tuple[Facts, Facts]:
    """What is lost, and what is invented."""
    lost = missing(before, after)
    invented = missing(after, before)
    _cancel_split_facts(lost, invented, after)
    _cancel_split_facts(invented, lost, before)
    return lost, invented


def missing(facts: Facts, others: Facts) -> Facts:
    """Those of `facts` that `others` lacks."""
    known = {kind: _readings(found) for kind, found in others.items()}
    return {kind: {fact for fact in found if known[kind].isdisjoint(fact.readings)} for kind, found in facts.items()}


def numbers_in_words(text: str) -> set[str]:
    return {
        str(value) for words in _WORDS.findall(text.lower()) for value in _spelled_values(re.split(r"[-\s]+", words))
    }


def _readings(facts: set[Fact]) -> set[str]:
    return {reading for fact in facts for reading in fact.readings}


def _cancel_split_facts(unmatched: Facts, other_unmatched: Facts, other: Facts) -> None:
    """Drop, in place, each unmatched fact that the other text has as separate numbers, and those numbers too.

    This happens to `1,2,3`, and to a date whose month is misspelled or in another language.
    """
    loose = _readings(other_unmatched["number"])
    present = _readings(other["number"]).union(*(date.parts[1:] for date in other["date"]))
    used: set[str] = set()
    for facts in unmatched.values():
        matched = {fact for fact in facts if present.issuperset(fact.parts) and not loose.isdisjoint(fact.parts)}
        facts -= matched
        used.update(*(fact.parts for fact in matched))
    other_unmatched["number"] = {fact for fact in other_unmatched["number"] if used.isdisjoint(fact.readings)}


def _numbers_in(text: str) -> set[Fact]:
    """The numbers that are written in digits, except those that number a list's items."""
    text = text.lower()
    if "(2)" in text:
        # (1), (2) and so on number a list, for as long as none is skipped.
        markers = set(takewhile(text.__contains__, (f"({item})" for item in range(1, 20))))
        text = _BRACKETED.sub(lambda match: " " if match[0] in markers else match[0], text)
    if ":" in text:
        text = _TIME.sub(lambda time: f"{int(time[1])}:{time[2]}".removesuffix(":00"), text)
    return set(map(_number, _NUMBER.finditer(_LIST_NUMBER.sub("", text))))


def _with_ascii_digits(text: str) -> str:
    """Convert the digits of other scripts, and characters such as ² and ½."""
    if text.isascii():
        return text
    text = _SPECIAL_DIGITS.sub(lambda signs: f" {unicodedata.normalize('NFKC', signs[0])} ", text)
    return re.sub(r"[^\D0-9]", lambda digit: str(int(digit[0])), text)


def _number(match: re.Match[str]) -> Fact:
    label, minus, digits, scales, short_scale = match.groups()
    is_grouped = re.fullmatch(r"\d{1,3}(,\d{3})+", digits)
    parts = tuple(re.split("[, ]", digits)) if (" " in digits or "," in digits) and not is_grouped else ()
    is_name = label and not (scales or short_scale or is_grouped)
    is_bare = not (minus or scales or short_scale)
    if is_name or len(digits) > 24 or (is_bare and digits.isdigit()):
        return Fact((digits,), parts)  # section 1.10 isn't section 1.1, and 007 isn't 7
    value = _decimal(digits)
    if value is None:
        return Fact((digits,), parts)

    values = [value]
    if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", digits) and not (scales or short_scale):
        values.append(value * 1000)  # much of the world writes 12,500 as 12.500
    if scales:
        values = [value * math.prod(_SCALES[word] for word in re.findall(r"\w+", scales))]
    if short_scale:
        scaled = value * _SHORT_SCALES[short_scale]
        is_money = match.string.endswith(("$", "€", "£"), 0, match.start("digits"))
        values = [scaled] if is_money else [value, scaled]  # 5m may be metres, but $5m can't
    signs = ["-"] if minus else [""]
    if minus == "minus ":  # the word may also mean a subtraction
        signs.append("")
    readings = [f"{sign}{value.normalize():f}" for sign in signs for value in values]
    if is_bare:
        readings.append(digits)
    return Fact(tuple(readings), parts)


def _decimal(digits: str) -> Decimal | None:
    """The value in the first notation that fits."""
    for notation in _NOTATIONS:
        if match := notation.fullmatch(digits):
            whole = re.sub(r"[^0-9]", "", match[1])
            return Decimal(f"0{whole}.{match[2] or 0}")
    return None


def _spelled_values(words: list[str]) -> Iterator[int]:
    """The values of the numbers that these words spell, one after another."""
    total = 0  # of the finished groups, such as "two thousand"
    group = 0
    limit = 100  # the next word belongs to the same number only if its value is below this
    for index, word in enumerate(words):
        if word == "and":
            if limit == 100:  # the number may end here, as in "between one hundred and five"
                yield total + group
            else:
                limit = 0
        elif word in _SCALES:
            group = (group or 1) * _SCALES[word]
            limit = 100
            if word != "hundred":
                total += group
                group = 0
        else:
            value = _VALUES[word]
            if index > 0 and value >= limit:
                yield total + group
                total = group = 0
            group += value
            limit = 10 if value >= 20 else 0
    yield total + group


def _url(url: str) -> Fact:
    scheme, _, rest = url.rstrip(".,;:!?*_/").rpartition("://")
    host, slash, path = rest.partition("/")
    address = host.lower().removeprefix("www.") + slash + path
    schemes = [scheme.lower()] if scheme else ["http", "https"]
    return Fact(tuple(f"{scheme}://{address}" for scheme in schemes))


def _date_in_digits(date: str) -> Fact:
    first, second, third = map(int, _DIGITS.findall(date))
    if first > 31:
        return _date(first, second, third)
    year = third
    if year <= 99:
        year += 2000 if year < 70 else 1900
    if first > 12 or first == second or "." in date:
        return _date(year, second, first)
    if second > 12:
        return _date(year, first, second)
    # Either may be the month. These readings match an unambiguous date in either order, but not the digits swapped.
    return Fact((f"{year}-{first}-{second}", f"{year}-{second}-{first} or swapped"))


def _date_in_words(date: str) -> Fact:
    numbers = list(map(int, _DIGITS.findall(date)))
    year = max(numbers)
    day = min(numbers)
    month = _MONTHS[_ANY_MONTH.findall(date.casefold())[0]]
    if day <= 31 < year:
        return _date(year, month, day)
    return Fact((f"{year}-{month}-" if year > 31 else f"-{month}-{day}",))


def _date(year: int, month: int, day: int) -> Fact:
    return Fact((f"{year}-{month}-{day}", f"{year}-{month}-{day} or swapped"), (str(day), str(year)))
