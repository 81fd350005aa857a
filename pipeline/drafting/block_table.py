"""The block table of a paged KV cache: which pages each row holds. The target and each draft model have one.

With prefix caching, rows whose prompts start alike hold the same pages. A row starts with `match_prefix`,
`attach_prefix` and `grow_row`, and then offers the rest of its prompt with `publish_prompt`. Later rows find those
pages at once, so that they don't compute them too, but may use them only when their writer has computed its prompt.
"""

from typing import NamedTuple

import numpy as np

from ..compiling import hot
from ..model.step import PAGE, pages_for
from .page_pool import PagePool, forget_page, hold_page, new_page_pool, release_page, take_page
from .prefix_index import NO_PAGE, PrefixIndex, add_page, find_page, new_prefix_index

_NO_SLOT = -1


class BlockTable(NamedTuple):
    pages: np.ndarray  # [slots, max pages]
    held: np.ndarray  # [slots] entries of `pages` in use, the shared ones included
    shared: np.ndarray  # [slots] leading tokens that the row found computed
    computed: np.ndarray  # [slots] leading tokens whose keys and values are in the cache
    published: np.ndarray  # [slots] the tokens that it must have computed before others may use its pages
    writers: np.ndarray  # [pool pages] the slot that published each, while it holds it
    pool: PagePool
    prefixes: PrefixIndex
    shortest_match: int  # in a page. If it is PAGE, only whole pages are shared, and none is ever copied


def new_block_table(slots: int, pool_pages: int, max_length: int, max_idle: int, shortest_match: int) -> BlockTable:
    return BlockTable(
        pages=np.zeros((slots, min(pool_pages, pages_for(max_length) + 1)), np.int32),
        held=np.zeros(slots, np.int32),
        shared=np.zeros(slots, np.int32),
        computed=np.zeros(slots, np.int32),
        published=np.zeros(slots, np.int32),
        writers=np.full(pool_pages, _NO_SLOT, np.int32),
        pool=new_page_pool(pool_pages, max_idle),
        prefixes=new_prefix_index(pool_pages),
        shortest_match=shortest_match,
    )


@hot
def match_prefix(block_table: BlockTable, slot: int, prompt: np.ndarray) -> tuple[int, bool]:
    """How many leading tokens of `prompt` are cached, and whether another row is about to compute more of them.

    The row must hold no pages. Those that were found are noted in its `pages`, but it doesn't hold them yet.
    """
    matched = 0
    previous = NO_PAGE
    while matched % PAGE == 0:
        page = NO_PAGE
        count = min(PAGE, len(prompt) - matched)
        while count >= block_table.shortest_match:
            page = find_page(block_table.prefixes, previous, prompt[matched : matched + count])
            if page != NO_PAGE:
                break
            count -= 1
        if page == NO_PAGE:
            break
        if not _is_ready(block_table, page):
            return matched, True
        block_table.pages[slot, matched // PAGE] = previous = page
        matched += count
    return matched, False


@hot
def attach_prefix(block_table: BlockTable, slot: int, shared: int) -> None:
    """Count `shared` of the tokens just matched as computed, and hold their whole pages."""
    block_table.held[slot] = shared // PAGE
    block_table.shared[slot] = block_table.computed[slot] = shared
    for at in range(shared // PAGE):
        hold_page(block_table.pool, block_table.pages[slot, at])


@hot
def grow_row(block_table: BlockTable, slot: int, pages: int) -> None:
    """Give a row pages until it holds `pages`. The caller has checked that enough are available."""
    while block_table.held[slot] < pages:
        block_table.pages[slot, block_table.held[slot]] = take_page(block_table.pool, block_table.prefixes)
        block_table.held[slot] += 1


@hot
def publish_prompt(block_table: BlockTable, slot: int, prompt: np.ndarray, matched: int) -> None:
    """Let later rows find the tokens of `prompt` after the `matched` ones. The row must hold their pages."""
    block_table.published[slot] = len(prompt)
    for start in range(matched // PAGE * PAGE, len(prompt), PAGE):
        tokens = prompt[start : start + PAGE]
        shortest = max(block_table.shortest_match, matched - start + 1)
        if len(tokens) >= shortest:
            page = block_table.pages[slot, start // PAGE]
            previous = block_table.pages[slot, start // PAGE - 1] if start else NO_PAGE
            add_page(block_table.prefixes, page, previous, tokens, shortest)
            block_table.pool.is_indexed[page] = True
            block_table.writers[page] = slot


@hot
def free_row(block_table: BlockTable, slot: int) -> None:
    """Take all pages from a row. The last go first, so that no page is evicted before those that follow it."""
    while block_table.held[slot]:
        block_table.held[slot] -= 1
        page = block_table.pages[slot, block_table.held[slot]]
        if block_table.writers[page] == slot:
            if not _is_ready(block_table, page):
                forget_page(block_table.pool, block_table.prefixes, page)
            block_table.writers[page] = _NO_SLOT
        release_page(block_table.pool, page)


@hot
def _is_ready(block_table: BlockTable, page: int) -> bool:
    writer = block_table.writers[page]
    return writer == _NO_SLOT or block_table.computed[writer] >= block_table.published[writer]
