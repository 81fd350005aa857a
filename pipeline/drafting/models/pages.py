"""Hands out the pages of a draft model's own KV cache.

Unlike the target's scheduler, it never preempts a row of the current step: one that finds no page just gets no draft.
Nor does a row wait for a prefix, since the target has already made it wait.
"""

from collections.abc import Sequence

import numpy as np

from ...compiling import hot, kernel
from ...model.step import PAGE
from ..block_table import BlockTable, attach_prefix, free_row, grow_row, match_prefix, new_block_table, publish_prompt
from ..page_pool import available_pages
from ..protocol import History

MIN_PAGES = 16  # beyond the prefix: a few megabytes, so that short rows are drafted however tight memory is
_MAX_IDLE = 512  # pages


class DraftPages:
    """Rows share only whole pages, so that no page is ever copied."""

    def __init__(
        self, slots: int, pool_pages: int, max_length: int, prefix: Sequence[int] = (), position_lag: int = 0
    ) -> None:
        """No row may reserve more than `max_length` tokens. The first pages must hold `prefix`, and will keep it."""
        self._lag = position_lag
        self._block_table = new_block_table(slots + 1, pool_pages, max_length, _MAX_IDLE, shortest_match=PAGE)
        self.computed = self._block_table.computed[:slots]  # [slots] the drafter advances it
        _pin(self._block_table, slots, np.array(prefix[: len(prefix) // PAGE * PAGE], np.int32))

    def begin(self, history: History, slots: np.ndarray) -> None:
        _begin(self._block_table, history, slots, self._lag)

    def reserve(self, history: History, slots: np.ndarray, lengths: np.ndarray, running: np.ndarray) -> np.ndarray:
        """Find pages for `lengths` tokens, and return which rows have them. Rows not `running` may lose theirs.

        This may raise `computed` for a row that has computed nothing itself.
        """
        return _reserve(self._block_table, history, slots, lengths.astype(np.int32), running, self._lag)

    def row_pages(self, slots: np.ndarray) -> np.ndarray:
        """[rows, pages]"""
        return self._block_table.pages[slots, : self._block_table.held[slots].max()]


@hot
def _pin(block_table: BlockTable, slot: int, prefix: np.ndarray) -> None:
    """An extra row, which never ends, holds the prefix."""
    grow_row(block_table, slot, len(prefix) // PAGE)
    publish_prompt(block_table, slot, prefix, 0)
    block_table.computed[slot] = len(prefix)


@hot
def _begin(block_table: BlockTable, history: History, slots: np.ndarray, lag: int) -> None:
    for slot in slots:
        _restart(block_table, slot, history.tokens[slot, lag : _shareable(history, slot)])


@kernel
def _reserve(
    block_table: BlockTable, history: History, slots: np.ndarray, lengths: np.ndarray, running: np.ndarray, lag: int
) -> np.ndarray:
    missing = 0
    for row, slot in enumerate(slots):
        missing += max(0, (lengths[row] + PAGE - 1) // PAGE - block_table.held[slot])
    if missing > available_pages(block_table.pool):
        is_running = np.zeros(len(history.lengths), np.bool_)
        for slot in running:
            is_running[slot] = True
        for idle in range(len(is_running)):
            if not is_running[idle]:
                free_row(block_table, idle)
                attach_prefix(block_table, idle, 0)
    fits = np.zeros(len(slots), np.bool_)
    for row, slot in enumerate(slots):
        fits[row] = _reserve_row(block_table, slot, history.tokens[slot, lag : _shareable(history, slot)], lengths[row])
    return fits


@hot
def _reserve_row(block_table: BlockTable, slot: int, prompt: np.ndarray, length: int) -> bool:
    # Until a row computes something, it looks again, since others may have computed more of its prompt by now.
    is_new = block_table.computed[slot] <= block_table.shared[slot]
    is_first = is_new and not _restart(block_table, slot, prompt)
    pages = (max(length, len(prompt)) + PAGE - 1) // PAGE
    if pages - block_table.held[slot] > available_pages(block_table.pool):
        return False
    grow_row(block_table, slot, pages)
    if is_first:
        publish_prompt(block_table, slot, prompt, block_table.shared[slot])
    return True


@hot
def _restart(block_table: BlockTable, slot: int, prompt: np.ndarray) -> bool:
    """Leave a row with only the cached start of `prompt`. Returns whether another row is about to compute more."""
    free_row(block_table, slot)
    matched, is_more_coming = match_prefix(block_table, slot, prompt)
    attach_prefix(block_table, slot, matched)
    return is_more_coming


@hot
def _shareable(history: History, slot: int) -> int:
    """The prompt's last token is computed in any case, for its logits."""
    return history.prompt_lengths[slot] - 1
