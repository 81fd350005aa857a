"""The counts of imported n-grams. A level's index has only each context's commonest follower, and that once."""

from collections.abc import Sequence
from typing import NamedTuple

import numba
import numpy as np

from ..compiling import hot
from .llamacpp import LONGEST_CONTEXT
from .matches import TOKEN, address_of, word_at
from .passages import BORDER, START, Passages


class Counted(NamedTuple):
    keys: np.ndarray  # ascending hashes of the contexts
    followers: np.ndarray
    counts: np.ndarray


def count_imported(parts: Sequence[Passages]) -> Counted:
    found = [
        _imported(part.tokens.copy(), part.starts, part.counts.copy()) for part in parts if (part.counts > 0).any()
    ]
    table = np.concatenate([np.zeros((0, 3), np.int64), *found])
    return Counted(*table[np.argsort(table[:, 0], kind="stable")].T.copy())


@numba.njit(cache=True)
def _imported(tokens: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    passages = np.flatnonzero(counts > 0)
    table = np.empty((len(passages), 3), np.int64)
    for at, passage in enumerate(passages):
        last = starts[passage + 1] - 1
        table[at, 0] = _key(address_of(tokens) + last * TOKEN, last - starts[passage] - 1)
        table[at, 1], table[at, 2] = tokens[last], counts[passage]
    return table


@hot
def entries_after(counted: Counted, tokens: np.ndarray, length: int) -> tuple[int, int]:
    """The range of entries for the last `length` of `tokens`."""
    key = _key(address_of(tokens) + len(tokens) * TOKEN, length)
    low, high = 0, len(counted.keys)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if counted.keys[middle] < key else (low, middle)
    while high < len(counted.keys) and counted.keys[high] == key:
        high += 1
    return low, high


@hot
def is_imported(follower: int) -> bool:
    """Whether this place of a level is in an n-gram, and not in a text."""
    back = 1
    while back <= LONGEST_CONTEXT and word_at(follower - back * TOKEN) > max(BORDER, START):
        back += 1
    return word_at(follower - back * TOKEN) == BORDER and word_at(follower + TOKEN) == BORDER


@hot
def _key(follower: int, length: int) -> int:
    mixed = length
    for back in range(1, length + 1):
        mixed = (mixed + word_at(follower - back * TOKEN)) * 0x2545F4914F6CDD1D
        mixed ^= mixed >> 29
    return mixed
