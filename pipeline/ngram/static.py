"""The static level: immutable, memory-mapped segments, each holding passages and a suffix array over them.

The array (`order`) sorts the positions by the DEPTH tokens before each, read backwards.

A plain binary search over a large segment would miss the processor's cache at nearly every step. So a segment also
holds the context of every STRIDE-th position in that order (`keys`), and every STRIDE-th of those (`top_keys`).
A search goes through `top_keys`, `keys` and `order`, and each stage prefetches its few cache lines together.
"""

import mmap
import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import numpy as np

from ..compiling import hot, kernel
from . import arrays
from .matches import LENGTH, MOST_MATCHES, TOKEN, add_match, match_length, prefetch, word_at
from .passages import BORDER, DEPTH, NOTHING, Passages

_BITS = 21  # for each token, so that three make one int64 sort key
_SHIFT = -NOTHING  # makes the markers non-negative

STRIDE = 64
KEY_BYTES = DEPTH * TOKEN  # one cache line
_BYTES_PER_POSITION = 4 + KEY_BYTES / STRIDE + KEY_BYTES / STRIDE**2
_NEIGHBOURS = MOST_MATCHES // 2  # compared on each side of where a pattern sorts

# Compiled code sees a segment as a row of `address_table`: four addresses, and the number of indexed positions.
TOKENS, ORDER, KEYS, TOP_KEYS, POSITIONS = range(5)


