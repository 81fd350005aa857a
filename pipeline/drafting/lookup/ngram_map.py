"""`ngram-map-k4v`: as `ngram-map-k`, but only where one of a key's first four continuations clearly leads."""

import numba
import numpy as np

from ...compiling import hot
from ...config.speculation import Settled
from ...ngram.matches import repeats_end
from ..protocol import DraftPrices, Drafts, History, Pass, Resources, widened
from .guesses import COPY_PRIORS, Guesses, copy_guess, new_guesses, offer, score, went_wrong


class NgramSimple:
    def __init__(self, settings: Settled, resources: Resources) -> None:
        self.most_nodes, self._settings = min(settings.n_max, settings.ngram_size_m), settings
        self._guesses = new_guesses(resources.slots, self.most_nodes, COPY_PRIORS)

    def begin(self, history: History, slots: np.ndarray) -> None:
        """It keeps nothing of a row."""

    def draft(
        self, history: History, slots: np.ndarray, depths: np.ndarray, terms: DraftPrices, drafts: Drafts
    ) -> None:
        _guess(history, slots[depths > 0], self._guesses, self._settings.ngram_size_n, self._settings.ngram_size_m)
        offer(self._guesses, slots, depths, self._settings.n_min, drafts)

    def observe(self, history: History, slots: np.ndarray, added: np.ndarray, target: Pass | None) -> None:
        score(self._guesses, history, slots, added)


@hot
def _guess(history: History, slots: np.ndarray, guesses: Guesses, n: int, m: int) -> None:
    for slot in slots:
        tokens, newest = history.tokens[slot, : history.lengths[slot]], history.lengths[slot] - 1
        guesses.counts[slot] = 0
        for follower in range(newest - 1 if newest > n + m + 1 else 0, n, -1):
            if repeats_end(tokens, follower, n):
                if min(m, newest - follower) >= n:
                    copy_guess(guesses, slot, tokens[follower:newest])
                break


class NgramMapK:
    """A row is scanned rather than indexed, so a place in it stands for its key."""

    def __init__(self, settings: Settled, resources: Resources) -> None:
        self.most_nodes, self.settings = min(settings.n_max, settings.ngram_size_m), settings
        self._guesses = new_guesses(resources.slots, self.most_nodes, COPY_PRIORS)
        self._sources = np.zeros(resources.slots, np.int32)  # where each row's last guess was copied from, or 0
        self._lengths = np.zeros((resources.slots, 0), np.int16)  # by place: how much to copy from there

    def begin(self, history: History, slots: np.ndarray) -> None:
        self._lengths = widened(self._lengths, history)
        self._lengths[slots] = self.most_nodes

    def find_sources(self, history: History, slots: np.ndarray, sources: np.ndarray) -> None:
        _first_followers(history, slots, sources, self.settings.ngram_size_n, self.settings.ngram_size_m)

    def draft(
        self, history: History, slots: np.ndarray, depths: np.ndarray, terms: DraftPrices, drafts: Drafts
    ) -> None:
        asked = slots[depths > 0]
        self.find_sources(history, asked, self._sources)
        _copy(history, asked, self._sources, self._lengths, self._guesses)
        offer(self._guesses, slots, depths, self.settings.n_min, drafts)

    def observe(self, history: History, slots: np.ndarray, added: np.ndarray, target: Pass | None) -> None:
        score(self._guesses, history, slots, added)
        wrong = slots[went_wrong(self._guesses, slots, added)]
        self._lengths[wrong, self._sources[wrong]] = self._guesses.right[wrong]


@hot
def next_follower(tokens: np.ndarray, after: int, n: int, m: int) -> int:
    """The next place that follows the last n tokens, with m tokens and the newest still to come; or 0."""
    newest = len(tokens) - 1
    for follower in range(max(after, n) + 1, newest - m if newest >= 2 * n + m else 0):
        if repeats_end(tokens, follower, n):
            return follower
    return 0


@hot
def _first_followers(history: History, slots: np.ndarray, sources: np.ndarray, n: int, m: int) -> None:
    for slot in slots:
        sources[slot] = next_follower(history.tokens[slot, : history.lengths[slot]], 0, n, m)


@hot
def _copy(history: History, slots: np.ndarray, sources: np.ndarray, lengths: np.ndarray, guesses: Guesses) -> None:
    for slot in slots:
        source = sources[slot]
        copy_guess(guesses, slot, history.tokens[slot, source : source + (lengths[slot, source] if source else 0)])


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
