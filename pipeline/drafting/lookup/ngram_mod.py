"""`ngram-mod`, as in llama.cpp: one hash table for all rows, from n tokens to their latest follower.

Collisions aren't detected, since a wrong draft only costs time.
"""

import numpy as np

from ...compiling import hot
from ...config.speculation import StrategySettings
from ..protocol import DYNAMIC, DraftPrices, Drafts, History, Resources, TargetPass
from .guesses import COPY_PRIORS, Guesses, new_guesses, score, went_wrong, write_drafts

_BUCKETS = 1 << 22
_MULTIPLIER = 6364136223846793005
_MAX_OCCUPANCY = 0.25  # a fuller table is reset
_POOR_SHARE = 0.25  # a draft is poor if less of it was right
_MAX_POOR_STREAK = 5  # so many poor drafts in succession, for one row, reset the table


class NgramMod:
    def __init__(self, settings: StrategySettings, resources: Resources) -> None:
        self.max_nodes = settings.n_max
        self._n = settings.ngram_size_n
        self._n_min = settings.n_min
        self._guesses = new_guesses(resources.slots, self.max_nodes, COPY_PRIORS, DYNAMIC)
        self._table = np.full(_BUCKETS, -1, np.int32)
        self._used_buckets = 0
        self._inserted = np.zeros(resources.slots, np.int32)  # leading tokens of each row that the table has seen
        self._poor_streaks = np.zeros(resources.slots, np.int32)

    def begin(self, history: History, slots: np.ndarray) -> None:
        self._inserted[slots] = 0
        self._poor_streaks[slots] = 0
        if self._used_buckets > _MAX_OCCUPANCY * _BUCKETS:
            self._reset()

    def draft(
        self, history: History, slots: np.ndarray, depths: np.ndarray, prices: DraftPrices, drafts: Drafts
    ) -> None:
        self._used_buckets += _insert(self._table, history, slots, self._inserted, self._n)
        _guess(self._table, history, slots[depths > 0], self._guesses, self._n)
        write_drafts(self._guesses, slots, depths, self._n_min, drafts)

    def observe(self, history: History, slots: np.ndarray, added: np.ndarray, target: TargetPass | None) -> None:
        guesses = self._guesses
        score(guesses, history, slots, added)
        self._used_buckets += _insert(self._table, history, slots, self._inserted, self._n)
        drafted = guesses.counts[slots] >= max(1, self._n_min)
        is_good = guesses.right_depths[slots] >= _POOR_SHARE * guesses.counts[slots]
        self._poor_streaks[slots[drafted & is_good]] = 0
        self._poor_streaks[slots[drafted & ~is_good & went_wrong(guesses, slots, added)]] += 1
        if self._poor_streaks.max() >= _MAX_POOR_STREAK:
            self._reset()

    def _reset(self) -> None:
        self._table[:] = -1
        self._used_buckets = 0
        self._poor_streaks[:] = 0
        # The rows in flight are inserted again, or one row's poor drafts would cost all the others their prompts.
        self._inserted[:] = 0


@hot
def _insert(table: np.ndarray, history: History, slots: np.ndarray, inserted: np.ndarray, n: int) -> int:
    """Insert the rows' new n-grams, and return how many empty buckets they filled."""
    filled = 0
    for slot in slots:
        tokens = history.tokens[slot]
        for follower in range(max(n, inserted[slot]), history.lengths[slot]):
            bucket = _hash(0, tokens[follower - n : follower]) & (_BUCKETS - 1)
            filled += table[bucket] < 0
            table[bucket] = tokens[follower]
        inserted[slot] = history.lengths[slot]
    return filled


@hot
def _guess(table: np.ndarray, history: History, slots: np.ndarray, guesses: Guesses, n: int) -> None:
    for slot in slots:
        length = history.lengths[slot]
        guess = guesses.tokens[slot]
        count = 0
        while length >= n and count < len(guess):
            # The last n tokens are partly the row's and partly those just guessed.
            known = history.tokens[slot, min(length, length + count - n) : length]
            guessed = guess[max(0, count - n) : count]
            guess[count] = table[_hash(_hash(0, known), guessed) & (_BUCKETS - 1)]
            if guess[count] < 0:
                break
            count += 1
        guesses.counts[slot] = count


@hot
def _hash(state: int, tokens: np.ndarray) -> int:
    for token in tokens:
        state = state * _MULTIPLIER + token
    return state
