"""`suffix`: go on as the text went on after its longest matches, in the row itself and in earlier outputs.

Each level offers a token, and the one with the best calibrated chance is drafted; the runner-up becomes a side branch.
A rewrite walks through its source, so each row keeps a cursor there, which finds the place again after an edit. It
keeps a second one, the trail, in the earlier output that it last followed for long.
"""

from typing import NamedTuple

import numpy as np

from ...compiling import hot
from ...config.speculation import Settled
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
from ..protocol import CONTEXT, DYNAMIC, STATIC, DraftPrices, Drafts, History, Pass, Resources
from .calibration import STANDINGS, VOICES, chance_of, is_new_offer, new_calibration, record
from .candidates import NEAR, make_offer, rank_of

_FOUND_AGAIN = 3  # a match this long moves the cursor, wherever it is
_TRAIL_LENGTH = 6  # a match this long starts a trail
_UNSURE = 0.6  # below this chance, levels whose matches have run out are searched again
_SURE, _SURE_STRIDE = 0.9, 4  # of the sure guesses that came true, every fourth is learnt from, four times over
_TRAIL = 3  # the voice after those of the levels


class _Rows(NamedTuple):
    """By slot. The last draft's offers are kept whole, so that tokens which were never sent are scored too."""

    cursors: np.ndarray
    trails: np.ndarray  # [slots, 2] an address or 0, and its level
    hit_rates: np.ndarray
    counts: np.ndarray
    tokens: np.ndarray  # [slots, n_max]
    were_sure: np.ndarray  # [slots, n_max]
    offers: np.ndarray  # [slots, n_max, VOICES, 2]


class _Search(NamedTuple):
    """The levels, and room for the row in hand."""

    dynamic: Dynamic
    static: np.ndarray
    pattern: np.ndarray
    matches: np.ndarray  # [VOICES, MOST_MATCHES, 2]
    counts: np.ndarray  # [VOICES]
    followers: np.ndarray  # [VOICES] the address of each offer
    branches: np.ndarray  # [n_max, 3] by depth: the runner-up's token, chance and level


class Suffix:
    def __init__(self, settings: Settled, resources: Resources) -> None:
        slots, levels = resources.slots, resources.levels
        self.most_nodes = nodes = settings.n_max
        self._n_min, self._p_min = settings.n_min, settings.p_min
        self._levels, self._calibration = levels, new_calibration()
        self._rows = _Rows(
            cursors=np.zeros(slots, np.int32),
            trails=np.zeros((slots, 2), np.int64),
            hit_rates=np.zeros(slots, np.float32),
            counts=np.zeros(slots, np.int32),
            tokens=np.zeros((slots, nodes), np.int32),
            were_sure=np.zeros((slots, nodes), bool),
            offers=np.zeros((slots, nodes, VOICES, 2), np.int32),
        )
        self._search = _Search(
            levels.dynamic,
            levels.static,
            pattern=np.zeros(DEPTH, np.int32),
            matches=np.zeros((VOICES, MOST_MATCHES, 2), np.int64),
            counts=np.zeros(VOICES, np.int64),
            followers=np.zeros(VOICES, np.int64),
            branches=np.zeros((nodes, 3)),
        )

    def begin(self, history: History, slots: np.ndarray) -> None:
        self._rows.cursors[slots] = history.source_starts[slots]
        self._rows.trails[slots] = 0
        self._rows.hit_rates[slots] = 0.6

    def draft(
        self, history: History, slots: np.ndarray, depths: np.ndarray, terms: DraftPrices, drafts: Drafts
    ) -> None:
        p_min = max(self._p_min, terms.floor if self._n_min <= 1 else 0.0)
        _draft(history, slots, depths, drafts, self._rows, self._search, self._calibration, self._n_min, p_min)

    def observe(self, history: History, slots: np.ndarray, added: np.ndarray, target: Pass | None) -> None:
        _observe(history, slots, added, self._rows, self._calibration)


