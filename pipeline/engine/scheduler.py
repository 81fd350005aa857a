"""Decides which rows run in a step, and gives them their pages of the KV cache. It needs no tensors.

Each row's computed count chases its length under one token budget, which covers chunked prefill and decoding alike.
Older rows come first. When pages run out, the youngest rows are preempted: they lose their pages and are computed again
later, so the oldest row always advances.

With prefix caching, a row starts with the longest cached start of its prompt already computed. If another row is about
to compute more of it, the row waits for that, and lets later ones pass.
"""

from typing import NamedTuple

import numpy as np

from ..compiling import hot, kernel
from ..drafting.block_table import (
    BlockTable,
    attach_prefix,
    free_row,
    grow_row,
    match_prefix,
    new_block_table,
    publish_prompt,
)
from ..drafting.page_pool import available_pages, hold_page, release_page
from ..drafting.prefix_index import NO_PAGE
from ..drafting.protocol import History
from ..model.step import PAGE


class Schedule(NamedTuple):
    slots: np.ndarray  # [rows]
    chunks: np.ndarray  # [rows] known tokens to compute
    samples: np.ndarray  # [rows] whether the chunk reaches the row's end, so that it gets a token
    copies: np.ndarray  # [2, n] pages to copy, from and to, in this order and before the step


class Scheduler:
    """A row that holds no pages in the block table is waiting: it is new, or has been preempted."""

    def __init__(self, slots: int, pool_pages: int, max_length: int, max_idle: int) -> None:
        self.block_table = new_block_table(slots, pool_pages, max_length, max_idle, shortest_match=1)

    def schedule(self, history: History, live: np.ndarray, max_tokens: int) -> Schedule:
        """A row that passes others moves before them in `live`, so the running rows always come first there."""
        return Schedule(*_schedule(self.block_table, history, live, max_tokens))

    def reserve_drafts(self, history: History, slots: np.ndarray, counts: np.ndarray) -> None:
        """Find pages for the drafts, and lower `counts` where there are none. A draft never preempts a row."""
        _reserve_drafts(self.block_table, history.lengths, slots, counts)

    def cancel(self, schedule: Schedule) -> None:
        """The step didn't run. The rows that it would have started wait again, since their pages may not be copied."""
        slots = schedule.slots
        self.release(slots[self.block_table.computed[slots] <= self.block_table.shared[slots]])

    def spoil(self, slots: np.ndarray) -> None:
        """What these rows have computed won't stay cached. Call it just before they are released."""
        self.block_table.computed[slots] = 0

    def release(self, slots: np.ndarray) -> None:
        _release(self.block_table, slots)


@kernel
def _schedule(block_table: BlockTable, history: History, live: np.ndarray, tokens_left: int) -> tuple[np.ndarray, ...]:
    chunks = np.zeros(len(live), np.int32)
    samples = np.zeros(len(live), np.bool_)
    copies = np.zeros((2, len(live)), np.int32)
    rows, copy_count = _fill_schedule(block_table, history, live, tokens_left, chunks, samples, copies)
    return live[:rows], chunks[:rows], samples[:rows], copies[:, :copy_count]


@hot
def _fill_schedule(
    block_table: BlockTable,
    history: History,
    live: np.ndarray,
    tokens_left: int,
    chunks: np.ndarray,
    samples: np.ndarray,
    copies: np.ndarray,
) -> tuple[int, int]:
    """Returns the numbers of rows and of copies."""
    rows = copy_count = 0
    youngest = len(live) - 1
    for at in range(len(live)):
        if at > youngest or not tokens_left:
            break
        slot = live[at]
        length = history.lengths[slot]
        needed = (length + PAGE - 1) // PAGE
        if block_table.held[slot]:
            # A running row preempts younger ones, and at last itself, until there are enough pages.
            while available_pages(block_table.pool) < needed - block_table.held[slot] and youngest >= at:
                free_row(block_table, live[youngest])
                youngest -= 1
            if youngest < at:
                break
            grow_row(block_table, slot, needed)
        else:
            prompt = history.tokens[slot, : history.prompt_lengths[slot]]
            matched, is_more_coming = match_prefix(block_table, slot, prompt)
            if is_more_coming:
                continue
            shared = min(matched, length - 1)  # the last token is computed in any case, for its logits
            # A waiting row starts only if a page is left for each older row, or it would soon be preempted again.
            if available_pages(block_table.pool) < needed - _pages_in_use(block_table, slot, shared) + rows:
                break
            source = _start_row(block_table, slot, shared, needed)
            publish_prompt(block_table, slot, prompt, matched)
            if source != NO_PAGE:
                copies[0, copy_count] = source
                copies[1, copy_count] = block_table.pages[slot, shared // PAGE]
                copy_count += 1
            for passed in range(at, rows, -1):
                live[passed] = live[passed - 1]
            live[rows] = slot
        pending = length - block_table.computed[slot]
        chunks[rows] = min(pending, tokens_left)
        samples[rows] = pending <= tokens_left
        tokens_left -= chunks[rows]
        rows += 1
    return rows, copy_count


@hot
def _pages_in_use(block_table: BlockTable, slot: int, shared: int) -> int:
    """Of the whole pages just matched, those that other rows hold. Sharing them leaves no fewer available."""
    count = 0
    for at in range(shared // PAGE):
        count += block_table.pool.references[block_table.pages[slot, at]] > 0
    return count


@hot
def _start_row(block_table: BlockTable, slot: int, shared: int, pages: int) -> int:
    """If the shared tokens end in mid-page, the row will write into that page. Returns it, since it needs a copy."""
    source = block_table.pages[slot, shared // PAGE] if shared % PAGE else NO_PAGE
    attach_prefix(block_table, slot, shared)
    if source != NO_PAGE:  # that counts as a use. Should it be evicted all the same, the copy still comes first
        hold_page(block_table.pool, source)
        release_page(block_table.pool, source)
    grow_row(block_table, slot, pages)
    return source


@hot
def _reserve_drafts(block_table: BlockTable, lengths: np.ndarray, slots: np.ndarray, counts: np.ndarray) -> None:
    for row, slot in enumerate(slots):
        max_pages = min(block_table.held[slot] + available_pages(block_table.pool), block_table.pages.shape[1])
        counts[row] = min(counts[row], max_pages * PAGE - lengths[slot])
        grow_row(block_table, slot, (lengths[slot] + counts[row] + PAGE - 1) // PAGE)


@hot
def _release(block_table: BlockTable, slots: np.ndarray) -> None:
    for slot in slots:
        free_row(block_table, slot)
