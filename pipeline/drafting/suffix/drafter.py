"""`suffix`: draft what followed the longest matches of a row's last tokens, in the row and in earlier outputs.

Four sources each propose a candidate for the next token. The one with the highest calibrated `accept_prob` is drafted,
and the runner-up becomes a side branch. Three sources are the cache levels: context, dynamic and static. The fourth is
the trail, a position in the earlier output that the row last matched at length.

A rewrite walks through its document, so each row also keeps a cursor in its prompt. Matches just past the cursor are
preferred, which finds the place again after an edit. With `editing.keep_bias`, the engine sets the cursor.
"""

from typing import NamedTuple

import numpy as np

from ...compiling import hot
from ...config.speculation import StrategySettings
from ...ngram.dynamic import Dynamic, find_in_dynamic
from ...ngram.matches import (
    FOLLOWER,
    LENGTH,
    MOST_MATCHES,
    TOKEN,
    address_of,
    extend_matches,
    find_in_context,
    match_length,
    word_at,
)
from ...ngram.passages import DEPTH, write_pattern
from ...ngram.static import find_in_static
from ..protocol import CONTEXT, DYNAMIC, NO_PLACE, STATIC, DraftPrices, Drafts, History, Resources, TargetPass
from .calibration import PROPOSED, SOURCES, hit_bin_of, is_first_to_propose, learn, new_calibration, predict
from .candidates import NEAR, is_near, propose, rank_of

_TRAIL = 3  # the source after the three levels
_CURSOR_MATCH = 3  # a match this long moves the cursor, wherever it is
_TRAIL_MATCH = 6  # a match this long starts a trail
_UNSURE = 0.6  # below this `accept_prob`, levels whose matches have run out are searched again
_SURE = 0.9
_SURE_STRIDE = 4  # of the sure guesses that were right, only every fourth is learnt from, with four times the weight
_FIRST_HIT_RATE = 0.6
_HIT_RATE_SMOOTHING = 0.1

_ADDRESS, _LEVEL = range(2)  # the columns of a trail
_BRANCH_TOKEN, _BRANCH_PROB, _BRANCH_LEVEL = range(3)


class _RowState(NamedTuple):
    """By slot. The last draft's candidates are all kept, so that tokens which were never verified are learnt from."""

    cursors: np.ndarray  # [slots] a position in the prompt
    trails: np.ndarray  # [slots, 2] an address or 0, and its level
    hit_rates: np.ndarray  # [slots] the recent share of right guesses
    counts: np.ndarray  # [slots] guesses in the last draft's main branch
    tokens: np.ndarray  # [slots, n_max]
    were_sure: np.ndarray  # [slots, n_max]
    candidates: np.ndarray  # [slots, n_max, SOURCES, 2]


class _Search(NamedTuple):
    """The levels, and scratch space for the row that is being drafted."""

    dynamic: Dynamic
    static: np.ndarray
    pattern: np.ndarray  # the row's last tokens, newest first
    matches: np.ndarray  # [SOURCES, MOST_MATCHES, 2]
    counts: np.ndarray  # [SOURCES] of matches
    followers: np.ndarray  # [SOURCES] the address of each candidate
    branches: np.ndarray  # [n_max, 3] by depth: the runner-up's token, `accept_prob` and level


