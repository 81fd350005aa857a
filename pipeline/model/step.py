"""The plan of one forward pass. It needs no torch, so that lookups can use its helpers."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numba
import numpy as np

PAGE = 16  # tokens in a page of the KV cache
_Tokens = TypeVar("_Tokens", int, np.ndarray)


class Step(NamedTuple):
    """The tokens of all rows, packed flat. Every array is int32.

    A row's tokens are its known ones, then its draft tree in depth-first order. They take the row's next places
    in the cache. Token i sees its row's cached tokens, and each token j of this step with j <= i < subtree_ends[j].
    """

    tokens: np.ndarray  # [tokens]
    positions: np.ndarray  # [tokens]
    places: np.ndarray  # [tokens] page * PAGE + offset
    subtree_ends: np.ndarray  # [tokens]
    row_starts: np.ndarray  # [rows + 1] into tokens
    row_cached: np.ndarray  # [rows] tokens cached before this step
    row_pages: np.ndarray  # [rows, pages]
    sampled: np.ndarray  # [samples] the tokens whose logits are wanted, ascending


def pages_for(tokens: _Tokens) -> _Tokens:
    return -(-tokens // PAGE)


def runs(starts: np.ndarray | int, counts: np.ndarray) -> np.ndarray:
    """`counts[i]` numbers from `starts[i]` upwards, for each i in turn."""
    return np.repeat(starts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())


def step_of(
    tokens: np.ndarray, counts: np.ndarray, cached: np.ndarray, row_pages: np.ndarray, sampled: np.ndarray,
    positions: np.ndarray | None = None,
) -> Step:  # fmt: skip
    """Rows that each add `counts` tokens to their `cached` ones: chains, or with `positions`, trees."""
    starts, in_row = np.concatenate([[0], np.cumsum(counts)]), runs(cached, counts)
    owners = np.repeat(np.arange(len(counts)), counts)
    places = row_pages[owners, in_row // PAGE] * PAGE + in_row % PAGE
    ends = starts[owners + 1] if positions is None else _subtree_ends(positions, starts[owners + 1])
    arrays = tokens, in_row if positions is None else positions, places, ends, starts, cached, row_pages, sampled
    return Step(*(np.ascontiguousarray(array, np.int32) for array in arrays))


def chain_step(rows: Sequence[Sequence[int]], cached: Sequence[int], row_pages: np.ndarray) -> Step:
    """A step without drafts that samples everywhere, for checks and measurements."""
    tokens, counts = np.concatenate(rows), np.array([len(row) for row in rows])
    return step_of(tokens, counts, np.array(cached), row_pages, np.arange(len(tokens)))


@numba.njit(cache=True)
def _subtree_ends(positions: np.ndarray, row_ends: np.ndarray) -> np.ndarray:
    ends = np.empty_like(row_ends)
    for at in range(len(ends) - 1, -1, -1):
        ends[at] = at + 1
        while ends[at] < row_ends[at] and positions[ends[at]] > positions[at]:
            ends[at] = ends[ends[at]]
    return ends
