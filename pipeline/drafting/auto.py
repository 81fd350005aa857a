"""`auto`: a model drafts for the rows where it is expected to beat the lookup by more than it costs."""

from typing import TYPE_CHECKING

import numpy as np

from .protocol import DraftPrices, Drafts, History, empty_drafts

if TYPE_CHECKING:
    from .trees import TreeDrafter

_BINS = 20
_CHANCES = (np.arange(_BINS) + 0.5) / _BINS
# What a model is taken to do until it has been measured: hopeful enough that it is tried wherever it could pay.
_HOPED_NODES, _HOPED_PASSES = np.histogram([0.72, 0.47, 0.27], _BINS, (0, 1))[0].astype(float), 2.0
_HOPE_DRAFTS, _MEMORY = 8, 256
_RETURN_OF_HOPE = 0.002  # in each step without a draft, so that it is tried again
_TOKENS_FOR_A_DRAFT = 6  # of a row's remaining limit, for each draft that shares the cost of reading its prompt


class AutoSelector:
    def __init__(self, drafter: "TreeDrafter", slots: int) -> None:
        self._drafter, self._own = drafter, empty_drafts(slots, drafter.most_nodes)
        self._nodes, self._passes = _HOPED_NODES.copy(), _HOPED_PASSES  # of a draft, on average; nodes by chance
        self._offered = self._asked = self._won = 0
        self._gain = self._cost = 0.0  # summed over the offered rows, in output tokens

    def compete(
        self, history: History, slots: np.ndarray, depths: np.ndarray, terms: DraftPrices, drafts: Drafts
    ) -> np.ndarray:
        """Replace the drafts that the model betters, and return which."""
        standing = gains_of(drafts, terms)
        asked = self._worth_asking(history, slots, depths, terms, standing)
        own, passes = Drafts(*(array[: len(slots)] for array in self._own)), self._drafter.passes
        own.counts[:] = 0
        self._drafter.draft(history, slots, depths * asked, terms, own)
        self._learn(own, int(asked.sum()), self._drafter.passes - passes)
        won = asked & (gains_of(own, terms) > standing)
        drafts.counts[won] = own.counts[won]
        for target, source in zip(drafts[1:], own[1:], strict=True):
            target[won, : source.shape[1]] = source[won]
        self._won += int(won.sum())
        return won

    def note(self) -> str:
        steps = max(1, self._offered)
        worth = f"a draft gains about {self._gain / steps:.2f} tokens, and takes the time of {self._cost / steps:.2f}"
        if not self._asked:
            return f"not used: at best {worth}"
        return f"asked in {self._asked / steps:.0%} of the rows' steps, and better in {self._won / steps:.0%}: {worth}"

    def _worth_asking(
        self, history: History, slots: np.ndarray, depths: np.ndarray, terms: DraftPrices, standing: np.ndarray
    ) -> np.ndarray:
        drafter = self._drafter
        able = (depths > 0) & (drafter.reach(history, slots) > 0)
        gain = float(self._nodes @ np.maximum(_CHANCES - terms.token_price, 0))
        tokens = self._passes + (drafter.backlog(history, slots) - 1) / np.maximum(1, depths / _TOKENS_FOR_A_DRAFT)
        costs = terms.second_price * drafter.cost.token * tokens
        shared_cost = terms.second_price * drafter.cost.fixed * self._passes
        if count := int(able.sum()):
            self._offered += count
            self._gain, self._cost = self._gain + gain * count, self._cost + costs[able].sum() + shared_cost
        margins = np.where(able, gain - standing - costs, 0)
        return (margins > 0) & (margins[margins > 0].sum() > shared_cost)

    def _learn(self, own: Drafts, asked: int, passes: int) -> None:
        share, nodes, seen_passes = _RETURN_OF_HOPE, _HOPED_NODES, _HOPED_PASSES
        if asked:
            share = asked / (asked + min(_HOPE_DRAFTS + self._asked, _MEMORY))
            bins = np.minimum(own.chances[_is_node(own)] * _BINS, _BINS - 1).astype(np.int64)
            nodes, seen_passes = np.bincount(bins, minlength=_BINS) / asked, passes
        self._nodes += share * (nodes - self._nodes)
        self._passes += share * (seen_passes - self._passes)
        self._asked += asked


def gains_of(drafts: Drafts, terms: DraftPrices) -> np.ndarray:
    """[rows] the tokens that each draft is expected to gain, less the price of verifying it."""
    return (np.maximum(drafts.chances - terms.token_price, 0) * _is_node(drafts)).sum(1)


def _is_node(drafts: Drafts) -> np.ndarray:
    return np.arange(drafts.chances.shape[1]) < drafts.counts[:, None]