class Suffix:
    def __init__(self, settings: StrategySettings, resources: Resources) -> None:
        slots = resources.slots
        self.max_nodes = settings.n_max
        self._n_min = settings.n_min
        self._p_min = settings.p_min
        self._levels = resources.levels  # keeps alive the memory that `_search` has the addresses of
        self._calibration = new_calibration()
        self._state = _RowState(
            cursors=np.zeros(slots, np.int32),
            trails=np.zeros((slots, 2), np.int64),
            hit_rates=np.zeros(slots, np.float32),
            counts=np.zeros(slots, np.int32),
            tokens=np.zeros((slots, self.max_nodes), np.int32),
            were_sure=np.zeros((slots, self.max_nodes), bool),
            candidates=np.zeros((slots, self.max_nodes, SOURCES, 2), np.int32),
        )
        self._search = _Search(
            dynamic=self._levels.dynamic,
            static=self._levels.static,
            pattern=np.zeros(DEPTH, np.int32),
            matches=np.zeros((SOURCES, MOST_MATCHES, 2), np.int64),
            counts=np.zeros(SOURCES, np.int64),
            followers=np.zeros(SOURCES, np.int64),
            branches=np.zeros((self.max_nodes, 3)),
        )

    def begin(self, history: History, slots: np.ndarray) -> None:
        self._state.cursors[slots] = history.source_starts[slots]
        self._state.trails[slots] = 0
        self._state.hit_rates[slots] = _FIRST_HIT_RATE

    def draft(
        self, history: History, slots: np.ndarray, depths: np.ndarray, prices: DraftPrices, drafts: Drafts
    ) -> None:
        # Stopping where the budget would could leave a draft shorter than `n_min`, and so drop all of it.
        p_min = max(self._p_min, prices.min_accept_prob if self._n_min <= 1 else 0.0)
        _draft(history, slots, depths, drafts, self._state, self._search, self._calibration, self._n_min, p_min)

    def observe(self, history: History, slots: np.ndarray, added: np.ndarray, target: TargetPass | None) -> None:
        _observe(history, slots, added, self._state, self._calibration)


@hot
def _draft(
    history: History,
    slots: np.ndarray,
    depths: np.ndarray,
    drafts: Drafts,
    state: _RowState,
    search: _Search,
    calibration: np.ndarray,
    n_min: int,
    p_min: float,
) -> None:
    max_nodes = state.tokens.shape[1]
    for row in range(len(slots)):
        slot = slots[row]
        state.counts[slot] = 0
        if not depths[row] or not max_nodes:
            continue
        tokens = history.tokens[slot]
        length = history.lengths[slot]
        source_start = history.source_starts[slot]
        prompt_length = history.prompt_lengths[slot]
        if history.places[slot] != NO_PLACE:
            state.cursors[slot] = history.places[slot]
        _find_matches(search, state, slot, tokens[:length], source_start, prompt_length)
        cursor = address_of(tokens) + state.cursors[slot] * TOKEN
        prompt_end = address_of(tokens) + prompt_length * TOKEN
        hit_bin = hit_bin_of(state.hit_rates[slot])

        count = 0
        accept_prob = 1.0  # of the main branch so far
        while count < min(depths[row], max_nodes):
            # Choose the next token.
            candidates = state.candidates[slot, count]
            best, best_prob, second, second_prob = _best_two(
                search, cursor, prompt_end, candidates, calibration, hit_bin
            )
            if count and best_prob < _UNSURE:
                _refill_matches(search, tokens[: length + count], source_start, prompt_length)
                best, best_prob, second, second_prob = _best_two(
                    search, cursor, prompt_end, candidates, calibration, hit_bin
                )
            if best < 0:
                break
            if not count:
                _pick_trail(search, state.trails[slot])

            # Record it for `_observe`, even if it is too unlikely to draft.
            token = candidates[best, PROPOSED]
            state.tokens[slot, count] = token
            state.were_sure[slot, count] = best_prob > _SURE
            state.counts[slot] = count + 1
            if accept_prob * best_prob < p_min:
                break

            # Draft it, and keep the runner-up for a side branch.
            branch = search.branches[count]
            branch[_BRANCH_TOKEN] = candidates[second, PROPOSED]
            branch[_BRANCH_PROB] = accept_prob * min(second_prob, 1 - best_prob)
            branch[_BRANCH_LEVEL] = _level_of(second, state.trails[slot])
            accept_prob *= best_prob
            _write_node(drafts, row, count, token, count + 1, accept_prob, _level_of(best, state.trails[slot]))

            # Go on as if it had been accepted.
            if candidates[CONTEXT, PROPOSED] == token and is_near(search.followers[CONTEXT], cursor):
                cursor = search.followers[CONTEXT] + TOKEN
            tokens[length + count] = token
            count += 1
            for source in range(SOURCES):
                search.counts[source] = extend_matches(search.matches[source], search.counts[source], token)
        if count >= n_min:
            drafts.counts[row] = _add_side_branches(drafts, row, count, search.branches, p_min)


