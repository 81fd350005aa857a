"""`suffix`: go on as the row's own text went on after its longest match.

A rewrite walks through its source, so each row also keeps a cursor: the source token that it would copy next. Matches
just past the cursor are preferred, which finds the place again after an edit.
"""

from typing import NamedTuple

import numba
import numpy as np

from ..config.sections import DraftSettings
from ..ngram.context import LONGEST_MATCH, extend_matches, find_matches
from .calibration import Calibration, chance_of, new_calibration, record
from .protocol import CONTEXT, Drafts, History

_N_MAX = 32
_P_MIN = 0.05
_MOST_MATCHES = 32
_NEAR = 12  # tokens past the cursor that an edit may have skipped
_NEAR_BONUS = 2  # in tokens of match length
_FOUND_AGAIN = 3  # a match this long moves the cursor, wherever it is

# Guesses are grouped by the length of their match. The priors only matter for a job's first few hundred tokens.
_GROUP_STARTS = np.array([0, 1, 2, 3, 4, 6, 8, 12, 20, LONGEST_MATCH])
_PRIORS = np.array([0.15, 0.3, 0.5, 0.6, 0.7, 0.78, 0.83, 0.88, 0.92, 0.96])
_GROUP_OF = np.searchsorted(_GROUP_STARTS, np.arange(LONGEST_MATCH + 1), side="right") - 1
_KINDS_IN_GROUP = 3 * 3 * 3  # support, place, the row's record


class _Guesses(NamedTuple):
    """By slot. The last draft is kept whole, so that tokens which were never sent are scored too."""

    cursors: np.ndarray
    hit_rates: np.ndarray
    counts: np.ndarray
    tokens: np.ndarray  # [slots, n_max]
    kinds: np.ndarray  # [slots, n_max]


class SuffixDrafter:
    name = "suffix"

    def __init__(self, settings: DraftSettings, slots: int) -> None:
        self.most_nodes = max(_N_MAX, settings.n_min) if settings.n_max is None else settings.n_max
        self._n_min = settings.n_min
        self._p_min = _P_MIN if settings.p_min is None else settings.p_min
        self._calibration = new_calibration(_PRIORS, _KINDS_IN_GROUP)
        self._guesses = _Guesses(
            cursors=np.zeros(slots, np.int32),
            hit_rates=np.zeros(slots, np.float32),
            counts=np.zeros(slots, np.int32),
            tokens=np.zeros((slots, self.most_nodes), np.int32),
            kinds=np.zeros((slots, self.most_nodes), np.int32),
        )

    def begin(self, history: History, slots: np.ndarray) -> None:
        self._guesses.cursors[slots] = history.source_starts[slots]
        self._guesses.hit_rates[slots] = 0.6

    def draft(self, history: History, slots: np.ndarray, depths: np.ndarray, drafts: Drafts) -> None:
        _draft(history, slots, depths, drafts, self._guesses, self._calibration, self._n_min, self._p_min)

    def observe(self, history: History, slots: np.ndarray, added: np.ndarray) -> None:
        _observe(history, slots, added, self._guesses, self._calibration)


