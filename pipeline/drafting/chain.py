"""Combines a job's strategies into the one `Chain` that the engine drafts with.

The strategies are asked in order, and each row gets the first draft that isn't empty. Two rules modify that:
`Pausing` suspends a strategy whose drafts are mostly rejected, and `AutoSelector` lets a draft model replace a lookup's
draft where that is expected to pay.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..compiling import hot
from ..ngram.dynamic import Dynamic, add_row
from ..ngram.levels import Levels
from .protocol import Drafter, DraftPrices, Drafts, History, TargetPass, empty_drafts

if TYPE_CHECKING:
    from .models.trees import TreeDrafter

# For `Pausing`.
_MIN_DRAFTED = 32  # tokens before an acceptance rate is judged
_RATE_WINDOW = 128  # about how many recent tokens that rate covers
_FIRST_PAUSE = 16  # steps
_LONGEST_PAUSE = 1024

# For `AutoSelector`, which describes a model's average draft by a histogram of its nodes' `accept_probs`.
_BINS = 20
_BIN_CENTRES = (np.arange(_BINS) + 0.5) / _BINS
# The prior is optimistic, so that a model which hasn't been measured is tried wherever it could pay.
_PRIOR_HISTOGRAM = np.histogram([0.72, 0.47, 0.27], _BINS, (0, 1))[0].astype(float)
_PRIOR_PASSES = 2.0
_PRIOR_DRAFTS = 8  # the prior's weight
_DRAFTS_WINDOW = 256  # about how many recent drafts the averages cover
_DRIFT_TO_PRIOR = 0.002  # in each step without a draft, so that an unused model is tried again
_TOKENS_PER_DRAFT = 6  # of a row's remaining limit: estimates how many drafts share the cost of the model's prefill


class ChainEntry(NamedTuple):
    name: str
    drafter: Drafter
    pausing: "Pausing | None" = None
    selector: "AutoSelector | None" = None  # with one, it competes for the rows that the entry before it was asked for


class Chain:
    """The strategies in order. `notes` say, by strategy, what was decided about it beforehand."""

    def __init__(
        self,
        entries: Sequence[ChainEntry],
        slots: int,
        levels: Levels | None = None,
        notes: Mapping[str, str] | None = None,
    ) -> None:
        self.levels = levels
        self.names = [entry.name for entry in entries]
        self._entries = entries
        self._notes = dict(notes or {})
        self._buffer = empty_drafts(slots, max((entry.drafter.max_nodes for entry in entries), default=0))
        self._strategy_ids = np.zeros(0, np.int32)

    def led_by(self, entry: ChainEntry) -> "Chain":
        """A new chain that asks `entry` before these strategies."""
        return Chain([entry, *self._entries], len(self._buffer.counts), self.levels, self._notes)

    def begin(self, history: History, slots: np.ndarray) -> None:
        for entry in self._entries:
            entry.drafter.begin(history, slots)

    def draft(
        self, history: History, slots: np.ndarray, depths: np.ndarray, prices: DraftPrices
    ) -> tuple[Drafts, np.ndarray]:
        """Return the drafts, valid until the next call, and for each row the index of the strategy that drafted it."""
        drafts = _cleared(self._buffer, len(slots))
        strategy_ids = np.zeros(len(slots), np.int32)
        self._strategy_ids = strategy_ids
        for index, entry in enumerate(self._entries):
            if index and not entry.selector:
                if prices.token_price:  # a draft that the budget would drop whole is as good as empty
                    drafts.counts[_expected_gains(drafts, prices) <= 0] = 0
                depths = depths * (drafts.counts == 0)
            is_paused = entry.pausing and entry.pausing.is_paused
            own_depths = np.zeros_like(depths) if is_paused else depths
            if entry.selector:
                replaced = entry.selector.compete(history, slots, own_depths, prices, drafts)
                strategy_ids[replaced] = index
            else:
                strategy_ids[own_depths > 0] = index
                entry.drafter.draft(history, slots, own_depths, prices, drafts)
        return drafts, strategy_ids

    def observe(self, history: History, slots: np.ndarray, added: np.ndarray, target: TargetPass | None) -> None:
        """By now the engine has pruned the drafts in place, so their counts are those that were verified."""
        for index, entry in enumerate(self._entries):
            if entry.pausing:
                verified = self._buffer.counts[: len(slots)] * (self._strategy_ids == index)
                accepted = (added - 1)[verified > 0]
                entry.pausing.observe(int(verified.sum()), int(accepted.sum()))
        with ExitStack() as calls:  # each drafter is told, even if another runs out of memory
            for entry in reversed(self._entries):
                calls.callback(entry.drafter.observe, history, slots, added, target)

    def finish(self, history: History, slots: np.ndarray) -> None:
        """These rows have finished well, so add them to the dynamic level for later rows to draft from."""
        if self.levels and self._entries:
            _add_rows(self.levels.dynamic, history, slots)

    def notes(self) -> dict[str, str]:
        """What `auto` has chosen so far, and why."""
        return self._notes | {entry.name: entry.selector.note() for entry in self._entries if entry.selector}

    def pauses(self) -> Counter[str]:
        """How often each strategy has been paused, for those that have."""
        pauses: Counter[str] = Counter()
        for entry in self._entries:
            if entry.pausing and entry.pausing.pauses:
                pauses[entry.name] += entry.pausing.pauses
        return pauses


class Pausing:
    """Pauses a strategy whose acceptance rate falls below `min_rate`, for twice as long each time until it recovers."""

    def __init__(self, min_rate: float) -> None:
        self.pauses = 0
        self._min_rate = min_rate
        self._drafted = 0.0
        self._accepted = 0.0
        self._next_pause = _FIRST_PAUSE
        self._steps_left = 0

    @property
    def is_paused(self) -> bool:
        return self._steps_left > 0

    def observe(self, drafted: int, accepted: int) -> None:
        """Call it once for each step."""
        if self._steps_left:
            self._steps_left -= 1
            return
        decay = _RATE_WINDOW / (_RATE_WINDOW + drafted)
        self._drafted = decay * self._drafted + drafted
        self._accepted = decay * self._accepted + accepted
        if self._drafted < _MIN_DRAFTED:
            return
        if self._accepted >= self._min_rate * self._drafted:
            self._next_pause = _FIRST_PAUSE
            return
        self._drafted = self._accepted = 0.0
        self._steps_left = self._next_pause
        self._next_pause = min(2 * self._next_pause, _LONGEST_PAUSE)
        self.pauses += 1


class AutoSelector:
    """For `auto`: asks a draft model only for the rows where its expected gain exceeds the time that it takes."""

    def __init__(self, drafter: "TreeDrafter", slots: int) -> None:
        self._drafter = drafter
        self._buffer = empty_drafts(slots, drafter.max_nodes)
        # The model's average draft.
        self._histogram = _PRIOR_HISTOGRAM.copy()
        self._passes = _PRIOR_PASSES
        # Rows, summed over all steps, that the model could draft for, was asked for, and drafted best.
        self._eligible = 0
        self._asked = 0
        self._won = 0
        # Summed over the eligible rows, in output tokens.
        self._gain = 0.0
        self._cost = 0.0

    def compete(
        self, history: History, slots: np.ndarray, depths: np.ndarray, prices: DraftPrices, drafts: Drafts
    ) -> np.ndarray:
        """Replace those of `drafts` that the model improves on, and return a mask of their rows."""
        current_gains = _expected_gains(drafts, prices)
        asked = self._worth_asking(history, slots, depths, prices, current_gains)
        own = _cleared(self._buffer, len(slots))
        passes_before = self._drafter.passes
        self._drafter.draft(history, slots, depths * asked, prices, own)
        self._update_averages(own, int(asked.sum()), self._drafter.passes - passes_before)

        won = asked & (_expected_gains(own, prices) > current_gains)
        drafts.counts[won] = own.counts[won]
        for target, source in zip(drafts[1:], own[1:], strict=True):
            target[won, : source.shape[1]] = source[won]
        self._won += int(won.sum())
        return won

    def note(self) -> str:
        steps = max(1, self._eligible)
        worth = f"a draft gains about {self._gain / steps:.2f} tokens, and takes the time of {self._cost / steps:.2f}"
        if not self._asked:
            return f"not used: at best {worth}"
        return f"asked in {self._asked / steps:.0%} of the rows' steps, and better in {self._won / steps:.0%}: {worth}"

    def _worth_asking(
        self, history: History, slots: np.ndarray, depths: np.ndarray, prices: DraftPrices, current_gains: np.ndarray
    ) -> np.ndarray:
        """A mask of the rows where the model should gain more than it costs, if together they pay for its passes."""
        drafter = self._drafter
        eligible = (depths > 0) & (drafter.max_depths(history, slots) > 0)
        gain = float(self._histogram @ np.maximum(_BIN_CENTRES - prices.token_price, 0))
        drafts_to_come = np.maximum(1, depths / _TOKENS_PER_DRAFT)
        tokens = self._passes + (drafter.uncomputed_tokens(history, slots) - 1) / drafts_to_come
        keys = self._passes * history.lengths[slots]
        row_costs = prices.second_price * (drafter.cost.token * tokens + drafter.cost.key * keys)
        shared_cost = prices.second_price * drafter.cost.fixed * self._passes
        if count := int(eligible.sum()):
            self._eligible += count
            self._gain += gain * count
            self._cost += row_costs[eligible].sum() + shared_cost
        margins = np.where(eligible, gain - current_gains - row_costs, 0)
        wanted = margins > 0
        if margins[wanted].sum() > shared_cost:  # the model's KV cache may hold only some of them
            wanted = drafter.reserve(history, slots, wanted)
        return wanted & (margins[wanted].sum() > shared_cost)

    def _update_averages(self, own: Drafts, asked: int, passes: float) -> None:
        if asked:
            weight = asked / (asked + min(_PRIOR_DRAFTS + self._asked, _DRAFTS_WINDOW))
            bins = np.minimum(own.accept_probs[_node_mask(own)] * _BINS, _BINS - 1).astype(np.int64)
            histogram = np.bincount(bins, minlength=_BINS) / asked
        else:
            weight = _DRIFT_TO_PRIOR
            histogram = _PRIOR_HISTOGRAM
            passes = _PRIOR_PASSES
        self._histogram += weight * (histogram - self._histogram)
        self._passes += weight * (passes - self._passes)
        self._asked += asked


def _cleared(buffer: Drafts, rows: int) -> Drafts:
    """Empty drafts that are a view of the first rows of `buffer`."""
    drafts = Drafts(*(array[:rows] for array in buffer))
    drafts.counts[:] = 0
    return drafts


def _expected_gains(drafts: Drafts, prices: DraftPrices) -> np.ndarray:
    """[rows] the tokens that each draft is expected to gain, less the price of verifying it."""
    return (np.maximum(drafts.accept_probs - prices.token_price, 0) * _node_mask(drafts)).sum(1)


def _node_mask(drafts: Drafts) -> np.ndarray:
    return np.arange(drafts.accept_probs.shape[1]) < drafts.counts[:, None]


@hot
def _add_rows(dynamic: Dynamic, history: History, slots: np.ndarray) -> None:
    for slot in slots:
        tokens = history.tokens[slot, : history.lengths[slot]]
        add_row(dynamic, tokens, history.source_starts[slot], history.prompt_lengths[slot])