@hot
def _find_matches(
    search: _Search, state: _RowState, slot: int, tokens: np.ndarray, source_start: int, prompt_length: int
) -> None:
    """Search every source for the end of `tokens`, and move the row's cursor if it is found elsewhere."""
    matches = search.matches[CONTEXT]
    base = address_of(tokens)
    count = 0
    if len(tokens) > prompt_length:  # the end of a prompt only matches the chat template
        count = find_in_context(tokens, matches)
        cursor = _moved_cursor(matches, count, base + state.cursors[slot] * TOKEN, base + prompt_length * TOKEN)
        state.cursors[slot] = (cursor - base) // TOKEN
    if not count and state.cursors[slot] < prompt_length:  # without a match, propose the token at the cursor
        matches[0, FOLLOWER] = base + state.cursors[slot] * TOKEN
        matches[0, LENGTH] = 0
        count = 1
    write_pattern(search.pattern, tokens, source_start, prompt_length)
    search.counts[CONTEXT] = count
    search.counts[DYNAMIC] = find_in_dynamic(search.dynamic, search.pattern, search.matches[DYNAMIC])
    search.counts[STATIC] = find_in_static(search.static, search.pattern, search.matches[STATIC])
    search.counts[_TRAIL] = _find_on_trail(state.trails[slot], search.pattern, search.matches[_TRAIL])


@hot
def _refill_matches(search: _Search, tokens: np.ndarray, source_start: int, prompt_length: int) -> None:
    """Search again in the levels where no match has survived the tokens drafted so far."""
    write_pattern(search.pattern, tokens, source_start, prompt_length)
    if not search.counts[CONTEXT]:
        search.counts[CONTEXT] = find_in_context(tokens, search.matches[CONTEXT])
    if not search.counts[DYNAMIC]:
        search.counts[DYNAMIC] = find_in_dynamic(search.dynamic, search.pattern, search.matches[DYNAMIC])
    if not search.counts[STATIC]:
        search.counts[STATIC] = find_in_static(search.static, search.pattern, search.matches[STATIC])


@hot
def _best_two(
    search: _Search, cursor: int, prompt_end: int, candidates: np.ndarray, calibration: np.ndarray, hit_bin: int
) -> tuple[int, float, int, float]:
    """Fill `candidates`, and return the sources of the two likeliest tokens, or -1, each with its probability."""
    for source in range(SOURCES):
        in_row = source == CONTEXT  # only there do the two addresses have a meaning
        search.followers[source] = propose(
            search.matches[source], search.counts[source], cursor * in_row, prompt_end * in_row, candidates[source]
        )
    best = second = -1
    best_prob = second_prob = 0.0
    for source in range(SOURCES):
        if is_first_to_propose(candidates, source):
            prob = predict(calibration, candidates, hit_bin, candidates[source, PROPOSED])
            if prob > best_prob:
                second, second_prob = best, best_prob
                best, best_prob = source, prob
            elif prob > second_prob:
                second, second_prob = source, prob
    return best, best_prob, second, second_prob


@hot
def _moved_cursor(matches: np.ndarray, count: int, cursor: int, prompt_end: int) -> int:
    """The follower of the best long match in the prompt, the nearest among equals; or else `cursor`."""
    found = cursor
    top_rank = _CURSOR_MATCH
    for at in range(count):
        follower = matches[at, FOLLOWER]
        rank = rank_of(matches, at, cursor)
        is_nearer = abs(follower - cursor) < abs(found - cursor)
        if follower < prompt_end and (rank > top_rank or (rank == top_rank and is_nearer)):
            found = follower
            top_rank = rank
    return found