@dataclass(frozen=True)
class Segment:
    """Passages and their index, as views of one file."""

    tokenizer: str  # a fingerprint
    passages: Passages
    parts: dict[str, np.ndarray]  # every array of the file, by name

    @classmethod
    def decode(cls, data: Any) -> Self:
        """Raises ValueError. Lookups trust the content, so check the file's checksum first."""
        header, parts = arrays.decode(data)
        passages = Passages(parts["tokens"][DEPTH:-1], parts["sizes"], parts["leads"], parts["counts"])
        return cls(header["tokenizer"], passages, parts)

    @classmethod
    def map(cls, path: str | os.PathLike[str]) -> Self:
        """Memory-map a file. Processes that map the same file share its memory."""
        with open(path, "rb") as file:
            return cls.decode(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def encode_segment(tokenizer: str, passages: Passages, order: np.ndarray | None = None) -> bytearray:
    """The content of a segment's file. Without an `order` from `sort_range`, the positions are sorted here."""
    tokens = padded(passages)
    if order is None:
        order = sort_range(tokens, passages.sizes, passages.leads, NOTHING, int(tokens.max()) + 1)
    keys = np.stack([tokens[order[::STRIDE] - back] for back in range(1, DEPTH + 1)], 1)
    parts = {**passages._asdict(), "tokens": tokens, "order": order, "keys": keys, "top_keys": keys[::STRIDE].copy()}
    return arrays.encode(parts, tokenizer=tokenizer)


def stored_bytes(passages: Passages) -> np.ndarray:
    """The bytes that each passage takes in a segment."""
    return 4.0 * (passages.sizes + 3) + _BYTES_PER_POSITION * (passages.sizes - passages.leads)


def address_table(segments: Sequence[Segment]) -> np.ndarray:
    """The segments as `find_in_static` takes them. The addresses are valid while `segments` are alive."""
    names = "tokens", "order", "keys", "top_keys"
    rows = []
    for segment in segments:
        addresses = [segment.parts[name].ctypes.data for name in names]
        rows.append([*addresses, len(segment.parts["order"])])
    return np.array(rows, np.int64).reshape(-1, len(names) + 1)


def padded(passages: Passages) -> np.ndarray:
    """The tokens as the index numbers them. The borders at both ends keep a lookup from reading outside the array."""
    return np.concatenate([np.full(DEPTH, BORDER), passages.tokens, [BORDER]], dtype=np.int32)


def plan_ranges(tokens: np.ndarray, passages: Passages, ranges: int) -> list[tuple[int, int]]:
    """Split the token ids into ranges that `sort_range` can sort apart, each with about equally many positions."""
    ends = np.cumsum(_count_positions(tokens, passages.sizes, passages.leads))
    cuts = np.searchsorted(ends, ends[-1] * np.arange(1, ranges) / ranges, side="right")
    borders = [int(border) - _SHIFT for border in np.unique([0, *cuts, len(ends)])]
    return list(pairwise(borders))


@kernel
def _count_positions(tokens: np.ndarray, sizes: np.ndarray, leads: np.ndarray) -> np.ndarray:
    """How many indexed positions follow each token."""
    counts = np.zeros(tokens.max() + _SHIFT + 1, np.int64)
    start = DEPTH
    for passage, size in enumerate(sizes):
        for position in range(start + leads[passage], start + size):
            counts[tokens[position - 1] + _SHIFT] += 1
        start += size
    return counts


@kernel
def sort_range(tokens: np.ndarray, sizes: np.ndarray, leads: np.ndarray, low: int, high: int) -> np.ndarray:
    """The part of the suffix array whose previous token is at least `low` and below `high`, as uint32."""
    counts = _count_positions(tokens, sizes, leads)[low + _SHIFT : high + _SHIFT]
    ends = np.cumsum(counts) - counts
    order = np.empty(counts.sum(), np.uint32)
    start = DEPTH
    for passage, size in enumerate(sizes):
        for position in range(start + leads[passage], start + size):
            if low <= tokens[position - 1] < high:
                order[ends[tokens[position - 1] - low]] = position
                ends[tokens[position - 1] - low] += 1
        start += size
    # That was a counting sort by the last token. Each range of ties is now sorted by three more tokens at a time.
    ties = [(ends[at] - counts[at], ends[at], 1) for at in range(len(counts))]
    while ties:
        first, end, depth = ties.pop()
        if end - first > 1 and depth < DEPTH:
            keys = _sort_by_three(tokens, order[first:end], depth)
            tied = 0
            for at in range(1, len(keys) + 1):
                if at == len(keys) or keys[at] != keys[tied]:
                    if at - tied > 1:
                        ties.append((first + tied, first + at, depth + 3))
                    tied = at
    return order


@kernel
def _sort_by_three(tokens: np.ndarray, positions: np.ndarray, depth: int) -> np.ndarray:
    """Sort `positions` by the three tokens before the nearest `depth`, and return the keys in that order."""
    keys = np.zeros(len(positions), np.int64)
    for at, position in enumerate(positions):
        for back in range(depth + 1, depth + 4):
            keys[at] = keys[at] << _BITS | tokens[position - back] + _SHIFT
    ranks = np.argsort(keys, kind="mergesort")
    positions[:] = positions[ranks]
    return keys[ranks]


@hot
def find_in_static(segments: np.ndarray, pattern: np.ndarray, matches: np.ndarray) -> int:
    """Fill `matches` with the longest ones, or an even sample where there are many. Returns their count."""
    count = 0
    for at in range(len(segments)):
        if segments[at, POSITIONS]:
            count = _find_in_segment(segments[at], pattern, matches, count)
    return count


@hot
def sample_followers(segment: np.ndarray, pattern: np.ndarray, followers: np.ndarray) -> tuple[int, int]:
    """Fill `followers` with an even sample of the tokens after `pattern`. Returns its size, and each one's weight."""
    low = high = 0
    # The matches lie between the rank of the pattern and that of the next one in sorted order.
    for _ in range(2):
        low = high
        high = _rank(segment, pattern)
        pattern[-1] += 1
    pattern[-1] -= 2
    step = max(1, (high - low + len(followers) - 1) // len(followers))
    count = 0
    for rank in range(low, high, step):
        followers[count] = _follower(segment, rank)
        count += 1
    return count, step


@hot
def _find_in_segment(segment: np.ndarray, pattern: np.ndarray, matches: np.ndarray, count: int) -> int:
    positions = segment[POSITIONS]
    at = _rank(segment, pattern)
    low, high = max(0, at - _NEIGHBOURS), min(positions, at + _NEIGHBOURS)
    _prefetch_contexts(segment, low, high, 1)
    longest = max(
        _match_length_at(segment, max(at - 1, 0), pattern), _match_length_at(segment, min(at, positions - 1), pattern)
    )
    if not longest or (count and longest + 1 < matches[0, LENGTH]):
        return count
    step = 1
    # If the longest matches reach past the neighbours, widen the range to nearly all of them, and sample it evenly.
    if max(_match_length_at(segment, low, pattern), _match_length_at(segment, high - 1, pattern)) == longest:
        first, end = _key_rank(segment, pattern[:longest], 0), _key_rank(segment, pattern[:longest], 1)
        if end > first:
            low, high = min(low, first * STRIDE), max(high, (end - 1) * STRIDE + 1)
            step = (high - low + MOST_MATCHES - 1) // MOST_MATCHES
            for rank in range(low, high, step):
                prefetch(segment[ORDER] + rank * TOKEN)
            _prefetch_contexts(segment, low, high, step)
    for rank in range(low, high, step):
        length = _match_length_at(segment, rank, pattern)
        if length and length + 1 >= longest:
            count = add_match(matches, count, _follower(segment, rank), length)
    return count


@hot
def _rank(segment: np.ndarray, pattern: np.ndarray) -> int:
    """How many positions sort before `pattern`."""
    key = _key_rank(segment, pattern, 0)
    low, high = max(0, (key - 1) * STRIDE + 1), min(key * STRIDE, segment[POSITIONS])
    for rank in range(low, high + 16, 16):
        prefetch(segment[ORDER] + rank * TOKEN)
    _prefetch_contexts(segment, low + 3, high, 4)
    while low < high:
        if high - low < 4:
            _prefetch_contexts(segment, low, high, 1)
        middle = (low + high - 1) // 2
        if _compare(_follower(segment, middle) - TOKEN, -TOKEN, pattern) < 0:
            low = middle + 1
        else:
            high = middle
    return low


@hot
def _key_rank(segment: np.ndarray, pattern: np.ndarray, inclusive: int) -> int:
    """How many keys sort before `pattern`. If `inclusive` is 1, those that begin with it count too."""
    keys = (segment[POSITIONS] + STRIDE - 1) // STRIDE
    top = _search(segment[TOP_KEYS], 0, (keys + STRIDE - 1) // STRIDE, pattern, inclusive)
    low, high = max(0, (top - 1) * STRIDE + 1), min(top * STRIDE, keys)
    for key in range(low, high):
        prefetch(segment[KEYS] + key * KEY_BYTES)
    return _search(segment[KEYS], low, high, pattern, inclusive)


@hot
def _search(keys: int, low: int, high: int, pattern: np.ndarray, inclusive: int) -> int:
    while low < high:
        middle = (low + high) // 2
        prefetch(keys + (low + middle) // 2 * KEY_BYTES)
        prefetch(keys + (middle + 1 + high) // 2 * KEY_BYTES)
        if _compare(keys + middle * KEY_BYTES, TOKEN, pattern) < inclusive:
            low = middle + 1
        else:
            high = middle
    return low


@hot
def _compare(newest: int, step: int, pattern: np.ndarray) -> int:
    """Negative, zero or positive as the tokens from the address `newest` on sort before, with or after `pattern`."""
    for at in range(len(pattern)):
        difference = word_at(newest + at * step) - pattern[at]
        if difference:
            return difference
    return 0


@hot
def _follower(segment: np.ndarray, rank: int) -> int:
    """The address of the token that has this rank in the suffix array."""
    return segment[TOKENS] + (word_at(segment[ORDER] + rank * TOKEN) & 0xFFFFFFFF) * TOKEN


@hot
def _match_length_at(segment: np.ndarray, rank: int, pattern: np.ndarray) -> int:
    return match_length(_follower(segment, rank), pattern)


@hot
def _prefetch_contexts(segment: np.ndarray, low: int, high: int, step: int) -> None:
    for rank in range(low, high, step):
        prefetch(_follower(segment, rank) - TOKEN)