@hot
def _draft(
    history: History, slots: np.ndarray, depths: np.ndarray, drafts: Drafts, rows: _Rows, search: _Search,
    calibration: np.ndarray, n_min: int, p_min: float,
) -> None:  # fmt: skip
    most_nodes = rows.tokens.shape[1]
    for row in range(len(slots)):
        slot = slots[row]
        rows.counts[slot] = 0
        if not depths[row] or not most_nodes:
            continue
        tokens, length = history.tokens[slot], history.lengths[slot]
        source_start, prompt_length = history.source_starts[slot], history.prompt_lengths[slot]
        _start(search, rows, slot, tokens[:length], source_start, prompt_length)
        cursor, source_end = address_of(tokens) + rows.cursors[slot] * TOKEN, address_of(tokens) + prompt_length * TOKEN
        standing, count, chance = _standing(rows.hit_rates[slot]), 0, 1.0
        while count < min(depths[row], most_nodes):
            offers = rows.offers[slot, count]
            best, best_chance, other, other_chance = _weigh(search, cursor, source_end, offers, calibration, standing)
            if count and best_chance < _UNSURE:
                _search_again(search, tokens[: length + count], source_start, prompt_length)
                best, best_chance, other, other_chance = _weigh(
                    search, cursor, source_end, offers, calibration, standing
                )
            if best < 0:
                break
            if not count:
                _pick_trail(search, rows.trails[slot])
            token = rows.tokens[slot, count] = offers[best, 0]
            rows.counts[slot], rows.were_sure[slot, count] = count + 1, best_chance > _SURE
            if chance * best_chance < p_min:
                break
            branch = search.branches[count]
            branch[0], branch[1] = offers[other, 0], chance * min(other_chance, 1 - best_chance)
            branch[2] = _level(other, rows.trails[slot])
            chance *= best_chance
            _put(drafts, row, count, token, count + 1, chance, _level(best, rows.trails[slot]))
            if offers[CONTEXT, 0] == token and cursor <= search.followers[CONTEXT] <= cursor + NEAR * TOKEN:
                cursor = search.followers[CONTEXT] + TOKEN
            tokens[length + count] = token
            count += 1
            for voice in range(VOICES):
                search.counts[voice] = extend_matches(search.matches[voice], search.counts[voice], token)
        if count >= n_min:
            drafts.counts[row] = _add_branches(drafts, row, count, search.branches, p_min)


@hot
def _start(search: _Search, rows: _Rows, slot: int, tokens: np.ndarray, source_start: int, prompt_length: int) -> None:
    matches, base, count = search.matches[CONTEXT], address_of(tokens), 0
    if len(tokens) > prompt_length:  # the end of a prompt only matches the chat template
        count = find_in_context(tokens, matches)
        cursor = _found_cursor(matches, count, base + rows.cursors[slot] * TOKEN, base + prompt_length * TOKEN)
        rows.cursors[slot] = (cursor - base) // TOKEN
    if not count and rows.cursors[slot] < prompt_length:
        matches[0, FOLLOWER], matches[0, LENGTH], count = base + rows.cursors[slot] * TOKEN, 0, 1
    write_pattern(search.pattern, tokens, source_start, prompt_length)
    search.counts[CONTEXT] = count
    search.counts[DYNAMIC] = find_in_dynamic(search.dynamic, search.pattern, search.matches[DYNAMIC])
    search.counts[STATIC] = find_in_static(search.static, search.pattern, search.matches[STATIC])
    search.counts[_TRAIL] = _rejoin(rows.trails[slot], search.pattern, search.matches[_TRAIL])


@hot
def _search_again(search: _Search, tokens: np.ndarray, source_start: int, prompt_length: int) -> None:
    matches, counts = search.matches, search.counts
    write_pattern(search.pattern, tokens, source_start, prompt_length)
    if not counts[CONTEXT]:
        counts[CONTEXT] = find_in_context(tokens, matches[CONTEXT])
    if not counts[DYNAMIC]:
        counts[DYNAMIC] = find_in_dynamic(search.dynamic, search.pattern, matches[DYNAMIC])
    if not counts[STATIC]:
        counts[STATIC] = find_in_static(search.static, search.pattern, matches[STATIC])


