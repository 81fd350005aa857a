"""`ngram-simple`, `ngram-map-k` and `ngram-map-k4v`, as in llama.cpp.

Each takes the row's last n tokens as a key, finds it earlier in the row, and copies up to m tokens that followed it.
They differ in which occurrence they copy from. A follower is the position just after an occurrence.
"""

import numpy as np

from ...compiling import hot, kernel
from ...config.speculation import StrategySettings
from ...ngram.matches import repeats_end
from ..protocol import DraftPrices, Drafts, History, Resources, TargetPass, pad_to_history
from .guesses import COPY_PRIORS, Guesses, copy_guess, new_guesses, score, went_wrong, write_drafts

_K4V_CONTINUATIONS = 4


class NgramSimple:
    """Copies from the key's latest occurrence."""

    def __init__(self, settings: StrategySettings, resources: Resources) -> None:
        self.max_nodes = min(settings.n_max, settings.ngram_size_m)
        self._settings = settings
        self._guesses = new_guesses(resources.slots, self.max_nodes, COPY_PRIORS)

    def begin(self, history: History, slots: np.ndarray) -> None:
        """It keeps no state for a row."""

    def draft(
        self, history: History, slots: np.ndarray, depths: np.ndarray, prices: DraftPrices, drafts: Drafts
    ) -> None:
        settings = self._settings
        _copy_from_latest(history, slots[depths > 0], self._guesses, settings.ngram_size_n, settings.ngram_size_m)
        write_drafts(self._guesses, slots, depths, settings.n_min, drafts)

    def observe(self, history: History, slots: np.ndarray, added: np.ndarray, target: TargetPass | None) -> None:
        score(self._guesses, history, slots, added)


class NgramMapK:
    """Copies from the key's first occurrence, and no more tokens than were right the last time that it did.

    A row is scanned rather than indexed, so the position of that occurrence stands for the key.
    """

    def __init__(self, settings: StrategySettings, resources: Resources) -> None:
        self.max_nodes = min(settings.n_max, settings.ngram_size_m)
        self._settings = settings
        self._guesses = new_guesses(resources.slots, self.max_nodes, COPY_PRIORS)
        self._starts = np.zeros(resources.slots, np.int32)  # where each row's last guess was copied from, or 0
        self._lengths = np.zeros((resources.slots, 0), np.int16)  # by position: how much to copy from there

    def begin(self, history: History, slots: np.ndarray) -> None:
        self._lengths = pad_to_history(self._lengths, history)
        self._lengths[slots] = self.max_nodes

    def draft(
        self, history: History, slots: np.ndarray, depths: np.ndarray, prices: DraftPrices, drafts: Drafts
    ) -> None:
        asked = slots[depths > 0]
        self._find_starts(history, asked)
        _copy_from_starts(history, asked, self._starts, self._lengths, self._guesses)
        write_drafts(self._guesses, slots, depths, self._settings.n_min, drafts)

    def observe(self, history: History, slots: np.ndarray, added: np.ndarray, target: TargetPass | None) -> None:
        score(self._guesses, history, slots, added)
        wrong = slots[went_wrong(self._guesses, slots, added)]
        self._lengths[wrong, self._starts[wrong]] = self._guesses.right_depths[wrong]

    def _find_starts(self, history: History, slots: np.ndarray) -> None:
        _find_first(history, slots, self._starts, self._settings.ngram_size_n, self._settings.ngram_size_m)


class NgramMapK4V(NgramMapK):
    """Counts the key's first four distinct continuations, and copies one only if it has two thirds of the counts."""

    def _find_starts(self, history: History, slots: np.ndarray) -> None:
        settings = self._settings
        _find_leading(history, slots, self._starts, settings.ngram_size_n, settings.ngram_size_m, settings.min_hits)


@hot
def _copy_from_latest(history: History, slots: np.ndarray, guesses: Guesses, n: int, m: int) -> None:
    for slot in slots:
        tokens = history.tokens[slot, : history.lengths[slot]]
        newest = history.lengths[slot] - 1
        guesses.counts[slot] = 0
        if newest <= n + m + 1:
            continue
        for follower in range(newest - 1, n, -1):
            if repeats_end(tokens, follower, n):
                if min(m, newest - follower) >= n:
                    copy_guess(guesses, slot, tokens[follower:newest])
                break


@hot
def _copy_from_starts(
    history: History, slots: np.ndarray, starts: np.ndarray, lengths: np.ndarray, guesses: Guesses
) -> None:
    for slot in slots:
        start = starts[slot]
        length = lengths[slot, start] if start else 0
        copy_guess(guesses, slot, history.tokens[slot, start : start + length])


@hot
def _find_first(history: History, slots: np.ndarray, starts: np.ndarray, n: int, m: int) -> None:
    for slot in slots:
        starts[slot] = _next_follower(history.tokens[slot, : history.lengths[slot]], 0, n, m)


@kernel
def _find_leading(history: History, slots: np.ndarray, starts: np.ndarray, n: int, m: int, min_hits: int) -> None:
    continuations = np.zeros(_K4V_CONTINUATIONS, np.int64)  # where each first occurs
    counts = np.zeros(_K4V_CONTINUATIONS, np.int64)
    for slot in slots:
        tokens = history.tokens[slot, : history.lengths[slot]]
        distinct = hits = leader = counted = 0
        follower = _next_follower(tokens, 0, n, m)
        while follower:
            hits += 1
            at = 0
            while at < distinct and not _same_tokens(tokens, continuations[at], follower, m):
                at += 1
            if at == distinct < _K4V_CONTINUATIONS:
                continuations[at] = follower
                counts[at] = 0
                distinct += 1
            if at < distinct:
                counts[at] += 1
                counted += 1
                if counts[at] > counts[leader]:
                    leader = at
            follower = _next_follower(tokens, follower, n, m)
        leads = hits >= min_hits and counts[leader] >= 2 * (counted - counts[leader])
        starts[slot] = continuations[leader] if leads else 0


@hot
def _next_follower(tokens: np.ndarray, after: int, n: int, m: int) -> int:
    """The key's next follower beyond `after` that has more than m tokens before the newest one, or else 0."""
    newest = len(tokens) - 1
    if newest < 2 * n + m:
        return 0
    for follower in range(max(after, n) + 1, newest - m):
        if repeats_end(tokens, follower, n):
            return follower
    return 0


@kernel
def _same_tokens(tokens: np.ndarray, first: int, second: int, count: int) -> bool:
    at = 0
    while at < count and tokens[first + at] == tokens[second + at]:
        at += 1
    return at == count
