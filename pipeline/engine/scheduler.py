"""Decides which rows run in a step, and gives them their pages of the KV cache. It needs no tensors.

Each row's computed count chases its length under one token budget, which covers chunked prefill and decoding alike.
Older rows come first. When pages run out, the youngest rows are preempted: they lose their pages and are computed again
later, so the oldest row always advances. With prefix caching, a row starts with the shared prefix already computed.
"""

from typing import NamedTuple

import numpy as np

from ..compiling import hot, kernel
from ..drafting.block_table import BlockTable, attach_prefix, free_row, grow_row, new_block_table, shared_length
from ..drafting.protocol import History
from ..model.step import PAGE


class Schedule(NamedTuple):
    slots: np.ndarray  # [rows]
    chunks: np.ndarray  # [rows] known tokens to compute
    samples: np.ndarray  # [rows] whether the chunk reaches the row's end, so that it gets a token
    copies: np.ndarray  # [2, n] pages to copy, from and to, before the step


class Scheduler:
    """A row that holds no pages in the block table is waiting: it is new, or has been preempted."""

    def __init__(self, slots: int, pool_pages: int, max_length: int, prefix: np.ndarray) -> None:
        self._prefix = prefix
        self.block_table = new_block_table(slots, pool_pages, max_length, len(prefix))

    def begin(self, history: History, slots: np.ndarray) -> None:
        _match_prefix(self.block_table, history, slots, self._prefix)

    def schedule(self, history: History, live: np.ndarray, max_tokens: int) -> Schedule:
        return Schedule(*_schedule(self.block_table, history.lengths, live, max_tokens))

    def reserve_drafts(self, history: History, slots: np.ndarray, counts: np.ndarray) -> None:
        """Find pages for the drafts, and lower `counts` where there are none. A draft never preempts a row."""
        _reserve_drafts(self.block_table, history.lengths, slots, counts)

    def cancel(self, schedule: Schedule) -> None:
        """The step didn't run. The rows that it would have started wait again, since their pages may not be copied."""
        slots = schedule.slots
        self.release(slots[self.block_table.computed[slots] <= self.block_table.shared[slots]])

    def release(self, slots: np.ndarray) -> None:
        _release(self.block_table, slots)


@hot
def _match_prefix(block_table: BlockTable, history: History, slots: np.ndarray, prefix: np.ndarray) -> None:
    for slot in slots:
        block_table.shared[slot] = shared_length(history, slot, prefix)


@kernel
def _schedule(
    block_table: BlockTable, lengths: np.ndarray, live: np.ndarray, tokens_left: int
) -> tuple[np.ndarray, ...]:
    chunks = np.zeros(len(live), np.int32)
    samples = np.zeros(len(live), np.bool_)
    copies = np.zeros((2, len(live)), np.int32)
    copy_count = 0
    rows = 0
    youngest = len(live) - 1
    while rows <= youngest and tokens_left:
        slot = live[rows]
        needed = (lengths[slot] + PAGE - 1) // PAGE
        if block_table.held[slot]:
            # A running row preempts younger ones, and at last itself, until there are enough pages.
            while block_table.free_count[0] < needed - block_table.held[slot] and youngest >= rows:
                free_row(block_table, live[youngest])
                youngest -= 1
            if youngest < rows:
                break
            grow_row(block_table, slot, needed)
        else:
            # A waiting row starts only if a page is left for each older row, or it would soon be preempted again.
            whole_pages, rest = divmod(block_table.shared[slot], PAGE)
            if block_table.free_count[0] < needed - whole_pages + rows:
                break
            attach_prefix(block_table, slot)
            grow_row(block_table, slot, needed)
            if rest:  # the row will write into the page where its shared tokens end, so it needs its own copy
                copies[0, copy_count] = whole_pages
                copies[1, copy_count] = block_table.pages[slot, whole_pages]
                copy_count += 1
        pending = lengths[slot] - block_table.computed[slot]
        chunks[rows] = min(pending, tokens_left)
        samples[rows] = pending <= tokens_left
        tokens_left -= chunks[rows]
        rows += 1
    return live[:rows], chunks[:rows], samples[:rows], copies[:, :copy_count]


@hot
def _reserve_drafts(block_table: BlockTable, lengths: np.ndarray, slots: np.ndarray, counts: np.ndarray) -> None:
    for row, slot in enumerate(slots):
        max_pages = min(block_table.held[slot] + block_table.free_count[0], block_table.pages.shape[1])
        counts[row] = min(counts[row], max_pages * PAGE - lengths[slot])
        grow_row(block_table, slot, (lengths[slot] + counts[row] + PAGE - 1) // PAGE)


@hot
def _release(block_table: BlockTable, slots: np.ndarray) -> None:
    for slot in slots:
        free_row(block_table, slot)
