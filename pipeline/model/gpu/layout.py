"""A step as one int32 array, so that it reaches the device in one copy, and can have a fixed shape."""

from itertools import accumulate
from typing import Any, NamedTuple

import numba
import numpy as np

from ..step import PAGE, Step

# Attention works on blocks of one row's queries. Query q is token q // group, head q % group of a KV head.
NARROW = 16  # a decoding row, and the least that tensor cores take
WIDE = 64  # for prompts and long drafts
BLOCK_FIELDS = 5  # first query, end query, the row's first token, its cached tokens, where its pages start


class Sections(NamedTuple):
    """Views of the array. Padding tokens have the place -1, and padding blocks no queries."""

    tokens: Any
    positions: Any
    places: Any
    subtree_ends: Any
    sampled: Any
    narrow_blocks: Any
    wide_blocks: Any
    pages: Any  # last, so that only the part in use is copied


class Layout(NamedTuple):
    """Room for any step of at most these sizes."""

    tokens: int
    samples: int
    rows: int
    group: int  # query heads for each KV head

    def split(self, array: Any) -> Sections:
        """`array` is numpy's or torch's."""
        sizes, starts = self._sizes(), self._starts()
        views = (array[start : start + size] for start, size in zip(starts, sizes, strict=False))
        return Sections._make([*views, array[starts[-1] :]])

    def size(self, pages: int) -> int:
        return self._starts()[-1] + pages

    def pack(self, step: Step) -> np.ndarray:
        array = np.zeros(self.size(step.row_pages.size), np.int32)
        sections = self.split(array)
        sections.places[:] = -1
        for name in "tokens", "positions", "places", "subtree_ends", "sampled":
            values = getattr(step, name)
            getattr(sections, name)[: len(values)] = values
        pages = _fill_blocks(step.row_starts, step.row_cached, step.row_pages, self.group, *sections[-3:])
        return array[: self.size(max(1, pages))]

    def _sizes(self) -> list[int]:
        queries = self.tokens * self.group
        narrow, wide = min(self.rows, self.tokens), min(self.rows, queries // (NARROW + 1)) + queries // WIDE
        return [*[self.tokens] * 4, self.samples, narrow * BLOCK_FIELDS, wide * BLOCK_FIELDS]

    def _starts(self) -> list[int]:
        # On 16-byte borders, or Triton would compile a kernel for each alignment.
        return [0, *accumulate(size + -size % 4 for size in self._sizes())]


@numba.njit(cache=True)
def _fill_blocks(
    row_starts: np.ndarray, row_cached: np.ndarray, row_pages: np.ndarray, group: int,
    narrow: np.ndarray, wide: np.ndarray, pages: np.ndarray,
) -> int:  # fmt: skip
    narrow_at = wide_at = pages_at = 0
    for row, cached in enumerate(row_cached):
        start, end = row_starts[row], row_starts[row + 1]
        for first in range(start * group, end * group, WIDE):
            is_narrow = (end - start) * group <= NARROW
            blocks, at = (narrow, narrow_at) if is_narrow else (wide, wide_at)
            blocks[at], blocks[at + 1] = first, min(first + WIDE, end * group)
            blocks[at + 2], blocks[at + 3], blocks[at + 4] = start, cached, pages_at
            narrow_at, wide_at = narrow_at + BLOCK_FIELDS * is_narrow, wide_at + BLOCK_FIELDS * (not is_narrow)
        for page in range((cached + end - start + PAGE - 1) // PAGE):
            pages[pages_at] = row_pages[row, page]
            pages_at += 1
    return pages_at
