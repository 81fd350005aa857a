"""The pages of a KV cache, with reference counts.

A page is held by rows, idle or free. An idle page is one that no row holds but the prefix index still finds. It stays
so until it is needed for something else, and the least recently used goes first.
"""

from typing import NamedTuple

import numpy as np

from ..compiling import hot
from .prefix_index import PrefixIndex, remove_page

FREE, IDLE = range(2)


class PagePool(NamedTuple):
    references: np.ndarray  # [pages] the rows that hold each
    is_indexed: np.ndarray  # [pages]
    free: np.ndarray  # [pages] a stack of the free pages
    # The idle pages form a ring, which the extra entry at the end closes. The page newer than that is the oldest.
    newer: np.ndarray  # [pages + 1]
    older: np.ndarray  # [pages + 1]
    counts: np.ndarray  # [2] of FREE and IDLE pages
    max_idle: int  # beyond it, idle pages are used before free ones


def new_page_pool(pages: int, max_idle: int) -> PagePool:
    return PagePool(
        references=np.zeros(pages, np.int32),
        is_indexed=np.zeros(pages, bool),
        free=np.arange(pages - 1, -1, -1, dtype=np.int32),
        newer=np.full(pages + 1, pages, np.int32),
        older=np.full(pages + 1, pages, np.int32),
        counts=np.array([pages, 0], np.int64),
        max_idle=max_idle,
    )


@hot
def available_pages(pool: PagePool) -> int:
    return pool.counts[FREE] + pool.counts[IDLE]


@hot
def take_page(pool: PagePool, index: PrefixIndex) -> int:
    """A page for one row to write into. The caller has checked that one is available."""
    if pool.counts[FREE] and pool.counts[IDLE] <= pool.max_idle:
        pool.counts[FREE] -= 1
        page = pool.free[pool.counts[FREE]]
        pool.references[page] = 1
        return page
    page = pool.newer[-1]
    hold_page(pool, page)
    forget_page(pool, index, page)
    return page


@hot
def hold_page(pool: PagePool, page: int) -> None:
    """Add a reference to a page that is held or idle."""
    if not pool.references[page]:
        pool.newer[pool.older[page]] = pool.newer[page]
        pool.older[pool.newer[page]] = pool.older[page]
        pool.counts[IDLE] -= 1
    pool.references[page] += 1


@hot
def release_page(pool: PagePool, page: int) -> None:
    pool.references[page] -= 1
    if pool.references[page]:
        return
    if pool.is_indexed[page]:
        pool.older[page] = pool.older[-1]
        pool.newer[page] = len(pool.references)
        pool.newer[pool.older[-1]] = page
        pool.older[-1] = page
        pool.counts[IDLE] += 1
    else:
        pool.free[pool.counts[FREE]] = page
        pool.counts[FREE] += 1


@hot
def forget_page(pool: PagePool, index: PrefixIndex, page: int) -> None:
    """Take a held page out of the index."""
    remove_page(index, page)
    pool.is_indexed[page] = False
