"""An edit of a text, as `output_edits` lists it."""

from collections.abc import Sequence
from typing import NamedTuple


class Edit(NamedTuple):
    """`new` takes the place of `old`, which is the source's characters from `start` up to `end`."""

    start: int
    end: int
    old: str
    new: str


def apply_edits(text: str, edits: Sequence[Edit], offset: int = 0) -> str:
    """`edits` are in order. `offset` is where `text` starts in their source."""
    parts = []
    done = 0
    for edit in edits:
        parts += [text[done : edit.start - offset], edit.new]
        done = edit.end - offset
    return "".join([*parts, text[done:]])
