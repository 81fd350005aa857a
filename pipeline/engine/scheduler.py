"""Which rows run in a step, and which pages of the KV cache they hold. Integers only.

Each row's computed count chases its length. Older rows come first and may take the pages of younger ones, which are
then computed again, so the oldest row always advances.
"""

from typing import NamedTuple

import numba
import numpy as np

from ..compiling import hot
from ..drafting.protocol import History
from ..model.step import PAGE, pages_for


class BlockTable(NamedTuple):
    """By slot, but for the stack of free pages. Pages 0, 1, ... hold the shared prefix, and are never free."""

    pages: np.ndarray  # [slots, most pages]
    held: np.ndarray  # pages in a row's table, shared ones too; 0 while it waits
    shared: np.ndarray  # leading tokens that equal the prefix
    computed: np.ndarray
    free: np.ndarray  # [pool]
    free_count: np.ndarray  # [1]


class Schedule(NamedTuple):
    slots: np.ndarray  # [rows]
    chunks: np.ndarray  # [rows] known tokens to compute
    samples: np.ndarray  # [rows] whether the chunk reaches the row's end, so that it gets a token
    copies: np.ndarray  # [2, n] pages to copy, from and to, before the step


class Scheduler:
    def __init__(self, slots: int, pool_pages: int, max_length: int, prefix: np.ndarray) -> None:
        self._prefix = prefix
        free = np.arange(pool_pages - 1, pages_for(len(prefix)) - 1, -1, dtype=np.int32)
        held, shared, computed = np.zeros((3, slots), np.int32)
        table = np.zeros((slots, min(pool_pages, pages_for(max_length) + 1)), np.int32)
        self.block_table = BlockTable(table, held, shared, computed, free, np.array([len(free)]))

    def begin(self, history: History, slots: np.ndarray) -> None:
        _begin(self.block_table, history, slots, self._prefix)

    def schedule(self, history: History, live: np.ndarray, most_tokens: int) -> Schedule:
        return Schedule(*_schedule(self.block_table, history.lengths, live, most_tokens))

    def reserve_drafts(self, history: History, slots: np.ndarray, counts: np.ndarray) -> None:
        """Find pages for the drafts, and lower `counts` where there are none. A draft never evicts a row."""
        _reserve_drafts(self.block_table, history.lengths, slots, counts)

    def release(self, slots: np.ndarray) -> None:
        _release(self.block_table, slots)


@hot
def _begin(block_table: BlockTable, history: History, slots: np.ndarray, prefix: np.ndarray) -> None:
    for slot in slots:
        most, shared = min(len(prefix), history.lengths[slot] - 1), 0
        while shared < most and history.tokens[slot, shared] == prefix[shared]:
            shared += 1
        block_table.shared[slot] = shared


@numba.njit(cache=True)
def _schedule(
    block_table: BlockTable, lengths: np.ndarray, live: np.ndarray, most_tokens: int
) -> tuple[np.ndarray, ...]:
    chunks, samples = np.zeros(len(live), np.int32), np.zeros(len(live), np.bool_)
    copies, copy_count = np.zeros((2, len(live)), np.int32), 0
    rows, youngest = 0, len(live) - 1
    while rows <= youngest and most_tokens:
        slot = live[rows]
        needed = (lengths[slot] + PAGE - 1) // PAGE
        if block_table.held[slot]:
            while block_table.free_count[0] < needed - block_table.held[slot] and youngest >= rows:
                _free(block_table, live[youngest])
                youngest -= 1
            if youngest < rows:
                break
            _grow(block_table, slot, needed)
        else:
            whole, partial = divmod(block_table.shared[slot], PAGE)
            # A page of headroom for each older row, or this one would soon be evicted again.
            if block_table.free_count[0] < needed - whole + rows:
                break
            block_table.pages[slot, :whole] = np.arange(whole)
            block_table.held[slot], block_table.computed[slot] = whole, block_table.shared[slot]
            _grow(block_table, slot, needed)
            if partial:
                copies[0, copy_count], copies[1, copy_count] = whole, block_table.pages[slot, whole]
                copy_count += 1
        pending = lengths[slot] - block_table.computed[slot]
        chunks[rows], samples[rows] = min(pending, most_tokens), pending <= most_tokens
        most_tokens -= chunks[rows]
        rows += 1
    return live[:rows], chunks[:rows], samples[:rows], copies[:, :copy_count]


@hot
def _reserve_drafts(block_table: BlockTable, lengths: np.ndarray, slots: np.ndarray, counts: np.ndarray) -> None:
    for row, slot in enumerate(slots):
        reachable = min(block_table.held[slot] + block_table.free_count[0], block_table.pages.shape[1])
        counts[row] = min(counts[row], reachable * PAGE - lengths[slot])
        _grow(block_table, slot, (lengths[slot] + counts[row] + PAGE - 1) // PAGE)


@hot
def _release(block_table: BlockTable, slots: np.ndarray) -> None:
    for slot in slots:
        _free(block_table, slot)


@hot
def _grow(block_table: BlockTable, slot: int, pages: int) -> None:
    while block_table.held[slot] < pages:
        block_table.free_count[0] -= 1
        block_table.pages[slot, block_table.held[slot]] = block_table.free[block_table.free_count[0]]
        block_table.held[slot] += 1


@hot
def _free(block_table: BlockTable, slot: int) -> None:
    while block_table.held[slot]:
        block_table.held[slot] -= 1
        if block_table.held[slot] >= block_table.shared[slot] // PAGE:
            block_table.free[block_table.free_count[0]] = block_table.pages[slot, block_table.held[slot]]
            block_table.free_count[0] += 1
