"""`nasd`: draft the commonest follower of the row's last tokens.

Wherever those tokens occurred before, the target's top tokens there (the fillers) vote beside the one that was written.
Only the row itself is searched, so nothing outlives it.
"""

import numpy as np

from ...compiling import hot
from ...config.speculation import StrategySettings
from ...model.step import runs
from ...ngram.matches import repeats_end
from ..protocol import CONTEXT, NO_LEVEL, DraftPrices, Drafts, History, Resources, TargetPass, pad_to_history
from .guesses import Guesses, new_guesses, score, write_drafts
from .votes import TOTAL, clear, new_votes, vote

# Kind 0 is a random token. The others are by the n-gram's length, and by whether the follower has a majority.
_PRIORS = (0.0, 0.2, 0.4, 0.35, 0.6, 0.45, 0.7, 0.5, 0.8)
_LONGEST_KIND = 4


class Nasd:
    def __init__(self, settings: StrategySettings, resources: Resources) -> None:
        self.max_nodes = settings.n_max
        self._n_min = settings.n_min
        self._longest = settings.ngram_size_n - 1
        self._shortest = self._longest if settings.storage == "one-level" else min(2, self._longest)
        self._random_below = 0 if settings.stop_if_unknown else resources.vocabulary
        top_k = min(settings.filler_top_k, resources.vocabulary) if settings.filler_top_k > 1 else 0
        self._fillers = np.zeros((resources.slots, 0, top_k), np.int32)  # by position; -1 where none is known
        self._guesses = new_guesses(resources.slots, self.max_nodes, _PRIORS)
        self._votes = new_votes()

    def begin(self, history: History, slots: np.ndarray) -> None:
        self._fillers = pad_to_history(self._fillers, history)
        self._fillers[slots] = -1

    def draft(
        self, history: History, slots: np.ndarray, depths: np.ndarray, prices: DraftPrices, drafts: Drafts
    ) -> None:
        _guess(
            history,
            slots,
            depths,
            self._guesses,
            self._fillers,
            self._votes,
            self._longest,
            self._shortest,
            self._random_below,
        )
        write_drafts(self._guesses, slots, depths, self._n_min, drafts)

    def observe(self, history: History, slots: np.ndarray, added: np.ndarray, target: TargetPass | None) -> None:
        score(self._guesses, history, slots, added)
        top_k = self._fillers.shape[2]
        if target and top_k and added.any():
            positions = runs(history.lengths[slots] - added, added)
            self._fillers[np.repeat(slots, added), positions] = target.top_tokens(top_k)


@hot
def _guess(
    history: History,
    slots: np.ndarray,
    depths: np.ndarray,
    guesses: Guesses,
    fillers: np.ndarray,
    votes: np.ndarray,
    longest: int,
    shortest: int,
    random_below: int,
) -> None:
    """After an unknown n-gram, guess a random token below `random_below`, or stop if that is 0."""
    for row, slot in enumerate(slots):
        known = history.lengths[slot]
        count = 0
        while count < min(depths[row], guesses.tokens.shape[1]):
            tokens = history.tokens[slot, : known + count]
            token = -1
            kind = 0
            for length in range(longest, shortest - 1, -1):
                token, has_majority = _commonest_follower(tokens, known, length, fillers[slot], votes)
                if token >= 0:
                    kind = 2 * max(1, min(length, _LONGEST_KIND)) - 1 + has_majority
                    break
            if token < 0:
                if not random_below:
                    break
                token = np.random.randint(random_below)
            history.tokens[slot, known + count] = token
            guesses.tokens[slot, count] = token
            guesses.kinds[slot, count] = kind
            guesses.levels[slot, count] = CONTEXT if kind else NO_LEVEL
            count += 1
        guesses.counts[slot] = count


@hot
def _commonest_follower(
    tokens: np.ndarray, known: int, length: int, fillers: np.ndarray, votes: np.ndarray
) -> tuple[int, bool]:
    """Return the first token to reach the highest count, or -1, and whether it has a majority of the votes."""
    clear(votes)
    best = -1
    best_count = 0
    for follower in range(length, known):
        if repeats_end(tokens, follower, length):
            for rank in range(-1, fillers.shape[1]):  # the written token, then the fillers
                token = tokens[follower] if rank < 0 else fillers[follower, rank]
                count = vote(votes, token, 1) if token >= 0 else 0
                if count > best_count:
                    best = token
                    best_count = count
    return best, 2 * best_count > votes[TOTAL]
