"""The static level: looking up a pattern in sorted segments that are mapped from disk.

A plain binary search over a large segment would miss the processor's cache at nearly every step. So each segment also
holds the context of every STRIDE-th place (`keys`) and of every STRIDE-th of those (`top_keys`), and each of the three
stages fetches its few cache lines at once.
"""

import mmap
import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import numba
import numpy as np

from ..compiling import hot
from . import arrays
from .matches import LENGTH, MOST_MATCHES, TOKEN, add_match, match_length, prefetch, word_at
from .passages import BORDER, DEPTH, NOTHING, Passages

_BITS = 21  # three tokens make one key
_SHIFT = -NOTHING


def padded(passages: Passages) -> np.ndarray:
    """The tokens as an index numbers them. Borders at the ends let a lookup read past any place."""
    return np.concatenate([np.full(DEPTH, BORDER), passages.tokens, [BORDER]], dtype=np.int32)


def plan_ranges(tokens: np.ndarray, passages: Passages, ranges: int) -> list[tuple[int, int]]:
    """Ranges of last tokens with about equally many places."""
    ends = np.cumsum(_count_places(tokens, passages.sizes, passages.leads))
    cuts = np.searchsorted(ends, ends[-1] * np.arange(1, ranges) / ranges, side="right")
    borders = [int(border) - _SHIFT for border in np.unique([0, *cuts, len(ends)])]
    return list(pairwise(borders))


@numba.njit(cache=True)
def _count_places(tokens: np.ndarray, sizes: np.ndarray, leads: np.ndarray) -> np.ndarray:
    counts, start = np.zeros(tokens.max() + _SHIFT + 1, np.int64), DEPTH
    for passage, size in enumerate(sizes):
        for place in range(start + leads[passage], start + size):
            counts[tokens[place - 1] + _SHIFT] += 1
        start += size
    return counts


@numba.njit(cache=True)
def sort_range(tokens: np.ndarray, sizes: np.ndarray, leads: np.ndarray, low: int, high: int) -> np.ndarray:
    """The sorted places whose last token is at least `low` and below `high`, as uint32."""
    counts = _count_places(tokens, sizes, leads)[low + _SHIFT : high + _SHIFT]
    ends = np.cumsum(counts) - counts
    order, start = np.empty(counts.sum(), np.uint32), DEPTH
    for passage, size in enumerate(sizes):
        for place in range(start + leads[passage], start + size):
            if low <= tokens[place - 1] < high:
                order[ends[tokens[place - 1] - low]] = place
                ends[tokens[place - 1] - low] += 1
        start += size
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


@numba.njit(cache=True)
def _sort_by_three(tokens: np.ndarray, places: np.ndarray, depth: int) -> np.ndarray:
    """Sort by the three tokens past the first `depth`, and return their keys in that order."""
    keys = np.zeros(len(places), np.int64)
    for at, place in enumerate(places):
        for back in range(depth + 1, depth + 4):
            keys[at] = keys[at] << _BITS | tokens[place - back] + _SHIFT
    ranks = np.argsort(keys, kind="mergesort")
    places[:] = places[ranks]
    return keys[ranks]


