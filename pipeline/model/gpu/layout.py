"""Packs a step into one int32 array, so that it reaches the GPU in one copy and can have a fixed shape."""

from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from ...compiling import kernel
from ..step import PAGE, Step

# Attention works on blocks of one row's queries. For a given KV head, query q belongs to token q // group and to head
# q % group of that head's group.
NARROW = 16  # queries in a block for decoding, and the fewest that tensor cores take
WIDE = 64  # queries in a block for prefill and long drafts
BLOCK_FIELDS = 7  # first query, end query, the row's first token, its cached tokens, where its pages start, part, parts
# In a small step, a long row's blocks are repeated, and each copy attends to one part of the cached keys.
MAX_ROW_PARTS = 32
_MIN_PART_KEYS = 128


class StepViews(NamedTuple):
    """Views of a packed step. Padding tokens have the slot -1 and no parts, and padding blocks have no queries."""

    tokens: Any
    positions: Any
    slot_mapping: Any
    subtree_ends: Any
    sampled: Any
    part_starts: Any  # [tokens + 1] into the partial results; a token has none unless its row is split
    narrow_blocks: Any
    wide_blocks: Any
    pages: Any  # the rows' block tables, end to end; last, so that only the part in use is copied


class StepBuffer(NamedTuple):
    """The layout of an array that can hold any step of at most these sizes."""

    tokens: int
    samples: int
    rows: int
    group: int  # query heads for each KV head
    parts: int = 0  # blocks that the split rows may have in all

    def split(self, array: Any) -> StepViews:
        """`array` may be a numpy array or a tensor."""
        sizes = self._sizes()
        starts = self._starts()
        views = (array[start : start + size] for start, size in zip(starts, sizes, strict=False))
        return StepViews._make([*views, array[starts[-1] :]])

    def size(self, pages: int) -> int:
        return self._starts()[-1] + pages

    def pack(self, step: Step) -> np.ndarray:
        array = np.zeros(self.size(step.row_pages.size), np.int32)
        views = self.split(array)
        views.slot_mapping[:] = -1
        for name in "tokens", "positions", "slot_mapping", "subtree_ends", "sampled":
            values = getattr(step, name)
            getattr(views, name)[: len(values)] = values
        pages = _fill_blocks(
            step.row_starts,
            step.row_cached,
            step.row_pages,
            self.group,
            _parts_of_rows(step.row_starts, step.row_cached, self.group, self.parts),
            views.part_starts,
            views.narrow_blocks,
            views.wide_blocks,
            views.pages,
        )
        return array[: self.size(max(1, pages))]

    def _sizes(self) -> list[int]:
        queries = self.tokens * self.group
        narrow = min(self.rows, self.tokens) + self.parts
        wide = min(self.rows, queries // (NARROW + 1)) + queries // WIDE + self.parts
        return [*[self.tokens] * 4, self.samples, self.tokens + 1, narrow * BLOCK_FIELDS, wide * BLOCK_FIELDS]

    def _starts(self) -> list[int]:
        # Each view starts on a 16-byte boundary, or Triton would compile a kernel for each alignment.
        return [0, *accumulate(size + -size % 4 for size in self._sizes())]


@kernel
def _parts_of_rows(row_starts: np.ndarray, row_cached: np.ndarray, group: int, most: int) -> np.ndarray:
    """[rows] into how many parts each is split, so that no block reads much more than its share of all keys."""
    keys = 0
    for row, cached in enumerate(row_cached):
        keys += cached * (((row_starts[row + 1] - row_starts[row]) * group + WIDE - 1) // WIDE)
    parts = np.ones(len(row_cached), np.int32)
    if most:
        part_keys = max(_MIN_PART_KEYS, (keys + most - 1) // most)
        for row, cached in enumerate(row_cached):
            parts[row] = min(max(1, cached // part_keys), MAX_ROW_PARTS)
    return parts


@kernel
def _fill_blocks(
    row_starts: np.ndarray,
    row_cached: np.ndarray,
    row_pages: np.ndarray,
    group: int,
    row_parts: np.ndarray,
    part_starts: np.ndarray,
    narrow: np.ndarray,
    wide: np.ndarray,
    pages: np.ndarray,
) -> int:
    """Write each row's query blocks and its part of the block table. Returns the number of pages written."""
    narrow_at = wide_at = pages_at = 0
    for row, cached in enumerate(row_cached):
        start = row_starts[row]
        end = row_starts[row + 1]
        parts = row_parts[row]
        for first in range(start * group, end * group, WIDE):
            for part in range(parts):
                if (end - start) * group <= NARROW:
                    blocks, at = narrow, narrow_at
                    narrow_at += BLOCK_FIELDS
                else:
                    blocks, at = wide, wide_at
                    wide_at += BLOCK_FIELDS
                blocks[at] = first
                blocks[at + 1] = min(first + WIDE, end * group)
                blocks[at + 2] = start
                blocks[at + 3] = cached
                blocks[at + 4] = pages_at
                blocks[at + 5] = part
                blocks[at + 6] = parts
        for token in range(start, end):
            part_starts[token + 1] = part_starts[token] + (parts if parts > 1 else 0)
        for page in range((cached + end - start + PAGE - 1) // PAGE):
            pages[pages_at] = row_pages[row, page]
            pages_at += 1
    part_starts[row_starts[-1] :] = part_starts[row_starts[-1]]
    return pages_at
