"""`ngram-cache`: llama.cpp's lookup decoding, with its thresholds, over our three levels.

Each draft token is the first follower to pass its gate: that of the last 4 to 1 tokens in the row, then of the same in
the dynamic level, then of the last 2 in the static one. Where a level has an n-gram many times, a sample is counted.
"""

from typing import NamedTuple

import numpy as np

from ...compiling import hot
from ...config.speculation import StrategySettings
from ...ngram.dynamic import Dynamic, recent_followers
from ...ngram.llamacpp import Counted, entries_after, is_imported
from ...ngram.matches import repeats_end, word_at
from ...ngram.passages import DEPTH, write_pattern
from ...ngram.static import POSITIONS, sample_followers
from ..protocol import CONTEXT, DYNAMIC, STATIC, DraftPrices, Drafts, History, Resources, TargetPass
from .guesses import Guesses, new_guesses, score, write_drafts
from .votes import DISTINCT, TOTAL, clear, count_of, new_votes, vote

# The gates in the order that they are tried. A follower needs a minimum of votes in all, and a minimum share of them.
_LEVEL, _NGRAM_LENGTH, _MIN_TOTAL, _MIN_PERCENT = range(4)
_GATES = np.array(
    [
        (CONTEXT, 4, 1, 50),
        (CONTEXT, 3, 1, 50),
        (CONTEXT, 2, 2, 50),
        (CONTEXT, 1, 2, 66),
        (DYNAMIC, 4, 2, 66),
        (DYNAMIC, 3, 2, 66),
        (DYNAMIC, 2, 3, 66),
        (DYNAMIC, 1, 4, 75),
        (STATIC, 2, 2, 50),
    ]
)
_PRIORS = (0.85, 0.6, 0.5, 0.4, 0.75, 0.6, 0.5, 0.4, 0.4)  # by gate
_STATIC_LENGTH = 2
_STATIC_WEIGHT = 100
_SAMPLE_SIZE = 64


class _Search(NamedTuple):
    """The levels, with the counts that were imported from llama.cpp's files, and then scratch space."""

    dynamic: Dynamic
    static: np.ndarray
    dynamic_counts: Counted
    static_counts: Counted
    pattern: np.ndarray
    followers: np.ndarray
    votes: np.ndarray
    static_votes: np.ndarray


class NgramCache:
    def __init__(self, settings: StrategySettings, resources: Resources) -> None:
        self.max_nodes = settings.n_max
        self._n_min = settings.n_min
        self._levels = resources.levels  # keeps alive the memory that `_search` has the addresses of
        self._guesses = new_guesses(resources.slots, self.max_nodes, _PRIORS)
        dynamic_counts, static_counts = self._levels.imported_counts
        self._search = _Search(
            dynamic=self._levels.dynamic,
            static=self._levels.static,
            dynamic_counts=dynamic_counts,
            static_counts=static_counts,
            pattern=np.zeros(DEPTH, np.int32),
            followers=np.zeros(_SAMPLE_SIZE, np.int64),
            votes=new_votes(),
            static_votes=new_votes(),
        )

    def begin(self, history: History, slots: np.ndarray) -> None:
        """It keeps no state for a row."""

    def draft(
        self, history: History, slots: np.ndarray, depths: np.ndarray, prices: DraftPrices, drafts: Drafts
    ) -> None:
        _guess(history, slots, depths, self._guesses, self._search)
        write_drafts(self._guesses, slots, depths, self._n_min, drafts)

    def observe(self, history: History, slots: np.ndarray, added: np.ndarray, target: TargetPass | None) -> None:
        score(self._guesses, history, slots, added)


@hot
def _guess(history: History, slots: np.ndarray, depths: np.ndarray, guesses: Guesses, search: _Search) -> None:
    for row, slot in enumerate(slots):
        known = history.lengths[slot]
        count = 0
        while count < min(depths[row], guesses.tokens.shape[1]):
            tokens = history.tokens[slot, : known + count]
            write_pattern(search.pattern, tokens, history.source_starts[slot], history.prompt_lengths[slot])
            token, gate = _next_token(search, tokens, known)
            if token < 0:
                break
            history.tokens[slot, known + count] = token
            guesses.tokens[slot, count] = token
            guesses.kinds[slot, count] = gate
            guesses.levels[slot, count] = _GATES[gate, _LEVEL]
            count += 1
        guesses.counts[slot] = count


@hot
def _next_token(search: _Search, tokens: np.ndarray, known: int) -> tuple[int, int]:
    """Return the token or -1, and the gate that it passed. Of `tokens`, only the `known` ones vote, not the guessed."""
    clear(search.static_votes)
    for segment in range(len(search.static)):
        if search.static[segment, POSITIONS]:
            pattern = search.pattern[:_STATIC_LENGTH]
            found, weight = sample_followers(search.static[segment], pattern, search.followers)
            _vote_followers(search.static_votes, search.followers[:found], weight)
    _vote_imported(search.static_votes, search.static_counts, tokens, _STATIC_LENGTH)

    for gate in range(len(_GATES)):
        level = _GATES[gate, _LEVEL]
        length = _GATES[gate, _NGRAM_LENGTH]
        clear(search.votes)
        if level == CONTEXT:
            for follower in range(length, known):
                if repeats_end(tokens, follower, length):
                    vote(search.votes, tokens[follower], 1)
        elif level == DYNAMIC:
            found = recent_followers(search.dynamic, search.pattern[:length], search.followers)
            _vote_followers(search.votes, search.followers[:found], 1)
            _vote_imported(search.votes, search.dynamic_counts, tokens, length)
        votes = search.static_votes if level == STATIC else search.votes
        token, count = _top_scorer(votes, search.static_votes)
        if votes[TOTAL] >= _GATES[gate, _MIN_TOTAL] and 100 * count >= _GATES[gate, _MIN_PERCENT] * votes[TOTAL]:
            return token, gate
    return -1, 0


@hot
def _vote_followers(votes: np.ndarray, followers: np.ndarray, weight: int) -> None:
    for follower in followers:
        if not is_imported(follower):  # those vote with their own counts
            vote(votes, word_at(follower), weight)


@hot
def _vote_imported(votes: np.ndarray, counted: Counted, tokens: np.ndarray, length: int) -> None:
    if length <= len(tokens):
        first, end = entries_after(counted, tokens, length)
        for entry in range(first, end):
            vote(votes, counted.followers[entry], counted.counts[entry])


@hot
def _top_scorer(votes: np.ndarray, static_votes: np.ndarray) -> tuple[int, int]:
    """Return the token whose votes, weighted by its static ones, are highest, and its unweighted count."""
    token = -1
    count = 0
    top_score = 0.0  # a float, since the product can overflow
    for at in range(1, votes[DISTINCT] + 1):
        weighted = float(votes[at, 1]) * max(1, _STATIC_WEIGHT * count_of(static_votes, votes[at, 0]))
        if weighted > top_score:
            token = votes[at, 0]
            count = votes[at, 1]
            top_score = weighted
    return token, count
