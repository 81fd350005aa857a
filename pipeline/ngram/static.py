"""The static level: looking up a pattern in sorted segments that are mapped from disk.

A plain binary search over a large segment would miss the processor's cache at nearly every step. So each segment also
holds the context of every STRIDE-th place (`keys`) and of every STRIDE-th of those (`top_keys`), and each of the three
stages fetches its few cache lines at once.
"""

import numpy as np

from ..compiling import hot
from .matches import LENGTH, MOST_MATCHES, TOKEN, add_match, match_length, prefetch, word_at
from .passages import DEPTH

STRIDE = 64
KEY = DEPTH * TOKEN  # bytes: one cache line
# A segment is a row of an int64 table: four addresses, and the number of places.
TOKENS, ORDER, KEYS, TOP_KEYS, PLACES = range(5)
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
