"""`ngram-simple`: copy what followed the latest earlier occurrence of the row's last n tokens."""

import numpy as np

from ..compiling import hot
from ..config.speculation import Settled
from ..ngram.matches import repeats_end
from .guesses import COPY_PRIORS, Guesses, copy_guess, new_guesses, offer, score
from .protocol import DraftPrices, Drafts, History, Pass, Resources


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
