"""What the strategies with a model share: growing each row's tree, one pass for each depth."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch

from ...config.speculation import Settled
from ...model.step import PAGE, Step, chain_step, runs, step_of
from ..lookup.guesses import new_guesses, offer, score
from ..protocol import NO_LEVEL, DraftPrices, Drafts, History, Pass
from .forest import Forest
from .pages import Pages

_CANDIDATES, _MOST_BRANCHES = 10, 8  # a token's confidence is its share among the candidates
_BINS = 10
# A kind is a bin of confidence, for a first choice or a fork, next to the root or deeper.
_PRIORS = np.tile((np.arange(_BINS) + 0.5) / _BINS, 4) * 0.9
_HOST_SECONDS = 3e-4  # of our own work for a pass


class PassCost(NamedTuple):
    """In seconds."""

    fixed: float
    token: float

    @classmethod
    def measure(cls, forward: Callable[[Step], torch.Tensor], max_context: int) -> "PassCost":
        """This writes over the first page of the KV cache."""
        most = min(PAGE, max_context)
        best = dict.fromkeys((1, most), np.inf)
        for tokens in [*best] * 3:
            step, started = chain_step([[0] * tokens], [0], np.zeros((1, 1), np.int32)), time.perf_counter()
            forward(step).topk(1).indices.cpu()
            best[tokens] = min(best[tokens], time.perf_counter() - started)
        token = max(0.0, best[most] - best[1]) / max(1, most - 1)
        return cls(max(0.0, best[1] - token) + _HOST_SECONDS, token)


class TreeDrafter(ABC):
    """A branch takes its model's best token, and ends after one with a confidence below `p_min`."""

    lag = 0  # how far the model's positions lie behind the target's

    def __init__(self, settings: Settled, slots: int, pages: Pages, cost: PassCost) -> None:
        self.most_nodes, self.cost, self.passes = settings.n_max, cost, 0
        self._settings, self._pages = settings, pages
        self._guesses = new_guesses(slots, self.most_nodes, _PRIORS, NO_LEVEL)
        self._first_rate = 0.6  # the recent chance of a node's first child

    @abstractmethod
    def reach(self, history: History, slots: np.ndarray) -> np.ndarray:
        """How deep the model can draft for each row now."""

    @abstractmethod
    def backlog(self, history: History, slots: np.ndarray) -> np.ndarray:
        """The tokens that it must compute for each row's first guess."""

    @abstractmethod
    def _root_logits(self, history: History, slots: np.ndarray) -> torch.Tensor: ...

    @abstractmethod
    def _tip_logits(self, step: Step, sources: np.ndarray) -> torch.Tensor:
        """`sources` has the sample that proposed each token, counted over the passes since the roots'."""

    def _target_ids(self, ids: np.ndarray) -> np.ndarray:
        return ids

    def _target_logits(self, logits: torch.Tensor) -> torch.Tensor:
        return logits

    def _note_cached(self, slots: np.ndarray, tokens: np.ndarray) -> None:  # noqa: B027
        """These draft tokens [rows, depths], -1 for none, now lie in the cache after each row's known ones."""

    def begin(self, history: History, slots: np.ndarray) -> None:
        self._pages.begin(history, slots)

    def draft(
        self, history: History, slots: np.ndarray, depths: np.ndarray, terms: DraftPrices, drafts: Drafts
    ) -> None:
        self._guesses.counts[slots] = 0
        reach = np.minimum(np.minimum(depths, self.reach(history, slots)), self.most_nodes)
        rows = np.flatnonzero(reach > 0)
        rows = rows[self._pages.reserve(slots[rows], history.lengths[slots[rows]] + self.most_nodes, slots)]
        if len(rows):
            with torch.inference_mode(), suppress(torch.OutOfMemoryError):  # the rows then go without
                self._note(slots[rows], self._grow(history, slots[rows], reach[rows], terms))
        offer(self._guesses, slots, depths, self._settings.n_min, drafts)

    def observe(self, history: History, slots: np.ndarray, added: np.ndarray, target: Pass | None) -> None:
        score(self._guesses, history, slots, added)

    def _grow(self, history: History, slots: np.ndarray, reach: np.ndarray, terms: DraftPrices) -> Forest:
        forest, logits = Forest(len(slots), self.most_nodes), self._root_logits(history, slots)
        while True:
            self.passes += 1
            is_sure = self._sprout(forest, logits, slots, terms)
            forest.keep_tips(is_sure & (reach[forest.tip_rows] > forest.depth) & (forest.room[forest.tip_rows] > 0))
            self._keep_paying_tips(forest, terms)
            if not len(forest.tip_rows):
                return forest
            layout = forest.lay_out()
            own, known = slots[layout.rows], history.lengths[slots[layout.rows]] - self.lag
            positions = np.repeat(known, layout.counts) + layout.depths - 1
            tokens, cached = forest.nodes.tokens[layout.nodes], known + layout.trunks
            step = step_of(tokens, layout.counts, cached, self._pages.of(own), layout.tips, positions)
            logits = self._tip_logits(step, forest.nodes.sources[layout.nodes])

    def _sprout(self, forest: Forest, logits: torch.Tensor, slots: np.ndarray, terms: DraftPrices) -> np.ndarray:
        """Returns whether each new tip may go on."""
        top = logits.topk(min(_CANDIDATES, logits.shape[1]))
        shares = top.values.float().softmax(1).nan_to_num(0).cpu().numpy()[:, :_MOST_BRANCHES]
        tokens = self._target_ids(top.indices.cpu().numpy()[:, :_MOST_BRANCHES])
        if terms.sample_like_target:
            # With the target's own random numbers, the two mostly draw alike. That token takes the first rank.
            paths = forest.nodes.tokens[forest.tip_paths]
            drawn = terms.sample_like_target(self._target_logits(logits), slots[forest.tip_rows], paths)
            drawn = np.where(drawn < 0, tokens[:, 0], drawn)[:, None]
            tokens = np.where(tokens == drawn, tokens[:, :1], tokens)
            tokens[:, :1] = drawn
        is_fork = np.arange(shares.shape[1]) > 0
        kinds = np.minimum(shares * _BINS, _BINS - 1).astype(np.int64) + _BINS * (is_fork + 2 * (forest.depth > 0))
        rates = self._guesses.rates[kinds]
        self._first_rate += 0.05 * (rates[:, 0].mean() - self._first_rate)
        chosen = forest.sprout(tokens, kinds, rates, ~is_fork | (shares > self._settings.p_split))
        return shares.ravel()[chosen] >= self._settings.p_min

    def _keep_paying_tips(self, forest: Forest, terms: DraftPrices) -> None:
        if terms.second_price and forest.depth >= self._settings.n_min:
            gains = forest.tip_chances * self._first_rate - terms.token_price - terms.second_price * self.cost.token
            forest.keep_tips((gains > 0) & (gains[gains > 0].sum() > terms.second_price * self.cost.fixed))

    def _note(self, slots: np.ndarray, forest: Forest) -> None:
        guesses, nodes, (order, depths) = self._guesses, forest.nodes, forest.depth_first()
        guesses.counts[slots] = counts = self.most_nodes - forest.room
        at = np.repeat(slots, counts), runs(0, counts)
        guesses.tokens[at], guesses.depths[at], guesses.kinds[at] = nodes.tokens[order], depths, nodes.kinds[order]
        self._note_cached(slots, np.where(forest.cached < 0, -1, nodes.tokens[forest.cached]))
