"""Hands out the pages of a draft model's own KV cache.

Unlike the target's scheduler, it never preempts a row of the current step: one that finds no page just gets no draft.
"""

from collections.abc import Sequence

import numpy as np

from ...compiling import hot, kernel
from ...model.step import PAGE
from ..block_table import BlockTable, attach_prefix, free_row, grow_row, new_block_table, shared_length
from ..protocol import History

MIN_PAGES = 16  # beyond the prefix: a few megabytes, so that short rows are drafted however tight memory is


class DraftPages:
    """Rows share only the whole pages of `prefix`, so that no page is ever copied."""

    def __init__(self, slots: int, pool_pages: int, max_length: int, prefix: Sequence[int] = ()) -> None:
        """No row may reserve more than `max_length` tokens."""
        self._prefix = np.array(prefix[: len(prefix) // PAGE * PAGE], np.int32)
        self._block_table = new_block_table(slots, pool_pages, max_length, len(self._prefix))
        self.computed = self._block_table.computed  # [slots] the drafter advances it

    def begin(self, history: History, slots: np.ndarray) -> None:
        _begin(self._block_table, history, slots, self._prefix)

    def reserve(self, slots: np.ndarray, lengths: np.ndarray, running: np.ndarray) -> np.ndarray:
        """Find pages for `lengths` tokens, and return which rows have them. Rows not `running` may lose theirs."""
        return _reserve(self._block_table, slots, lengths, running)

    def row_pages(self, slots: np.ndarray) -> np.ndarray:
        """[rows, pages]"""
        return self._block_table.pages[slots, : self._block_table.held[slots].max()]


@hot
def _begin(block_table: BlockTable, history: History, slots: np.ndarray, prefix: np.ndarray) -> None:
    for slot in slots:
        free_row(block_table, slot)
        block_table.shared[slot] = shared_length(history, slot, prefix) // PAGE * PAGE
        attach_prefix(block_table, slot)


@kernel
def _reserve(block_table: BlockTable, slots: np.ndarray, lengths: np.ndarray, running: np.ndarray) -> np.ndarray:
    needed = (lengths + PAGE - 1) // PAGE
    missing = np.maximum(needed - block_table.held[slots], 0)
    if missing.sum() > block_table.free_count[0]:
        is_running = np.zeros(len(block_table.held), np.bool_)
        for slot in running:
            is_running[slot] = True
        for idle in range(len(is_running)):
            if not is_running[idle]:
                free_row(block_table, idle)
                attach_prefix(block_table, idle)
    fits = (np.cumsum(missing) <= block_table.free_count[0]) | (missing == 0)
    for row, slot in enumerate(slots):
        if fits[row]:
            grow_row(block_table, slot, needed[row])
    return fits
