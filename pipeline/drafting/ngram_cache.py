"""`ngram-cache`: llama.cpp's lookup, with its gates, over our three levels.

Each token is the first to pass its gate: after the last 4 to 1 tokens in the row, then in the dynamic level, then after
the last 2 in the static one. Where a context has many places in a level, a sample of them is counted.
"""

from typing import NamedTuple

import numpy as np

from ..compiling import hot
from ..config.speculation import Settled
from ..ngram.dynamic import Dynamic, recent_followers
from ..ngram.llamacpp import Counted, entries_after, is_imported
from ..ngram.matches import repeats_end, word_at
from ..ngram.passages import DEPTH, write_pattern
from ..ngram.static import POSITIONS, sample_followers
from .guesses import Guesses, new_guesses, offer, score
from .protocol import CONTEXT, DYNAMIC, STATIC, DraftPrices, Drafts, History, Pass, Resources
from .votes import DISTINCT, TOTAL, clear, count_of, new_votes, vote

# In the order of trying: the level, the context's length, the least total count, and the least share in percent.
_GATES = np.array(
    [
        *[(CONTEXT, 4, 1, 50), (CONTEXT, 3, 1, 50), (CONTEXT, 2, 2, 50), (CONTEXT, 1, 2, 66)],
        *[(DYNAMIC, 4, 2, 66), (DYNAMIC, 3, 2, 66), (DYNAMIC, 2, 3, 66), (DYNAMIC, 1, 4, 75)],
        (STATIC, 2, 2, 50),
    ]
)
_PRIORS = (0.85, 0.6, 0.5, 0.4, 0.75, 0.6, 0.5, 0.4, 0.4)
_STATIC_LENGTH, _STATIC_WEIGHT = 2, 100
_SAMPLE = 64


class _Search(NamedTuple):
    dynamic: Dynamic
    static: np.ndarray
    dynamic_counts: Counted
    static_counts: Counted
    pattern: np.ndarray
    followers: np.ndarray
    votes: np.ndarray
    static_votes: np.ndarray


class NgramCache:
    def __init__(self, settings: Settled, resources: Resources) -> None:
        self.most_nodes, self._n_min, levels = settings.n_max, settings.n_min, resources.levels
        self._levels, self._guesses = levels, new_guesses(resources.slots, self.most_nodes, _PRIORS)
        room = np.zeros(DEPTH, np.int32), np.zeros(_SAMPLE, np.int64), new_votes(), new_votes()
        self._search = _Search(levels.dynamic, levels.static, *levels.imported_counts, *room)

    def begin(self, history: History, slots: np.ndarray) -> None:
        """It keeps nothing of a row."""

    def draft(
        self, history: History, slots: np.ndarray, depths: np.ndarray, terms: DraftPrices, drafts: Drafts
    ) -> None:
        _guess(history, slots, depths, self._guesses, self._search)
        offer(self._guesses, slots, depths, self._n_min, drafts)

    def observe(self, history: History, slots: np.ndarray, added: np.ndarray, target: Pass | None) -> None:
        score(self._guesses, history, slots, added)


@hot
def _guess(history: History, slots: np.ndarray, depths: np.ndarray, guesses: Guesses, search: _Search) -> None:
    for row, slot in enumerate(slots):
        known, count = history.lengths[slot], 0
        while count < min(depths[row], guesses.tokens.shape[1]):
            tokens = history.tokens[slot, : known + count]
            write_pattern(search.pattern, tokens, history.source_starts[slot], history.prompt_lengths[slot])
            token, gate = _next_token(search, tokens, known)
            if token < 0:
                break
            history.tokens[slot, known + count] = guesses.tokens[slot, count] = token
            guesses.kinds[slot, count], guesses.levels[slot, count] = gate, _GATES[gate, 0]
            count += 1
        guesses.counts[slot] = count


@hot
def _next_token(search: _Search, tokens: np.ndarray, known: int) -> tuple[int, int]:
    """The token or -1, and the gate that it passed. Only the `known` tokens are counted."""
    clear(search.static_votes)
    for segment in range(len(search.static)):
        if search.static[segment, POSITIONS]:
            pattern = search.pattern[:_STATIC_LENGTH]
            found, weight = sample_followers(search.static[segment], pattern, search.followers)
            _vote_places(search.static_votes, search.followers[:found], weight)
    _vote_imported(search.static_votes, search.static_counts, tokens, _STATIC_LENGTH)
    for gate in range(len(_GATES)):
        level, length = _GATES[gate, 0], _GATES[gate, 1]
        clear(search.votes)
        if level == CONTEXT:
            for follower in range(length, known):
                if repeats_end(tokens, follower, length):
                    vote(search.votes, tokens[follower], 1)
        elif level == DYNAMIC:
            found = recent_followers(search.dynamic, search.pattern[:length], search.followers)
            _vote_places(search.votes, search.followers[:found], 1)
            _vote_imported(search.votes, search.dynamic_counts, tokens, length)
        votes = search.static_votes if level == STATIC else search.votes
        token, count = _top_scorer(votes, search.static_votes)
        if votes[TOTAL] >= _GATES[gate, 2] and 100 * count >= _GATES[gate, 3] * votes[TOTAL]:
            return token, gate
    return -1, 0


@hot
def _vote_places(votes: np.ndarray, followers: np.ndarray, weight: int) -> None:
    for follower in followers:
        if not is_imported(follower):
            vote(votes, word_at(follower), weight)


@hot
def _vote_imported(votes: np.ndarray, counted: Counted, tokens: np.ndarray, length: int) -> None:
    if length <= len(tokens):
        first, end = entries_after(counted, tokens, length)
        for entry in range(first, end):
            vote(votes, counted.followers[entry], counted.counts[entry])


@hot
def _top_scorer(votes: np.ndarray, static_votes: np.ndarray) -> tuple[int, int]:
    """With its unweighted count. Scores are floats, since their products can overflow."""
    token, count, top = -1, 0, 0.0
    for at in range(1, votes[DISTINCT] + 1):
        weighted = float(votes[at, 1]) * max(1, _STATIC_WEIGHT * count_of(static_votes, votes[at, 0]))
        if weighted > top:
            token, count, top = votes[at, 0], votes[at, 1], weighted
    return token, count
