"""Reads and writes llama.cpp's n-gram cache files, and looks up the counts that were read from them.

A record is all int32: 4 context tokens (-1 if unused), the number of followers, and each follower with its count.

A level indexes only the commonest follower of an imported context, and only once. The other followers and the counts
are in a separate table, `Counted`.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ..compiling import hot, kernel
from .matches import TOKEN, address_of, word_at
from .passages import BORDER, START, Passages

LONGEST_CONTEXT = 4
STATIC_CONTEXT = 2  # the only length in a static file
_HEADER = LONGEST_CONTEXT + 1  # words in a record before its followers
_CHUNK = 1 << 22  # tokens counted at once

# What the compiled parser can find wrong with a file. 0 is nothing.
_TRUNCATED = 1
_MALFORMED = 2
_UNKNOWN_TOKEN = 3
_FAULTS = {
    _TRUNCATED: "it ends in the middle of a record",
    _MALFORMED: "a record has no context, no followers or a count below 1",
    _UNKNOWN_TOKEN: "it holds token ids that this model's vocabulary lacks, so it was made with another tokenizer",
}


def read_cache(data: bytes, vocabulary: int, *, is_cut: bool = False) -> Passages:
    """One passage for each context and follower. Raises ValueError for a damaged file, or another tokenizer's.

    With `is_cut`, `data` is only the start of a file, and may end within any record but the first.
    """
    words = np.frombuffer(data, "<i4", len(data) // 4)
    fault, *arrays = _read(words, vocabulary)
    passages = Passages(*arrays)
    if is_cut and fault == _TRUNCATED and len(passages.tokens):
        return passages
    if fault or len(data) % 4:
        raise ValueError(_FAULTS[fault or _TRUNCATED])
    return passages


def write_cache(parts: list[Passages], lengths: list[int]) -> tuple[bytes, int]:
    """A file with the counts of all contexts of these lengths, and its number of records."""
    tables = []
    total_records = 0
    for length in lengths:
        words, records = _records(*_count_ngrams(parts, length))
        tables.append(words.astype("<i4").tobytes())
        total_records += records
    return b"".join(tables), total_records


def _count_ngrams(parts: list[Passages], length: int) -> tuple[np.ndarray, np.ndarray]:
    """Each context of `length` tokens with its follower, and their counts. Counting in chunks bounds the memory."""
    ngrams = [np.zeros((0, length + 1), np.int32)]
    counts = [np.zeros(0, np.int64)]
    for part in parts:
        for chunk in _chunks(part):
            chunk_ngrams, chunk_counts = _totals(*_ngrams(*chunk, length))
            ngrams.append(chunk_ngrams)
            counts.append(chunk_counts)
    return _totals(np.concatenate(ngrams), np.concatenate(counts))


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


@kernel
def _ngrams(
    tokens: np.ndarray, sizes: np.ndarray, leads: np.ndarray, counts: np.ndarray, length: int
) -> tuple[np.ndarray, np.ndarray]:
    """Every n-gram of `length` + 1 tokens with its weight. An imported one counts only at its own length."""
    ngrams = np.empty((len(tokens), length + 1), np.int32)
    weights = np.empty(len(tokens), np.int64)
    found = end = 0
    for passage, size in enumerate(sizes):
        end += size
        first = end
        while first > end - size and tokens[first - 1] >= 0:  # back to the last marker, which leaves out the source
            first -= 1
        if counts[passage] <= 0 or end - first == length + 1:
            for at in range(first, end - length):
                ngrams[found] = tokens[at : at + length + 1]
                weights[found] = max(1, counts[passage])
                found += 1
    return ngrams[:found], weights[:found]


@kernel
def _records(ngrams: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, int]:
    """Sorted n-grams as the words of a file, and the number of records."""
    words = np.full(len(ngrams) * (_HEADER + 2), -1, np.int32)
    length = ngrams.shape[1] - 1
    head = end = records = 0
    for row, ngram in enumerate(ngrams):
        if not row or (ngram[:length] != ngrams[row - 1, :length]).any():
            head = end
            end += _HEADER
            records += 1
            words[head : head + length] = ngram[:length]
            words[head + LONGEST_CONTEXT] = 0
        words[head + LONGEST_CONTEXT] += 1
        words[end] = ngram[length]
        words[end + 1] = min(counts[row], 2**31 - 1)
        end += 2
    return words[:end], records


@kernel
def _read(words: np.ndarray, vocabulary: int) -> tuple[int, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The fault, if any, and the arrays of `Passages` for the records before it."""
    tokens = np.empty(len(words) // 2 * (_HEADER + 1), np.int32)
    sizes, leads, counts = np.empty((3, len(words) // 2), np.int32)
    at = size = passages = fault = 0
    while at < len(words):
        followers = words[at + LONGEST_CONTEXT] if at + _HEADER <= len(words) else 1
        if at + _HEADER + 2 * followers > len(words):
            fault = _TRUNCATED
            break
        context = words[at : at + LONGEST_CONTEXT]
        pairs = words[at + _HEADER : at + _HEADER + 2 * max(0, followers)]
        length = (context != -1).sum()
        if not length or followers < 1 or pairs[1::2].min() < 1:
            fault = _MALFORMED
            break
        if min(context[:length].min(), pairs[::2].min()) < 0 or max(context.max(), pairs[::2].max()) >= vocabulary:
            fault = _UNKNOWN_TOKEN
            break
        commonest = pairs[1::2].argmax()
        for follower in range(followers):
            tokens[size] = BORDER
            tokens[size + length + 1] = pairs[2 * follower]
            tokens[size + 1 : size + length + 1] = context[:length]
            sizes[passages] = length + 2
            leads[passages] = length + 1 if follower == commonest else length + 2
            counts[passages] = pairs[2 * follower + 1]
            size += length + 2
            passages += 1
        at += _HEADER + 2 * followers
    return fault, tokens[:size], sizes[:passages], leads[:passages], counts[:passages]


class Counted(NamedTuple):
    """The imported n-grams, with one entry for each context and follower."""

    keys: np.ndarray  # ascending hashes of the contexts
    followers: np.ndarray
    counts: np.ndarray


def count_imported(parts: Sequence[Passages]) -> Counted:
    with_imports = [part for part in parts if (part.counts > 0).any()]
    found = [_imported(part.tokens.copy(), part.starts, part.counts.copy()) for part in with_imports]
    table = np.concatenate([np.zeros((0, 3), np.int64), *found])
    return Counted(*table[np.argsort(table[:, 0], kind="stable")].T.copy())


@kernel
def _imported(tokens: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """[n-grams, 3]: the hash of the context, the follower and the count."""
    passages = np.flatnonzero(counts > 0)
    table = np.empty((len(passages), 3), np.int64)
    for at, passage in enumerate(passages):
        last = starts[passage + 1] - 1
        table[at, 0] = _context_hash(address_of(tokens) + last * TOKEN, last - starts[passage] - 1)
        table[at, 1] = tokens[last]
        table[at, 2] = counts[passage]
    return table


@hot
def entries_after(counted: Counted, tokens: np.ndarray, length: int) -> tuple[int, int]:
    """The range of entries whose context is the last `length` of `tokens`."""
    key = _context_hash(address_of(tokens) + len(tokens) * TOKEN, length)
    low, high = 0, len(counted.keys)
    while low < high:
        middle = (low + high) // 2
        if counted.keys[middle] < key:
            low = middle + 1
        else:
            high = middle
    while high < len(counted.keys) and counted.keys[high] == key:
        high += 1
    return low, high


@hot
def is_imported(follower: int) -> bool:
    """Whether the token at this address belongs to an imported n-gram, and not to an output."""
    back = 1
    while back <= LONGEST_CONTEXT and word_at(follower - back * TOKEN) > max(BORDER, START):
        back += 1
    return word_at(follower - back * TOKEN) == BORDER and word_at(follower + TOKEN) == BORDER


@hot
def _context_hash(follower: int, length: int) -> int:
    mixed = length
    for back in range(1, length + 1):
        mixed = (mixed + word_at(follower - back * TOKEN)) * 0x2545F4914F6CDD1D
        mixed ^= mixed >> 29
    return mixed