@hot
def _weigh(
    search: _Search, cursor: int, source_end: int, offers: np.ndarray, calibration: np.ndarray, standing: int
) -> tuple[int, float, int, float]:
    """The voices of the likeliest token and of the next, each with its chance; -1 where there is none."""
    for voice in range(VOICES):
        own = voice == CONTEXT
        search.followers[voice] = make_offer(
            search.matches[voice], search.counts[voice], cursor * own, source_end * own, offers[voice]
        )
    best, best_chance, other, other_chance = -1, 0.0, -1, 0.0
    for voice in range(VOICES):
        if is_new_offer(offers, voice):
            chance = chance_of(calibration, offers, standing, offers[voice, 0])
            if chance > best_chance:
                best, best_chance, other, other_chance = voice, chance, best, best_chance
            elif chance > other_chance:
                other, other_chance = voice, chance
    return best, best_chance, other, other_chance


@hot
def _found_cursor(matches: np.ndarray, count: int, cursor: int, source_end: int) -> int:
    """Move the cursor to a convincing match in the prompt, the nearest among equals."""
    found, top = cursor, _FOUND_AGAIN
    for at in range(count):
        follower, rank = matches[at, FOLLOWER], rank_of(matches, at, cursor)
        if follower < source_end and (rank > top or (rank == top and abs(follower - cursor) < abs(found - cursor))):
            found, top = follower, rank
    return found


@hot
def _rejoin(trail: np.ndarray, pattern: np.ndarray, matches: np.ndarray) -> int:
    """The best match just ahead on the trail, or else the trail itself."""
    if not trail[0] or word_at(trail[0]) < 0:
        return 0
    best, longest, follower = trail[0], 0, trail[0]
    while follower <= trail[0] + 2 * NEAR * TOKEN and word_at(follower) >= 0:
        length = match_length(follower, pattern)
        if length > longest:
            best, longest = follower, length
        follower += TOKEN
    matches[0, FOLLOWER], matches[0, LENGTH] = best, longest
    trail[0] = best if longest > 1 else trail[0]
    return 1


@hot
def _pick_trail(search: _Search, trail: np.ndarray) -> None:
    longest = max(_TRAIL_LENGTH - 1, search.matches[_TRAIL, 0, LENGTH] if search.counts[_TRAIL] else 0)
    for level in DYNAMIC, STATIC:
        for at in range(search.counts[level]):
            follower, length = search.matches[level, at, FOLLOWER], search.matches[level, at, LENGTH]
            if follower == search.followers[level] and length > longest:
                trail[0], trail[1], longest = follower, level, length


@hot
def _level(voice: int, trail: np.ndarray) -> int:
    return trail[1] if voice == _TRAIL else voice


@hot
def _standing(hit_rate: float) -> int:
    return min(STANDINGS - 1, int(hit_rate * hit_rate * STANDINGS))


@hot
def _add_branches(drafts: Drafts, row: int, count: int, branches: np.ndarray, p_min: float) -> int:
    """Depth-first order has the deepest branch first. Returns the number of nodes."""
    for depth in range(count, 0, -1):
        token, chance, level = branches[depth - 1, 0], branches[depth - 1, 1], branches[depth - 1, 2]
        if chance > p_min and count < len(branches):
            _put(drafts, row, count, int(token), depth, chance, int(level))
            count += 1
    return count


@hot
def _put(drafts: Drafts, row: int, node: int, token: int, depth: int, chance: float, level: int) -> None:
    drafts.tokens[row, node], drafts.depths[row, node] = token, depth
    drafts.chances[row, node], drafts.levels[row, node] = chance, level


@hot
def _observe(history: History, slots: np.ndarray, added: np.ndarray, rows: _Rows, calibration: np.ndarray) -> None:
    for row in range(len(slots)):
        slot = slots[row]
        tokens, first = history.tokens[slot], history.lengths[slot] - added[row]
        standing = _standing(rows.hit_rates[slot])
        for at in range(min(added[row], rows.counts[slot])):
            hit = rows.tokens[slot, at] == tokens[first + at]
            stride = _SURE_STRIDE if hit and rows.were_sure[slot, at] else 1
            if (first + at) % stride == 0:
                record(calibration, rows.offers[slot, at], standing, tokens[first + at], stride)
            rows.hit_rates[slot] += 0.1 * (hit - rows.hit_rates[slot])
            if not hit:
                break
        for token in tokens[first : history.lengths[slot]]:
            if rows.cursors[slot] < history.prompt_lengths[slot] and tokens[rows.cursors[slot]] == token:
                rows.cursors[slot] += 1
            if rows.trails[slot, 0] and word_at(rows.trails[slot, 0]) == token:
                rows.trails[slot, 0] += TOKEN
