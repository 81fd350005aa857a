"""The block table of a paged KV cache: which pages each row holds, and which are free.

The target's scheduler and each draft model keep one. With prefix caching, the first pages of the pool hold the prefix
that all prompts share. Rows point to those pages, and they are never free.
"""

from typing import NamedTuple

import numpy as np

from ..compiling import hot
from ..model.step import PAGE, pages_for
from .protocol import History


class BlockTable(NamedTuple):
    pages: np.ndarray  # [slots, max pages]
    held: np.ndarray  # [slots] entries of `pages` in use, those of the prefix included
    shared: np.ndarray  # [slots] leading tokens that equal the prefix
    computed: np.ndarray  # [slots] leading tokens whose keys and values are in the cache
    free: np.ndarray  # a stack of the free pages
    free_count: np.ndarray  # [1] the height of that stack


def new_block_table(slots: int, pool_pages: int, max_length: int, prefix_length: int) -> BlockTable:
    free = np.arange(pool_pages - 1, pages_for(prefix_length) - 1, -1, dtype=np.int32)
    return BlockTable(
        pages=np.zeros((slots, min(pool_pages, pages_for(max_length) + 1)), np.int32),
        held=np.zeros(slots, np.int32),
        shared=np.zeros(slots, np.int32),
        computed=np.zeros(slots, np.int32),
        free=free,
        free_count=np.array([len(free)]),
    )


@hot
def shared_length(history: History, slot: int, prefix: np.ndarray) -> int:
    """How many of a row's leading tokens equal `prefix`. Its last token never counts, since its logits are needed."""
    limit = min(len(prefix), history.lengths[slot] - 1)
    length = 0
    while length < limit and history.tokens[slot, length] == prefix[length]:
        length += 1
    return length


@hot
def attach_prefix(block_table: BlockTable, slot: int) -> None:
    """Point a row without pages to the whole pages of its shared tokens, and count all those tokens as computed."""
    whole_pages = block_table.shared[slot] // PAGE
    for page in range(whole_pages):
        block_table.pages[slot, page] = page
    block_table.held[slot] = whole_pages
    block_table.computed[slot] = block_table.shared[slot]


@hot
def grow_row(block_table: BlockTable, slot: int, pages: int) -> None:
    """Give a row free pages until it holds `pages`. The caller has checked that there are enough."""
    while block_table.held[slot] < pages:
        block_table.free_count[0] -= 1
        block_table.pages[slot, block_table.held[slot]] = block_table.free[block_table.free_count[0]]
        block_table.held[slot] += 1


@hot
def free_row(block_table: BlockTable, slot: int) -> None:
    """Take all pages from a row. Those that aren't the prefix's become free."""
    while block_table.held[slot]:
        block_table.held[slot] -= 1
        if block_table.held[slot] >= block_table.shared[slot] // PAGE:
            block_table.free[block_table.free_count[0]] = block_table.pages[slot, block_table.held[slot]]
            block_table.free_count[0] += 1
