"""`ngram-mod`: one table for all rows, from the hash of n tokens to their latest follower. Collisions pass unseen."""

import numpy as np

from ...compiling import hot
from ...config.speculation import Settled
from ..protocol import DYNAMIC, DraftPrices, Drafts, History, Pass, Resources
from .guesses import COPY_PRIORS, Guesses, new_guesses, offer, score, went_wrong

_SLOTS = 1 << 22
_MULTIPLIER = 6364136223846793005
_FULL = 0.25  # of the slots
_POOR, _MOST_POOR = 0.25, 5  # the accepted share of a poor draft, and how many in a row wipe the table


class NgramMod:
    def __init__(self, settings: Settled, resources: Resources) -> None:
        self.most_nodes, self._n, self._n_min = settings.n_max, settings.ngram_size_n, settings.n_min
        self._guesses = new_guesses(resources.slots, self.most_nodes, COPY_PRIORS, DYNAMIC)
        self._table, self._used = np.full(_SLOTS, -1, np.int32), 0
        self._inserted, self._poor = np.zeros((2, resources.slots), np.int32)

    def begin(self, history: History, slots: np.ndarray) -> None:
        self._inserted[slots] = self._poor[slots] = 0
        if self._used > _FULL * _SLOTS:
            self._wipe()

    def draft(
        self, history: History, slots: np.ndarray, depths: np.ndarray, terms: DraftPrices, drafts: Drafts
    ) -> None:
        self._used += _insert(self._table, history, slots, self._inserted, self._n)
        _guess(self._table, history, slots[depths > 0], self._guesses, self._n)
        offer(self._guesses, slots, depths, self._n_min, drafts)

    def observe(self, history: History, slots: np.ndarray, added: np.ndarray, target: Pass | None) -> None:
        guesses = self._guesses
        score(guesses, history, slots, added)
        self._used += _insert(self._table, history, slots, self._inserted, self._n)
        offered = guesses.counts[slots] >= max(1, self._n_min)
        is_good = guesses.right[slots] >= _POOR * guesses.counts[slots]
        self._poor[slots[offered & is_good]] = 0
        self._poor[slots[offered & ~is_good & went_wrong(guesses, slots, added)]] += 1
        if self._poor.max() >= _MOST_POOR:
            self._wipe()

    def _wipe(self) -> None:
        """The rows in flight go in again, or one row would cost all the others their prompts."""
        self._table[:], self._used, self._inserted[:], self._poor[:] = -1, 0, 0, 0


@hot
def _insert(table: np.ndarray, history: History, slots: np.ndarray, inserted: np.ndarray, n: int) -> int:
    """Returns the number of slots that were empty."""
    filled = 0
    for slot in slots:
        tokens = history.tokens[slot]
        for follower in range(max(n, inserted[slot]), history.lengths[slot]):
            place = _hash(0, tokens[follower - n : follower]) & (_SLOTS - 1)
            filled += table[place] < 0
            table[place] = tokens[follower]
        inserted[slot] = history.lengths[slot]
    return filled


@hot
def _guess(table: np.ndarray, history: History, slots: np.ndarray, guesses: Guesses, n: int) -> None:
    for slot in slots:
        length, guess, count = history.lengths[slot], guesses.tokens[slot], 0
        while length >= n and count < len(guess):
            known = history.tokens[slot, min(length, length + count - n) : length]
            guess[count] = table[_hash(_hash(0, known), guess[max(0, count - n) : count]) & (_SLOTS - 1)]
            if guess[count] < 0:
                break
            count += 1
        guesses.counts[slot] = count


@hot
def _hash(mixed: int, tokens: np.ndarray) -> int:
    for token in tokens:
        mixed = mixed * _MULTIPLIER + token
    return mixed
