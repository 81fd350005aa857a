"""`nasd`: the favourite follower of the row's last tokens, counting the target's top tokens at each position too.

The store is the row itself with those top tokens, so it ends with the row.
"""

import numpy as np

from ...compiling import hot
from ...config.speculation import Settled
from ...model.step import runs
from ...ngram.matches import repeats_end
from ..protocol import CONTEXT, NO_LEVEL, DraftPrices, Drafts, History, Pass, Resources, widened
from .guesses import Guesses, new_guesses, offer, score
from .votes import TOTAL, clear, new_votes, vote

# Kind 0 is a random token. The others are by the length of the context, and by whether its followers agree.
_PRIORS = (0.0, 0.2, 0.4, 0.35, 0.6, 0.45, 0.7, 0.5, 0.8)
_LONGEST_KIND = 4


class Nasd:
    def __init__(self, settings: Settled, resources: Resources) -> None:
        self.most_nodes, self._n_min = settings.n_max, settings.n_min
        self._longest = settings.ngram_size_n - 1
        self._shortest = self._longest if settings.storage == "one-level" else min(2, self._longest)
        self._random_below = 0 if settings.stop_if_unknown else resources.vocabulary
        top_k = min(settings.filler_top_k, resources.vocabulary) if settings.filler_top_k > 1 else 0
        self._fillers = np.zeros((resources.slots, 0, top_k), np.int32)  # by position; -1 where none is known
        self._guesses, self._votes = new_guesses(resources.slots, self.most_nodes, _PRIORS), new_votes()

    def begin(self, history: History, slots: np.ndarray) -> None:
        self._fillers = widened(self._fillers, history)
        self._fillers[slots] = -1

    def draft(
        self, history: History, slots: np.ndarray, depths: np.ndarray, terms: DraftPrices, drafts: Drafts
    ) -> None:
        lengths = self._longest, self._shortest
        _guess(history, slots, depths, self._guesses, self._fillers, self._votes, *lengths, self._random_below)
        offer(self._guesses, slots, depths, self._n_min, drafts)

    def observe(self, history: History, slots: np.ndarray, added: np.ndarray, target: Pass | None) -> None:
        score(self._guesses, history, slots, added)
        if target and self._fillers.shape[2] and added.any():
            positions = runs(history.lengths[slots] - added, added)
            self._fillers[np.repeat(slots, added), positions] = target.top_tokens(self._fillers.shape[2])


@hot
def _guess(
    history: History, slots: np.ndarray, depths: np.ndarray, guesses: Guesses, fillers: np.ndarray, votes: np.ndarray,
    longest: int, shortest: int, random_below: int,
) -> None:  # fmt: skip
    for row, slot in enumerate(slots):
        known, count = history.lengths[slot], 0
        while count < min(depths[row], guesses.tokens.shape[1]):
            tokens, token, kind = history.tokens[slot, : known + count], -1, 0
            for length in range(longest, shortest - 1, -1):
                token, agree = _favourite(tokens, known, length, fillers[slot], votes)
                if token >= 0:
                    kind = 2 * max(1, min(length, _LONGEST_KIND)) - 1 + agree
                    break
            if token < 0 and not random_below:
                break
            token = token if token >= 0 else np.random.randint(random_below)
            history.tokens[slot, known + count] = guesses.tokens[slot, count] = token
            guesses.kinds[slot, count], guesses.levels[slot, count] = kind, CONTEXT if kind else NO_LEVEL
            count += 1
        guesses.counts[slot] = count


@hot
def _favourite(tokens: np.ndarray, known: int, length: int, fillers: np.ndarray, votes: np.ndarray) -> tuple[int, bool]:
    """The first token to reach the highest count, or -1; and whether it has most of the counts."""
    clear(votes)
    favourite, most = -1, 0
    for follower in range(length, known):
        if repeats_end(tokens, follower, length):
            for rank in range(-1, fillers.shape[1]):
                token = tokens[follower] if rank < 0 else fillers[follower, rank]
                count = vote(votes, token, 1) if token >= 0 else 0
                if count > most:
                    favourite, most = token, count
    return favourite, 2 * most > votes[TOTAL]
