"""`ngram-map-k4v`: as `ngram-map-k`, but only where one of a key's first four continuations clearly leads."""

import numba
import numpy as np

from .ngram_map_k import NgramMapK, next_follower
from .protocol import History

_CONTINUATIONS = 4


class NgramMapK4V(NgramMapK):
    def find_sources(self, history: History, slots: np.ndarray, sources: np.ndarray) -> None:
        settings = self.settings
        _leaders(history, slots, sources, settings.ngram_size_n, settings.ngram_size_m, settings.min_hits)


@numba.njit(cache=True)
def _leaders(history: History, slots: np.ndarray, sources: np.ndarray, n: int, m: int, min_hits: int) -> None:
    places, counts = np.zeros(_CONTINUATIONS, np.int64), np.zeros(_CONTINUATIONS, np.int64)
    for slot in slots:
        tokens = history.tokens[slot, : history.lengths[slot]]
        distinct = hits = leader = counted = 0
        follower = next_follower(tokens, 0, n, m)
        while follower:
            hits, at = hits + 1, 0
            while at < distinct and not _same(tokens, places[at], follower, m):
                at += 1
            if at == distinct < _CONTINUATIONS:
                places[at], counts[at], distinct = follower, 0, distinct + 1
            if at < distinct:
                counts[at] += 1
                counted, leader = counted + 1, at if counts[at] > counts[leader] else leader
            follower = next_follower(tokens, follower, n, m)
        leads = hits >= min_hits and counts[leader] >= 2 * (counted - counts[leader])
        sources[slot] = places[leader] if leads else 0


@numba.njit(cache=True)
def _same(tokens: np.ndarray, first: int, second: int, count: int) -> bool:
    at = 0
    while at < count and tokens[first + at] == tokens[second + at]:
        at += 1
    return at == count
