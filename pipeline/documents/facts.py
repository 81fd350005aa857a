"""What a rewrite must not lose or invent: URLs, e-mail addresses, dates and numbers, however they are spelled."""

import re
from collections.abc import Callable

from .numbers import Fact, numbers_in, with_plain_digits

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
