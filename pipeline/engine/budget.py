"""The batch's draft budget: a draft token is verified only if it is expected to save more time than it takes.

So drafts are long while the pass is bound by memory, and shrink to nothing as a full batch becomes bound by arithmetic.
A step that a CUDA graph pads anyway has room for some at almost no cost, so the next likeliest drafts fill it.
"""

from typing import NamedTuple

import numpy as np

from ..compiling import hot, kernel
from ..drafting.protocol import DraftPrices, Drafts
from .cost import StepCost, StepSize

_BINS = 64  # the thresholds that are tried are 1 - i / _BINS
_MARGIN = 0.6  # strategies draft down to this share of the break-even `accept_prob`, since that is only an estimate
_SMOOTHING = 0.002  # for each row of a step
_NO_DEPTH = np.iinfo(np.int32).max


class DraftCut(NamedTuple):
    """Which draft tokens are verified. By default all."""

    threshold: float = -1.0  # those with a higher `accept_prob`
    fillers: int = 0  # and up to this many from the bin just below it


class DraftBudget:
    """Weighs what a draft token costs now against what an output token costs on average."""

    def __init__(self, cost: StepCost) -> None:
        self._cost = cost
        self._rows_seen = 0
        # Recent means for one row in one step.
        self._drafted = 0.0
        self._accepted = 0.0
        self._drafting_seconds = 0.0

    def prices(self, size: StepSize, rows: int) -> DraftPrices:
        """The prices in a step of `rows` rows that has this `size` without drafts."""
        extra_tokens = np.array([0, 1, max(1, round(size.samples * (1 + self._drafted)))])
        seconds = self._cost.unpadded_with_extra(size, extra_tokens, size.context / rows)
        without, with_one, with_usual = seconds.tolist()
        token_seconds = (with_usual - without) / extra_tokens[2]
        row_step_seconds = self._cost.overhead(size) / rows + token_seconds * (1 + self._drafted)
        output_token_seconds = max(1e-12, (row_step_seconds + self._drafting_seconds) / (1 + self._accepted))
        price = min(1.0, (with_one - without) / output_token_seconds)
        # The more of the usual drafts the padding would hold, the less likely a token may be and still get a place.
        usual = 1 + rows * self._drafted
        padding = int(self._cost.filled(size, extra_tokens[:1])[0])
        min_accept_prob = _MARGIN * price * (usual / (usual + padding))
        return DraftPrices(min_accept_prob=min_accept_prob, token_price=price, second_price=1 / output_token_seconds)

    def cut(self, drafts: Drafts, size: StepSize, rows: int, prices: DraftPrices, max_tokens: int) -> DraftCut:
        """The cut with the highest expected gain in that step. Each threshold is tried as it is, and filled up."""
        verified, accepted = _above_each_threshold(drafts.counts, drafts.accept_probs)
        counts = np.concatenate([verified, self._cost.filled(size, verified)]).clip(max=min(max_tokens, verified[-1]))
        seconds = self._cost.with_extra(size, counts, size.context / rows)
        count = counts[(np.interp(counts, verified, accepted) - prices.second_price * seconds).argmax()]
        whole_bins = int(np.searchsorted(verified, count, side="right")) - 1
        return DraftCut(threshold=1 - whole_bins / _BINS, fillers=int(count - verified[whole_bins]))

    def observe(self, rows: int, drafted: int, accepted: int, drafting_seconds: float = 0.0) -> None:
        if rows:
            self._rows_seen += rows
            weight = min(1.0, rows * max(_SMOOTHING, 1 / self._rows_seen))
            self._drafted += weight * (drafted / rows - self._drafted)
            self._accepted += weight * (accepted / rows - self._accepted)
            self._drafting_seconds += weight * (drafting_seconds / rows - self._drafting_seconds)


@kernel
def _above_each_threshold(counts: np.ndarray, accept_probs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each threshold: the tokens above it, and how many of them are expected to be accepted."""
    verified = np.zeros(_BINS + 1, np.int64)
    accepted = np.zeros(_BINS + 1)
    for row in range(len(counts)):
        for node in range(counts[row]):
            first_passed = min(_BINS, int((1.0 - accept_probs[row, node]) * _BINS) + 1)
            verified[first_passed] += 1
            accepted[first_passed] += accept_probs[row, node]
    return np.cumsum(verified), np.cumsum(accepted)


@hot
def prune(drafts: Drafts, cut: DraftCut, is_end: np.ndarray, max_tokens: int) -> None:
    """Drop the nodes that miss the `cut`, with their subtrees, and keep at most `max_tokens` in all.

    End-of-text tokens are dropped too, since nothing is sampled after one.
    """
    fillers = cut.fillers
    for row in range(len(drafts.counts)):
        kept = 0
        dropped_depth = _NO_DEPTH  # of the node whose subtree is being skipped
        for node in range(drafts.counts[row]):
            token = drafts.tokens[row, node]
            depth = drafts.depths[row, node]
            accept_prob = drafts.accept_probs[row, node]
            if depth > dropped_depth:
                continue
            threshold = cut.threshold - 1 / _BINS if fillers else cut.threshold
            if accept_prob <= threshold or token >= len(is_end) or is_end[token] or kept == max_tokens:
                dropped_depth = depth
                continue
            dropped_depth = _NO_DEPTH
            fillers -= accept_prob <= cut.threshold
            drafts.tokens[row, kept] = token
            drafts.depths[row, kept] = depth
            drafts.accept_probs[row, kept] = accept_prob
            drafts.levels[row, kept] = drafts.levels[row, node]
            kept += 1
        drafts.counts[row] = kept
        max_tokens -= kept
