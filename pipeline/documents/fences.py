"""Fenced code and front matter, found line by line in any text. Stored runs depend on where this cuts."""

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from ..config.sections import Block

# A fence may stand in a quotation or a list.
_FENCE = re.compile(r"^(\ufeff?[ \t>]*+(?:(?:[-*+]|\d{1,9}[.)]) ++)?)(`{3,}+|~{3,}+)(.*)", re.MULTILINE)
# `---` starts front matter only if a key, a TOML table or a JSON object follows it, perhaps below comments.
_FIRST_KEY = r"""\n(?:#[^\n]*+\n\s*+)*+[ \t]*+(?:[^\n:=]{1,80}+[:=]|[\[{])"""
FRONT_MATTER = re.compile(
    rf"\ufeff?\s*+(---|\+\+\+)[ \t\r]*+(?={_FIRST_KEY}).*?\n(?:\1|\.\.\.)[ \t\r]*+(?=\n|\Z)", re.DOTALL
)


class Fence(NamedTuple):
    """A fenced block, as offsets into the text. `code` leaves out the fence lines."""

    start: int
    stop: int
    code: slice


def prose_spans(text: str, leaving_out: Collection[Block]) -> Iterator[tuple[int, int]]:
    """The start and stop of each stretch of text between the blocks that are left out."""
    start = 1 if text.startswith("\ufeff") else 0
    front_matter = FRONT_MATTER.match(text)
    if front_matter and "front_matter" in leaving_out:
        start = front_matter.end()
    if "code_fences" in leaving_out:
        for fence in code_fences(text, front_matter.end() if front_matter else 0):
            yield start, fence.start
            start = fence.stop
    yield start, len(text)


def code_fences(text: str, start: int = 0, characters: str = "`~") -> Iterator[Fence]:
    opening = None
    quote_depth = 0
    for line in _FENCE.finditer(text, start):
        if opening is None:
            if line[2][0] in characters and _opens(line):
                opening = line
                quote_depth = line[1].count(">")
        elif _closes(line, opening, quote_depth):
            yield Fence(opening.start(), line.end(), slice(opening.end() + 1, line.start()))
            opening = None
    # An open fence runs to the end. But a lone line of tildes is more often a horizontal rule.
    if opening and opening[2][0] == "`":
        yield Fence(opening.start(), len(text), slice(opening.end() + 1, len(text)))
    elif opening:
        yield from code_fences(text, opening.end(), "`")


def tildes_underline(line: str, tildes: int) -> bool:
    """Whether so many tildes below `line` make a title of it, as in reStructuredText, and open no fence."""
    title = line.strip()
    return len(title) > 3 and title[0] != "~" and title[-1] not in ":." and 0 <= tildes - len(title) <= 2


def _opens(line: re.Match[str]) -> bool:
    _, marks, rest = line.groups()
    if marks[0] == "`":
        return "`" not in rest
    text = line.string
    end = max(0, line.start() - 1)
    line_before = text[text.rfind("\n", 0, end) + 1 : end]
    return bool(rest.strip()) or not tildes_underline(line_before, len(marks))


def _closes(line: re.Match[str], opening: re.Match[str], quote_depth: int) -> bool:
    """A fence that is nested deeper than the opening one, in a list or a quotation, is part of the code."""
    indent, marks, rest = line.groups()
    is_level = not indent.strip(" \t>") and indent.count(">") <= quote_depth and len(indent) < _width(opening, 1) + 4
    is_alike = marks[0] == opening.string[opening.start(2)] and len(marks) >= _width(opening, 2)
    return is_level and is_alike and not rest.strip()


def _width(match: re.Match[str], group: int) -> int:
    """A group's length. It may be long, so it isn't copied for each later line."""
    return match.end(group) - match.start(group)
