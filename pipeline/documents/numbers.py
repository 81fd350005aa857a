"""Numbers, in digits or in English words, each with the values that it may stand for."""

import re
import unicodedata
from collections.abc import Iterator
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
