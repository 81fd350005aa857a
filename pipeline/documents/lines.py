"""A rewrite beside its source, line by line: which lines differ, and how they end."""

import re
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from rapidfuzz.distance import Levenshtein

_WINDOW = 4096  # lines that are aligned at once, since the time for that grows with their square
_LINE_END = re.compile(r"(\r?\n)")
_LINE_END_OR_RETURN = re.compile(r"(\r\n?|\n)")


class Block(NamedTuple):
    """Old lines, and the new lines that stand for them."""

    is_same: bool
    old: range
    new: range


def align(old: Sequence[Hashable], new: Sequence[Hashable]) -> Iterator[Block]:
    """Blocks that cover both sides in order, in linear time. Neighbours may be of the same kind.

    After thousands of lines that only one side has, equal lines may be taken for changed.
    """
    numbers: dict[Hashable, int] = {}  # rapidfuzz would compare only hashes
    left, right = ([numbers.setdefault(line, len(numbers)) for line in side] for side in (old, new))
    old_at = new_at = 0
    while old_at < len(left) or new_at < len(right):
        is_last = max(len(left) - old_at, len(right) - new_at) <= _WINDOW
        for step in Levenshtein.opcodes(left[old_at : old_at + _WINDOW], right[new_at : new_at + _WINDOW]):
            block = Block(
                step.tag == "equal",
                range(old_at + step.src_start, old_at + step.src_end),
                range(new_at + step.dest_start, new_at + step.dest_end),
            )
            yield block
            if not is_last and max(step.src_end, step.dest_end) >= _WINDOW // 2:
                break  # the cut at the window's end may distort the rest
        old_at, new_at = block.old.stop, block.new.stop


def in_form_of(source: str, rewrite: str) -> str:
    """The rewrite with its source's line ends, and with the white space that its source starts and ends with."""
    body = source.strip()
    start = len(source) - len(source.lstrip())
    # Only where there is no line feed at all does a lone carriage return end a line, as on an old Mac.
    line_end = _LINE_END if "\n" in source else _LINE_END_OR_RETURN
    old, new = line_end.split(body), line_end.split(rewrite.strip())  # lines, with their ends between them
    if old[1::2] != new[1::2] and (ends := line_end.findall(source)):
        new[1::2] = _ends_for(new[::2], old[::2], ends=old[1::2] or ends)
    return source[:start] + "".join(new) + source[start + len(body) :]


def _ends_for(new: Sequence[str], old: Sequence[str], ends: Sequence[str]) -> list[str]:
    """For all new lines but the last. Where a source mixes its `ends`, a line ends as the one in its place did."""
    if len(set(ends)) == 1:
        return [ends[0]] * (len(new) - 1)
    places = (block.old.start + at for block in align(old, new) for at in range(len(block.new)))
    return [ends[min(place, len(ends) - 1)] for place in places][:-1]
