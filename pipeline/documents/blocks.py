"""The parts of a Markdown document that aren't prose: fenced code and front matter."""

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from ..config.documents import Block

# A fence may stand in a quotation or a list.
_FENCE = re.compile(r"^(\ufeff?[ \t>]*+(?:(?:[-*+]|\d{1,9}[.)]) ++)?)(`{3,}+|~{3,}+)(.*)", re.MULTILINE)
# A rule is only a rule, unless a key, a table of TOML or an object of JSON follows it, perhaps below comments.
_FIRST_KEY = r"""\n(?:#[^\n]*+\n\s*+)*+[ \t]*+(?:["']?[\w.$@ -]++["']?[:=]|[\[{])"""
_FRONT_MATTER = re.compile(
    rf"\ufeff?\s*+(---|\+\+\+)[ \t\r]*+(?={_FIRST_KEY}).*?\n(?:\1|\.\.\.)[ \t\r]*+(?=\n|\Z)", re.DOTALL
)


class Fence(NamedTuple):
    start: int
    stop: int
    code: slice


def code_fences(text: str, start: int = 0, signs: str = "`~") -> Iterator[Fence]:
    opening = None
    for line in _FENCE.finditer(text, start):
        if opening is None:
            opening = line if line[2][0] in signs and _opens(line) else None
        elif _closes(line, opening):
            yield Fence(opening.start(), line.end(), slice(opening.end() + 1, line.start()))
            opening = None
    # An open fence runs to the end. But a lone line of tildes is more often a rule.
    if opening and opening[2][0] == "`":
        yield Fence(opening.start(), len(text), slice(opening.end() + 1, len(text)))
    elif opening:
        yield from code_fences(text, opening.end(), "`")


def _opens(line: re.Match[str]) -> bool:
    _, marks, rest = line.groups()
    if marks[0] == "`":
        return "`" not in rest
    text, end = line.string, max(0, line.start() - 1)
    title = text[text.rfind("\n", 0, end) + 1 : end].strip()
    is_underline = 3 < len(title) <= len(marks) and title[0] != "~" and not rest.strip()
    return not is_underline


def _closes(line: re.Match[str], opening: re.Match[str]) -> bool:
    """A fence within the code, in a list or a quotation of its own, is code."""
    indent, marks, rest = line.groups()
    is_level = "".join(indent.split()) == ">" * opening[1].count(">") and len(indent) < len(opening[1]) + 4
    return is_level and marks.startswith(opening[2]) and not rest.strip()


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