@dataclass(frozen=True)
class Segment:
    tokenizer: str  # a fingerprint
    passages: Passages
    parts: dict[str, np.ndarray]

    @classmethod
    def decode(cls, data: Any) -> Self:
        """Raises ValueError. Lookups trust the content, so check the file's checksum first."""
        header, parts = arrays.decode(data)
        passages = Passages(parts["tokens"][DEPTH:-1], parts["sizes"], parts["leads"], parts["counts"])
        return cls(header["tokenizer"], passages, parts)

    @classmethod
    def map(cls, path: str | os.PathLike[str]) -> Self:
        """Processes that map one file share its memory."""
        with open(path, "rb") as file:
            return cls.decode(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def encode_segment(tokenizer: str, passages: Passages, order: np.ndarray | None = None) -> bytearray:
    """Without an `order` from `sort_range`, the places are sorted here."""
    tokens = padded(passages)
    if order is None:
        order = sort_range(tokens, passages.sizes, passages.leads, NOTHING, int(tokens.max()) + 1)
    keys = np.stack([tokens[order[::STRIDE] - back] for back in range(1, DEPTH + 1)], 1)
    parts = {**passages._asdict(), "tokens": tokens, "order": order, "keys": keys, "top_keys": keys[::STRIDE].copy()}
    return arrays.encode(parts, tokenizer=tokenizer)


def stored_bytes(passages: Passages) -> np.ndarray:
    """[passages] what each takes in a segment."""
    return 4.0 * (passages.sizes + 3) + BYTES_A_PLACE * (passages.sizes - passages.leads)


def address_table(segments: Sequence[Segment]) -> np.ndarray:
    """What `find_in_static` takes. It is valid while `segments` live."""
    names = "tokens", "order", "keys", "top_keys"
    rows = [[*(part.parts[name].ctypes.data for name in names), len(part.parts["order"])] for part in segments]
    return np.array(rows, np.int64).reshape(-1, len(names) + 1)


STRIDE = 64
KEY = DEPTH * TOKEN  # bytes: one cache line
# A segment is a row of an int64 table: four addresses, and the number of places.
TOKENS, ORDER, KEYS, TOP_KEYS, PLACES = range(5)
BYTES_A_PLACE = 4 + KEY / STRIDE + KEY / STRIDE**2
_NEIGHBOURS = MOST_MATCHES // 2


@hot
def find_in_static(segments: np.ndarray, pattern: np.ndarray, matches: np.ndarray) -> int:
    """The longest matches. Where there are many, an even sample of them."""
    count = 0
    for at in range(len(segments)):
        if segments[at, PLACES]:
            count = _find(segments[at], pattern, matches, count)
    return count


@hot
def sample_followers(segment: np.ndarray, pattern: np.ndarray, followers: np.ndarray) -> tuple[int, int]:
    """Fill `followers` with an even sample of the places after `pattern`. Returns its size, and each one's weight."""
    low = high = 0
    for _ in range(2):  # the second time, for the next pattern in their order
        low, high = high, _rank(segment, pattern)
        pattern[-1] += 1
    pattern[-1] -= 2
    step, count = max(1, (high - low + len(followers) - 1) // len(followers)), 0
    for rank in range(low, high, step):
        followers[count] = _follower(segment, rank)
        count += 1
    return count, step


@hot
def _find(segment: np.ndarray, pattern: np.ndarray, matches: np.ndarray, count: int) -> int:
    places = segment[PLACES]
    at = _rank(segment, pattern)
    low, high = max(0, at - _NEIGHBOURS), min(places, at + _NEIGHBOURS)
    _fetch(segment, low, high, 1)
    longest = max(_length(segment, max(at - 1, 0), pattern), _length(segment, min(at, places - 1), pattern))
    if not longest or (count and longest + 1 < matches[0, LENGTH]):
        return count
    step = 1
    if max(_length(segment, low, pattern), _length(segment, high - 1, pattern)) == longest:
        first, end = _key_rank(segment, pattern[:longest], 0), _key_rank(segment, pattern[:longest], 1)
        if end > first:
            low, high = min(low, first * STRIDE), max(high, (end - 1) * STRIDE + 1)
            step = (high - low + MOST_MATCHES - 1) // MOST_MATCHES
            for rank in range(low, high, step):
                prefetch(segment[ORDER] + rank * TOKEN)
            _fetch(segment, low, high, step)
    for rank in range(low, high, step):
        length = _length(segment, rank, pattern)
        if length and length + 1 >= longest:
            count = add_match(matches, count, _follower(segment, rank), length)
    return count


@hot
def _rank(segment: np.ndarray, pattern: np.ndarray) -> int:
    """How many places sort before `pattern`."""
    key = _key_rank(segment, pattern, 0)
    low, high = max(0, (key - 1) * STRIDE + 1), min(key * STRIDE, segment[PLACES])
    for rank in range(low, high + 16, 16):
        prefetch(segment[ORDER] + rank * TOKEN)
    _fetch(segment, low + 3, high, 4)
    while low < high:
        if high - low < 4:
            _fetch(segment, low, high, 1)
        middle = (low + high - 1) // 2
        if _compare(_follower(segment, middle) - TOKEN, -TOKEN, pattern) < 0:
            low = middle + 1
        else:
            high = middle
    return low


@hot
def _key_rank(segment: np.ndarray, pattern: np.ndarray, bar: int) -> int:
    """How many keys sort before `pattern`; with a `bar` of 1, those that begin with it count too."""
    keys = (segment[PLACES] + STRIDE - 1) // STRIDE
    top = _search(segment[TOP_KEYS], 0, (keys + STRIDE - 1) // STRIDE, pattern, bar)
    low, high = max(0, (top - 1) * STRIDE + 1), min(top * STRIDE, keys)
    for key in range(low, high):
        prefetch(segment[KEYS] + key * KEY)
    return _search(segment[KEYS], low, high, pattern, bar)


@hot
def _search(keys: int, low: int, high: int, pattern: np.ndarray, bar: int) -> int:
    while low < high:
        middle = (low + high) // 2
        prefetch(keys + (low + middle) // 2 * KEY)
        prefetch(keys + (middle + 1 + high) // 2 * KEY)
        if _compare(keys + middle * KEY, TOKEN, pattern) < bar:
            low = middle + 1
        else:
            high = middle
    return low


@hot
def _compare(newest: int, step: int, pattern: np.ndarray) -> int:
    for at in range(len(pattern)):
        difference = word_at(newest + at * step) - pattern[at]
        if difference:
            return difference
    return 0


@hot
def _follower(segment: np.ndarray, rank: int) -> int:
    return segment[TOKENS] + (word_at(segment[ORDER] + rank * TOKEN) & 0xFFFFFFFF) * TOKEN


@hot
def _length(segment: np.ndarray, rank: int, pattern: np.ndarray) -> int:
    return match_length(_follower(segment, rank), pattern)


@hot
def _fetch(segment: np.ndarray, low: int, high: int, step: int) -> None:
    for rank in range(low, high, step):
        prefetch(_follower(segment, rank) - TOKEN)
