"""The parts of a Markdown document that aren't prose: fenced code and front matter."""

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from ..config.documents import Block

# A fence may stand in a quotation or a list.
_FENCE = re.compile(r"^(\ufeff?[ \t>]*+(?:(?:[-*+]|\d{1,9}[.)]) ++)?)(`{3,}+|~{3,}+)(.*)", re.MULTILINE)
# A rule that is followed by a blank line is only a rule.
_FRONT_MATTER = re.compile(r"\ufeff?(---|\+\+\+)[ \t\r]*+(?=\n[^\r\n]).*?\n(?:\1|\.\.\.)[ \t\r]*+(?=\n|\Z)", re.DOTALL)


class Fence(NamedTuple):
    start: int
    stop: int
    code: slice


def code_fences(text: str, start: int = 0) -> Iterator[Fence]:
    opening = None
    for line in _FENCE.finditer(text, start):
        indent, marks, rest = line.groups()
        if opening is None:
            opening = None if marks[0] == "`" and "`" in rest else line
        elif marks.startswith(opening[2]) and not rest.strip() and len(indent) < len(opening[1]) + 4:
            yield Fence(opening.start(), line.end(), slice(opening.end() + 1, line.start()))
            opening = None
    # An open fence runs to the end. But a lone line of tildes is more often a rule or an underline.
    if opening and opening[2][0] == "`":
        yield Fence(opening.start(), len(text), slice(opening.end() + 1, len(text)))


def prose_spans(text: str, leaving_out: Collection[Block]) -> Iterator[tuple[int, int]]:
    start = int(text.startswith("\ufeff"))
    front_matter = _FRONT_MATTER.match(text)
    if front_matter and "front_matter" in leaving_out:
        start = front_matter.end()
    if "code_fences" in leaving_out:
        for fence in code_fences(text, front_matter.end() if front_matter else 0):
            yield start, fence.start
            start = fence.stop
    yield start, len(text)
