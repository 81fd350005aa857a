"""The batch's draft budget: a draft token is verified only while it is expected to pay."""

import numba
import numpy as np

from ..compiling import hot
from ..drafting.protocol import DraftPrices, Drafts
from .cost import Load, StepCost

_BINS = 64
_FLOOR_MARGIN = 0.6
_SMOOTHING = 0.002  # for each row of a step


class DraftBudget:
    """Weighs what a draft token costs now against what an output token costs on average."""

    def __init__(self, cost: StepCost) -> None:
        self._cost = cost
        self._drafted = self._accepted = self._drafting_seconds = 0.0  # recent means for one row in one step
        self._rows_seen = 0

    def terms(self, load: Load, rows: int) -> DraftPrices:
        """For a step of `rows` rows that has `load` without drafts."""
        usual = np.array([0, 1, max(1, round(load.samples * (1 + self._drafted)))])
        without, with_one, with_usual = self._cost.with_extra(load, usual, load.context / rows).tolist()
        token_seconds = (with_usual - without) / usual[2]
        row_step_seconds = self._cost.overhead(load) / rows + token_seconds * (1 + self._drafted)
        worth = max(1e-12, (row_step_seconds + self._drafting_seconds) / (1 + self._accepted))  # of a token, in seconds
        price = min(1.0, (with_one - without) / worth)
        return DraftPrices(floor=_FLOOR_MARGIN * price, token_price=price, second_price=1 / worth)

    def least_chance(self, drafts: Drafts, load: Load, rows: int, terms: DraftPrices, most_tokens: int) -> float:
        """The bar for a draft token's chance in that step."""
        sent, expected = _above_each_bar(drafts.counts, drafts.chances)
        gains = expected - terms.second_price * self._cost.with_extra(load, sent, load.context / rows)
        return 1 - int(np.where(sent <= most_tokens, gains, -np.inf).argmax()) / _BINS

    def observe(self, rows: int, drafted: int, accepted: int, drafting_seconds: float = 0.0) -> None:
        if rows:
            self._rows_seen += rows
            share = min(1.0, rows * max(_SMOOTHING, 1 / self._rows_seen))
            self._drafted += share * (drafted / rows - self._drafted)
            self._accepted += share * (accepted / rows - self._accepted)
            self._drafting_seconds += share * (drafting_seconds / rows - self._drafting_seconds)


@numba.njit(cache=True)
def _above_each_bar(counts: np.ndarray, chances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each bar 1 - i / _BINS: the tokens above it, and how many of them are expected to be accepted."""
    sent, expected = np.zeros(_BINS + 1, np.int64), np.zeros(_BINS + 1)
    for row in range(len(counts)):
        for node in range(counts[row]):
            first_bar = min(_BINS, int((1.0 - chances[row, node]) * _BINS) + 1)
            sent[first_bar] += 1
            expected[first_bar] += chances[row, node]
    return np.cumsum(sent), np.cumsum(expected)


@hot
def prune(drafts: Drafts, least_chance: float, is_end: np.ndarray, most_tokens: int) -> None:
    """Drop, with their subtrees, nodes not above the bar, and end-of-text tokens, after which nothing is sampled."""
    for row in range(len(drafts.counts)):
        kept, dropped_depth = 0, np.iinfo(np.int32).max
        for node in range(drafts.counts[row]):
            token, depth, chance = drafts.tokens[row, node], drafts.depths[row, node], drafts.chances[row, node]
            if depth > dropped_depth:
                continue
            if chance <= least_chance or token >= len(is_end) or is_end[token] or kept == most_tokens:
                dropped_depth = depth
                continue
            dropped_depth = np.iinfo(np.int32).max
            drafts.tokens[row, kept], drafts.depths[row, kept], drafts.chances[row, kept] = token, depth, chance
            drafts.levels[row, kept] = drafts.levels[row, node]
            kept += 1
        drafts.counts[row] = kept
        most_tokens -= kept
