"""A segment of the static level: passages and their index, in one immutable file."""

import mmap
import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import numba
import numpy as np

from . import arrays
from .passages import BORDER, DEPTH, NOTHING, Passages
from .static import KEY, STRIDE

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


BYTES_A_PLACE = 4 + KEY / STRIDE + KEY / STRIDE**2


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
