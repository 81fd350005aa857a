"""The input of one forward pass, as flat arrays. It needs no torch, so the scheduler and drafters can use it."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from ..compiling import kernel

PAGE = 16  # tokens in a page of the KV cache
_Tokens = TypeVar("_Tokens", int, np.ndarray)


class Step(NamedTuple):
    """The new tokens of all rows, packed without padding. Every array is int32.

    Prefill, decode and draft tokens share one step. A row's known tokens come first, then its draft tree in
    depth-first order, and they take the row's next slots in the KV cache. Token i attends to its row's cached tokens,
    and to each token j of this step with j <= i < subtree_ends[j].
    """

    tokens: np.ndarray  # [tokens]
    positions: np.ndarray  # [tokens]
    slot_mapping: np.ndarray  # [tokens] where each goes in the KV cache: page * PAGE + offset
    subtree_ends: np.ndarray  # [tokens] the index after each token's last descendant
    row_starts: np.ndarray  # [rows + 1] indices into tokens
    row_cached: np.ndarray  # [rows] tokens cached before this step
    row_pages: np.ndarray  # [rows, pages] the block table
    sampled: np.ndarray  # [samples] the indices of the tokens whose logits are wanted, ascending


class StepLimits(NamedTuple):
    """The most that a step may hold."""

    rows: int
    tokens: int
    samples: int
    context: int  # tokens of one row, the cached ones included


def pages_for(tokens: _Tokens) -> _Tokens:
    return -(-tokens // PAGE)


def runs(starts: np.ndarray | int, counts: np.ndarray) -> np.ndarray:
    """The concatenation of `range(starts[i], starts[i] + counts[i])` for each i."""
    return np.repeat(starts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())


def step_of(
    tokens: np.ndarray,
    counts: np.ndarray,
    cached: np.ndarray,
    row_pages: np.ndarray,
    sampled: np.ndarray,
    positions: np.ndarray | None = None,
) -> Step:
    """A step in which row i adds `counts[i]` tokens to its `cached[i]`. With `positions`, they may form trees."""
    row_starts = np.concatenate([[0], np.cumsum(counts)])
    token_rows = np.repeat(np.arange(len(counts)), counts)
    in_row = runs(cached, counts)
    slot_mapping = row_pages[token_rows, in_row // PAGE] * PAGE + in_row % PAGE
    row_ends = row_starts[token_rows + 1]
    if positions is None:
        positions = in_row
        subtree_ends = row_ends
    else:
        subtree_ends = _subtree_ends(positions, row_ends)
    arrays = tokens, positions, slot_mapping, subtree_ends, row_starts, cached, row_pages, sampled
    return Step(*(np.ascontiguousarray(array, np.int32) for array in arrays))


def chain_step(rows: Sequence[Sequence[int]], cached: Sequence[int], row_pages: np.ndarray) -> Step:
    """A step without trees that asks for every token's logits."""
    tokens = np.concatenate(rows)
    counts = np.array([len(row) for row in rows])
    return step_of(tokens, counts, np.array(cached), row_pages, np.arange(len(tokens)))


@kernel
def _subtree_ends(positions: np.ndarray, row_ends: np.ndarray) -> np.ndarray:
    ends = np.empty_like(row_ends)
    for at in range(len(ends) - 1, -1, -1):
        ends[at] = at + 1
        while ends[at] < row_ends[at] and positions[ends[at]] > positions[at]:
            ends[at] = ends[ends[at]]
    return ends
