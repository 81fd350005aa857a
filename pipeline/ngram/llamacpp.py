"""The counts of imported n-grams. A level's index has only each context's commonest follower, and that once."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numba
import numpy as np

from ..compiling import hot
from .matches import TOKEN, address_of, word_at
from .passages import BORDER, START, Passages

LONGEST_CONTEXT = 4
_HEAD = LONGEST_CONTEXT + 1
_CHUNK = 1 << 22  # tokens counted at once
_FAULTS = (
    "",
    "it ends in the middle of a record",
    "a record has no context, no followers or a count below 1",
    "it holds token ids that this model's vocabulary lacks, so it was made with another tokenizer",
)


def read_cache(data: bytes, vocabulary: int, *, is_cut: bool = False) -> Passages:
    """One passage for each context and follower. Only a context's commonest follower is drafted. Raises ValueError.

    With `is_cut`, `data` is only a file's start, and may end within a record but the first.
    """
    words = np.frombuffer(data, "<i4", len(data) // 4)
    fault, *arrays = _read(words, vocabulary)
    if (fault or len(data) % 4) and not (is_cut and fault == 1 and len(arrays[0])):
        raise ValueError(_FAULTS[fault or 1])
    return Passages(*arrays)


def write_cache(parts: list[Passages], lengths: list[int]) -> tuple[bytes, int]:
    """The counts of all contexts of these lengths, and the number of records."""
    tables = []
    for length in lengths:
        counted = [_totals(*_ngrams(*chunk, length)) for part in parts for chunk in _chunks(part)]
        empty = np.zeros((0, length + 1), np.int32), np.zeros(0, np.int64)
        tables.append(_records(*_totals(*map(np.concatenate, zip(empty, *counted, strict=True)))))
    return b"".join(words.astype("<i4").tobytes() for words, _ in tables), sum(records for _, records in tables)


def _chunks(passages: Passages) -> list[Passages]:
    starts = passages.starts
    borders = np.unique([0, *np.searchsorted(starts, np.arange(0, starts[-1], _CHUNK)), len(passages.sizes)])
    return [passages.cut(first, end) for first, end in pairwise(borders)]


def _totals(ngrams: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each n-gram once, in order, with its counts summed."""
    if not len(ngrams):
        return ngrams, counts
    order = np.lexsort(ngrams.T[::-1])
    ngrams = ngrams[order]
    firsts = np.flatnonzero(np.concatenate([[True], (ngrams[1:] != ngrams[:-1]).any(1)]))
    return ngrams[firsts], np.add.reduceat(counts[order], firsts)


@numba.njit(cache=True)
def _ngrams(
    tokens: np.ndarray, sizes: np.ndarray, leads: np.ndarray, counts: np.ndarray, length: int
) -> tuple[np.ndarray, np.ndarray]:
    ngrams, weights = np.empty((len(tokens), length + 1), np.int32), np.empty(len(tokens), np.int64)
    found = end = 0
    for passage, size in enumerate(sizes):
        first = end = end + size
        while first > end - size and tokens[first - 1] >= 0:  # back to the last mark, past which the source stands
            first -= 1
        if counts[passage] <= 0 or end - first == length + 1:
            for at in range(first, end - length):
                ngrams[found], weights[found] = tokens[at : at + length + 1], max(1, counts[passage])
                found += 1
    return ngrams[:found], weights[:found]


@numba.njit(cache=True)
def _records(ngrams: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, int]:
    words, length = np.full(len(ngrams) * (_HEAD + 2), -1, np.int32), ngrams.shape[1] - 1
    head = end = records = 0
    for row, ngram in enumerate(ngrams):
        if not row or (ngram[:length] != ngrams[row - 1, :length]).any():
            head, end, records = end, end + _HEAD, records + 1
            words[head : head + length], words[head + LONGEST_CONTEXT] = ngram[:length], 0
        words[head + LONGEST_CONTEXT] += 1
        words[end], words[end + 1] = ngram[length], min(counts[row], 2**31 - 1)
        end += 2
    return words[:end], records


@numba.njit(cache=True)
def _read(words: np.ndarray, vocabulary: int) -> tuple[int, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    tokens = np.empty(len(words) // 2 * (_HEAD + 1), np.int32)
    sizes, leads, counts = np.empty((3, len(words) // 2), np.int32)
    at = size = passages = fault = 0
    while at < len(words):
        followers = words[at + LONGEST_CONTEXT] if at + _HEAD <= len(words) else 1
        if at + _HEAD + 2 * followers > len(words):
            fault = 1
            break
        context, pairs = words[at : at + LONGEST_CONTEXT], words[at + _HEAD : at + _HEAD + 2 * max(0, followers)]
        length = (context != -1).sum()
        if not length or followers < 1 or pairs[1::2].min() < 1:
            fault = 2
            break
        if min(context[:length].min(), pairs[::2].min()) < 0 or max(context.max(), pairs[::2].max()) >= vocabulary:
            fault = 3
            break
        commonest = pairs[1::2].argmax()
        for follower in range(followers):
            tokens[size], tokens[size + length + 1] = BORDER, pairs[2 * follower]
            tokens[size + 1 : size + length + 1] = context[:length]
            sizes[passages], leads[passages] = length + 2, length + 1 + (follower != commonest)
            counts[passages] = pairs[2 * follower + 1]
            size, passages = size + length + 2, passages + 1
        at += _HEAD + 2 * followers
    return fault, tokens[:size], sizes[:passages], leads[:passages], counts[:passages]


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
