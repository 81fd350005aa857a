"""`ngram-map-k`: copy what followed the first occurrence of the row's last n tokens, as far as that last held."""

import numpy as np

from ..compiling import hot
from ..config.speculation import Settled
from ..ngram.matches import repeats_end
from .guesses import COPY_PRIORS, Guesses, copy_guess, new_guesses, offer, score, went_wrong
from .protocol import DraftPrices, Drafts, History, Pass, Resources, widened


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
