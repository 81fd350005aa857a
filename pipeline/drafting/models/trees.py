"""What the strategies with a model share: growing each row's draft tree, with one forward pass for each depth."""

from abc import ABC, abstractmethod
from contextlib import suppress

import numpy as np
import torch

from ...config.speculation import StrategySettings
from ...model.step import Step, runs, step_of
from ..lookup.guesses import new_guesses, score, write_drafts
from ..protocol import NO_LEVEL, DraftPrices, Drafts, History, TargetPass
from .cost import PassCost
from .forest import Forest
from .pages import DraftPages

_CANDIDATES = 10  # a token's confidence is its share among this many top tokens
_MAX_BRANCHES = 8
_BINS = 10
# A guess's kind is a bin of confidence, for a first choice or a fork, next to the root or deeper.
_PRIORS = np.tile((np.arange(_BINS) + 0.5) / _BINS, 4) * 0.9


class TreeDrafter(ABC):
    """Drafts a tree from a model's top tokens. A subclass runs the model.

    A branch goes on with the best token, forks for each other with a confidence above `p_split`, and ends after a token
    with a confidence below `p_min`.
    """

    position_lag = 0  # how far the model's positions lie behind the target's

    def __init__(self, settings: StrategySettings, slots: int, pages: DraftPages, cost: PassCost) -> None:
        self.max_nodes = settings.n_max
        self.cost = cost
        self.passes = 0
        self._settings = settings
        self._pages = pages
        self._guesses = new_guesses(slots, self.max_nodes, _PRIORS, NO_LEVEL)
        self._first_child_rate = 0.6  # the recent hit rate of a node's first child

    def begin(self, history: History, slots: np.ndarray) -> None:
        self._pages.begin(history, slots)

    def draft(
        self, history: History, slots: np.ndarray, depths: np.ndarray, prices: DraftPrices, drafts: Drafts
    ) -> None:
        self._guesses.counts[slots] = 0
        max_depths = np.minimum(np.minimum(depths, self.max_depths(history, slots)), self.max_nodes)
        rows = np.flatnonzero(self.reserve(history, slots, max_depths > 0))
        if len(rows):
            with torch.inference_mode(), suppress(torch.OutOfMemoryError):  # the rows then get no draft
                forest = self._grow(history, slots[rows], max_depths[rows], prices)
                self._store_guesses(slots[rows], forest)
        write_drafts(self._guesses, slots, depths, self._settings.n_min, drafts)

    def observe(self, history: History, slots: np.ndarray, added: np.ndarray, target: TargetPass | None) -> None:
        score(self._guesses, history, slots, added)

    def reserve(self, history: History, slots: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        """Find pages for a draft of each `wanted` row, and return a mask of those that have them."""
        has_pages = wanted.copy()
        lengths = history.lengths[slots[wanted]] + self.max_nodes
        has_pages[wanted] = self._pages.reserve(history, slots[wanted], lengths, slots)
        return has_pages

    @abstractmethod
    def max_depths(self, history: History, slots: np.ndarray) -> np.ndarray:
        """[rows] how deep the model can draft now."""

    @abstractmethod
    def uncomputed_tokens(self, history: History, slots: np.ndarray) -> np.ndarray:
        """[rows] the tokens that the model must compute before its first guess."""

    @abstractmethod
    def _root_logits(self, history: History, slots: np.ndarray) -> torch.Tensor:
        """The logits after each row's last known token."""

    @abstractmethod
    def _tip_logits(self, step: Step, parent_samples: np.ndarray) -> torch.Tensor:
        """`parent_samples` has the sample that proposed each token, counted over the passes since the roots'."""

    def _target_ids(self, ids: np.ndarray) -> np.ndarray:
        """Translate from the model's vocabulary to the target's."""
        return ids

    def _target_logits(self, logits: torch.Tensor) -> torch.Tensor:
        """Translate from the model's vocabulary to the target's."""
        return logits

    def _record_cached(self, slots: np.ndarray, tokens: np.ndarray) -> None:  # noqa: B027
        """These draft tokens [rows, depths], -1 for none, now lie in the KV cache after each row's known ones."""

    def _grow(self, history: History, slots: np.ndarray, max_depths: np.ndarray, prices: DraftPrices) -> Forest:
        forest = Forest(len(slots), self.max_nodes)
        logits = self._root_logits(history, slots)
        while True:
            self.passes += 1
            is_confident = self._expand(forest, logits, slots, prices)
            may_deepen = (max_depths[forest.tip_rows] > forest.depth) & (forest.nodes_left[forest.tip_rows] > 0)
            forest.keep_tips(is_confident & may_deepen)
            self._keep_paying_tips(forest, history.lengths[slots], prices)
            if not len(forest.tip_rows):
                return forest
            logits = self._forward_tips(history, slots, forest)

    def _expand(self, forest: Forest, logits: torch.Tensor, slots: np.ndarray, prices: DraftPrices) -> np.ndarray:
        """Give the tips their children, and return whether each child is confident enough to go on."""
        top = logits.topk(min(_CANDIDATES, logits.shape[1]))
        confidences = top.values.float().softmax(1).nan_to_num(0).cpu().numpy()[:, :_MAX_BRANCHES]
        tokens = self._target_ids(top.indices.cpu().numpy()[:, :_MAX_BRANCHES])
        if prices.sample_like_target:
            # With the target's own random numbers, the two models mostly draw the same token. It takes the first rank.
            paths = forest.nodes.tokens[forest.tip_paths]
            drawn = prices.sample_like_target(self._target_logits(logits), slots[forest.tip_rows], paths)
            drawn = np.where(drawn < 0, tokens[:, 0], drawn)[:, None]
            tokens = np.where(tokens == drawn, tokens[:, :1], tokens)
            tokens[:, :1] = drawn
        is_fork = np.arange(confidences.shape[1]) > 0
        bins = np.minimum(confidences * _BINS, _BINS - 1).astype(np.int64)
        kinds = bins + _BINS * (is_fork + 2 * (forest.depth > 0))
        hit_rates = self._guesses.hit_rates[kinds]
        self._first_child_rate += 0.05 * (hit_rates[:, 0].mean() - self._first_child_rate)
        chosen = forest.expand(tokens, kinds, hit_rates, ~is_fork | (confidences > self._settings.p_split))
        return confidences.ravel()[chosen] >= self._settings.p_min

    def _keep_paying_tips(self, forest: Forest, lengths: np.ndarray, prices: DraftPrices) -> None:
        """Keep the tips whose first child should gain more than it costs, if together they pay for another pass."""
        if prices.second_price and forest.depth >= self._settings.n_min:
            child_probs = forest.tip_probs * self._first_child_rate
            rows = forest.tip_rows
            keys = lengths[rows] / np.bincount(rows)[rows]  # a row's tips read its keys together
            gains = child_probs - prices.token_price - prices.second_price * (self.cost.token + self.cost.key * keys)
            pass_pays = gains[gains > 0].sum() > prices.second_price * self.cost.fixed
            forest.keep_tips((gains > 0) & pass_pays)

    def _forward_tips(self, history: History, slots: np.ndarray, forest: Forest) -> torch.Tensor:
        plan = forest.plan_pass()
        slots = slots[plan.rows]
        known = history.lengths[slots] - self.position_lag
        tokens = forest.nodes.tokens[plan.nodes]
        positions = np.repeat(known, plan.counts) + plan.depths - 1
        cached = known + plan.cached_depths
        step = step_of(tokens, plan.counts, cached, self._pages.row_pages(slots), plan.tips, positions)
        return self._tip_logits(step, forest.nodes.parent_samples[plan.nodes])

    def _store_guesses(self, slots: np.ndarray, forest: Forest) -> None:
        order, depths = forest.depth_first()
        counts = self.max_nodes - forest.nodes_left
        at = (np.repeat(slots, counts), runs(0, counts))
        self._guesses.counts[slots] = counts
        self._guesses.tokens[at] = forest.nodes.tokens[order]
        self._guesses.depths[at] = depths
        self._guesses.kinds[at] = forest.nodes.kinds[order]
        self._record_cached(slots, np.where(forest.cached < 0, -1, forest.nodes.tokens[forest.cached]))