@hot
def _find_on_trail(trail: np.ndarray, pattern: np.ndarray, matches: np.ndarray) -> int:
    """Write one match: the longest just ahead on the trail, or else the trail's own position. Returns their count."""
    start = trail[_ADDRESS]
    if not start or word_at(start) < 0:
        return 0
    best = follower = start
    longest = 0
    while follower <= start + 2 * NEAR * TOKEN and word_at(follower) >= 0:
        length = match_length(follower, pattern)
        if length > longest:
            best = follower
            longest = length
        follower += TOKEN
    matches[0, FOLLOWER] = best
    matches[0, LENGTH] = longest
    if longest > 1:
        trail[_ADDRESS] = best
    return 1


@hot
def _pick_trail(search: _Search, trail: np.ndarray) -> None:
    """Move the trail to the candidate of the dynamic or static level, if its match is long and beats the trail's."""
    longest = max(_TRAIL_MATCH - 1, search.matches[_TRAIL, 0, LENGTH] if search.counts[_TRAIL] else 0)
    for level in DYNAMIC, STATIC:
        for at in range(search.counts[level]):
            follower = search.matches[level, at, FOLLOWER]
            length = search.matches[level, at, LENGTH]
            if follower == search.followers[level] and length > longest:
                trail[_ADDRESS] = follower
                trail[_LEVEL] = level
                longest = length


@hot
def _level_of(source: int, trail: np.ndarray) -> int:
    return trail[_LEVEL] if source == _TRAIL else source


@hot
def _add_side_branches(drafts: Drafts, row: int, count: int, branches: np.ndarray, p_min: float) -> int:
    """Append the likely runners-up, the deepest first as depth-first order has it. Returns the number of nodes."""
    for depth in range(count, 0, -1):
        branch = branches[depth - 1]
        accept_prob = branch[_BRANCH_PROB]
        if accept_prob > p_min and count < len(branches):
            _write_node(drafts, row, count, int(branch[_BRANCH_TOKEN]), depth, accept_prob, int(branch[_BRANCH_LEVEL]))
            count += 1
    return count


@hot
def _write_node(drafts: Drafts, row: int, node: int, token: int, depth: int, accept_prob: float, level: int) -> None:
    drafts.tokens[row, node] = token
    drafts.depths[row, node] = depth
    drafts.accept_probs[row, node] = accept_prob
    drafts.levels[row, node] = level


@hot
def _observe(history: History, slots: np.ndarray, added: np.ndarray, state: _RowState, calibration: np.ndarray) -> None:
    for row in range(len(slots)):
        slot = slots[row]
        tokens = history.tokens[slot]
        first = history.lengths[slot] - added[row]
        hit_bin = hit_bin_of(state.hit_rates[slot])

        # Learn from the guesses, up to the first wrong one.
        for at in range(min(added[row], state.counts[slot])):
            hit = state.tokens[slot, at] == tokens[first + at]
            stride = _SURE_STRIDE if hit and state.were_sure[slot, at] else 1
            if (first + at) % stride == 0:
                learn(calibration, state.candidates[slot, at], hit_bin, tokens[first + at], stride)
            state.hit_rates[slot] += _HIT_RATE_SMOOTHING * (hit - state.hit_rates[slot])
            if not hit:
                break

        # Advance the cursor and the trail over the new tokens that they point to.
        for token in tokens[first : history.lengths[slot]]:
            if state.cursors[slot] < history.prompt_lengths[slot] and tokens[state.cursors[slot]] == token:
                state.cursors[slot] += 1
            if state.trails[slot, _ADDRESS] and word_at(state.trails[slot, _ADDRESS]) == token:
                state.trails[slot, _ADDRESS] += TOKEN