@numba.njit(cache=True)
def _draft(
    history: History, slots: np.ndarray, depths: np.ndarray, drafts: Drafts, guesses: _Guesses,
    calibration: Calibration, n_min: int, p_min: float,
) -> None:  # fmt: skip
    followers, lengths = np.empty(_MOST_MATCHES + 1, np.int32), np.empty(_MOST_MATCHES + 1, np.int32)
    for row, slot in enumerate(slots):
        guesses.counts[slot] = 0
        if not depths[row]:
            continue
        tokens, prompt_length = history.tokens[slot, : history.lengths[slot]], history.prompt_lengths[slot]
        matches = 0
        if len(tokens) > prompt_length:  # the end of a prompt only matches the chat template
            matches = find_matches(tokens, followers[:-1], lengths[:-1])
            guesses.cursors[slot] = _found_cursor(followers, lengths, matches, guesses.cursors[slot], prompt_length)
        cursor = guesses.cursors[slot]
        if not matches and cursor < prompt_length:
            followers[0], lengths[0], matches = cursor, 0, 1
        standing = (guesses.hit_rates[slot] > 0.5) + (guesses.hit_rates[slot] > 0.85)

        count, chance = 0, 1.0
        while matches and count < min(depths[row], guesses.tokens.shape[1]):
            best, support = _best_match(tokens, followers, lengths, matches, cursor)
            source = followers[best]
            place = 0 if _is_near(source, cursor) else 1 if source < prompt_length else 2
            kind = _GROUP_OF[lengths[best]] * _KINDS_IN_GROUP + support * 9 + place * 3 + standing
            chance *= chance_of(calibration, kind)
            guesses.tokens[slot, count], guesses.kinds[slot, count] = tokens[source], kind
            guesses.counts[slot] = count + 1
            if chance < p_min:
                break
            drafts.tokens[row, count], drafts.depths[row, count] = tokens[source], count + 1
            drafts.chances[row, count], drafts.levels[row, count] = chance, CONTEXT
            count += 1
            cursor = source + 1 if place == 0 else cursor
            matches = extend_matches(tokens, followers, lengths, matches, tokens[source])
        drafts.counts[row] = count if count >= n_min else 0


@numba.njit(cache=True, inline="always")
def _is_near(source: int, cursor: int) -> bool:
    return cursor <= source <= cursor + _NEAR


@numba.njit(cache=True, inline="always")
def _rank(source: int, length: int, cursor: int) -> int:
    return length + _NEAR_BONUS * _is_near(source, cursor)


@numba.njit(cache=True, inline="always")
def _found_cursor(followers: np.ndarray, lengths: np.ndarray, matches: int, cursor: int, prompt_length: int) -> int:
    """Move the cursor to a convincing match in the prompt, the nearest among equals."""
    found, top = cursor, _FOUND_AGAIN
    for match in range(matches):
        source = followers[match]
        rank = _rank(source, lengths[match], cursor)
        if source < prompt_length and (rank > top or (rank == top and abs(source - cursor) < abs(found - cursor))):
            found, top = source, rank
    return found


@numba.njit(cache=True, inline="always")
def _best_match(
    tokens: np.ndarray, followers: np.ndarray, lengths: np.ndarray, matches: int, cursor: int
) -> tuple[int, int]:
    """The top-ranked match with the commonest follower, and its support: 0 disputed, 1 alone, 2 confirmed."""
    if matches == 1:
        return 0, 1
    top = 0
    for match in range(matches):
        top = max(top, _rank(followers[match], lengths[match], cursor))
    best, best_votes, rivals = 0, 0, 0
    for match in range(matches):
        if _rank(followers[match], lengths[match], cursor) < top:
            continue
        votes = voters = 0
        for other in range(matches):
            if _rank(followers[other], lengths[other], cursor) >= top - _NEAR_BONUS:
                voters += 1
                votes += tokens[followers[other]] == tokens[followers[match]]
        if votes > best_votes or (votes == best_votes and _is_near(followers[match], cursor)):
            best, best_votes, rivals = match, votes, voters - votes
    return best, 0 if rivals else 1 if best_votes == 1 else 2


@numba.njit(cache=True)
def _observe(
    history: History, slots: np.ndarray, added: np.ndarray, guesses: _Guesses, calibration: Calibration
) -> None:
    for row, slot in enumerate(slots):
        tokens = history.tokens[slot]
        first = history.lengths[slot] - added[row]
        for at in range(min(added[row], guesses.counts[slot])):
            hit = guesses.tokens[slot, at] == tokens[first + at]
            record(calibration, guesses.kinds[slot, at], hit)
            guesses.hit_rates[slot] += 0.1 * (hit - guesses.hit_rates[slot])
            if not hit:
                break
        for at in range(first, history.lengths[slot]):
            cursor = guesses.cursors[slot]
            if cursor < history.prompt_lengths[slot] and tokens[cursor] == tokens[at]:
                guesses.cursors[slot] += 1
