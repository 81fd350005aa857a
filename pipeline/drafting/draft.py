"""`draft`: a smaller model with the same tokenizer proposes the tokens."""

import numpy as np
import torch

from ..config.sections import Model
from ..config.speculation import Settled
from ..errors import JobError
from ..model.assembly import assemble
from ..model.compatibility import draft_incompatibility
from ..model.loading import Checkpoint
from ..model.packed import PackedModel
from ..model.runner import ModelRunner
from ..model.step import PAGE, Step, pages_for, runs, step_of
from .pages import Pages
from .protocol import LEAST_PAGES, DraftLimits, History, Pass, Resources
from .trees import PassCost, TreeDrafter


class SmallModel:
    def __init__(self, source: Model, target: Checkpoint) -> None:
        self._checkpoint = Checkpoint(source)
        if reason := draft_incompatibility(self._checkpoint.info, target.info):
            raise JobError(reason)
        self.parameters, self.page_bytes = self._checkpoint.count_parameters(), 0

    def load(self, target: PackedModel) -> None:
        self._model = assemble(self._checkpoint, target.shape.device)
        self._target_vocabulary, self.page_bytes = target.vocabulary, self._model.shape.page_bytes

    def settle(self, room: DraftLimits) -> None:
        self.max_context, self.pass_tokens = min(self._checkpoint.max_context, room.max_context), room.pass_tokens
        self.prefix = np.array(room.prefix[: self.max_context], np.int32)
        self.runner = ModelRunner(self._model, max(room.pages, pages_for(len(self.prefix)) + LEAST_PAGES))
        self.runner.record_graphs(room.rows, room.pass_tokens, max(2 * room.rows, PAGE), self.max_context)
        self.cost = PassCost.measure(self.forward, self.max_context)
        self.runner.prefill_prefix(self._known(self.prefix).tolist(), room.pass_tokens)

    def see_prefix(self, tokens: int) -> None:
        """It computes the prefix itself."""

    def forward(self, step: Step) -> torch.Tensor:
        """Vocabularies may differ in their padding."""
        return self.runner.forward(step._replace(tokens=self._known(step.tokens)))[:, : self._target_vocabulary]

    def _known(self, tokens: np.ndarray) -> np.ndarray:
        return np.minimum(tokens, self._model.vocabulary - 1)


class DraftModel(TreeDrafter):
    assistant = SmallModel

    def __init__(self, settings: Settled, resources: Resources) -> None:
        self._model: SmallModel = resources.assistant
        pages = Pages(resources.slots, self._model.runner.pages, self._model.prefix.tolist())
        super().__init__(settings, resources.slots, pages, self._model.cost)
        self._cached = np.full((resources.slots, self.most_nodes), -1)

    def reach(self, history: History, slots: np.ndarray) -> np.ndarray:
        return self._model.max_context + 1 - history.lengths[slots]

    def backlog(self, history: History, slots: np.ndarray) -> np.ndarray:
        return np.maximum(history.lengths[slots] - self._pages.filled[slots], 1)

    def observe(self, history: History, slots: np.ndarray, added: np.ndarray, target: Pass | None) -> None:
        """Draft tokens that came true stay in the cache."""
        super().observe(history, slots, added, target)
        drafted = self._guesses.counts[slots] > 0
        slots, depths = slots[drafted], np.arange(self.most_nodes)
        positions = np.minimum(self._pages.filled[slots, None] + depths, history.tokens.shape[1] - 1)
        is_right = (history.tokens[slots[:, None], positions] == self._cached[slots]) & (depths < added[drafted, None])
        self._pages.filled[slots] += is_right.cumprod(1).sum(1)

    def _root_logits(self, history: History, slots: np.ndarray) -> torch.Tensor:
        filled, lengths = self._pages.filled, history.lengths[slots]
        filled[slots] = np.minimum(filled[slots], lengths - 1)
        while (lengths - filled[slots]).sum() > max(self._model.pass_tokens, len(slots)):
            behind = lengths - filled[slots] - 1
            chunks = np.diff(np.minimum(np.cumsum(behind), self._model.pass_tokens), prepend=0)
            self._catch_up(history, slots[chunks > 0], chunks[chunks > 0], samples=False)
        return self._catch_up(history, slots, lengths - filled[slots], samples=True)

    def _catch_up(self, history: History, slots: np.ndarray, counts: np.ndarray, *, samples: bool) -> torch.Tensor:
        cached = self._pages.filled[slots]
        tokens = history.tokens[np.repeat(slots, counts), runs(cached, counts)]
        sampled = np.cumsum(counts if samples else counts[:0]) - 1
        logits = self._model.forward(step_of(tokens, counts, cached, self._pages.of(slots), sampled))
        self._pages.filled[slots] += counts
        return logits

    def _tip_logits(self, step: Step, sources: np.ndarray) -> torch.Tensor:
        return self._model.forward(step)

    def _note_cached(self, slots: np.ndarray, tokens: np.ndarray) -> None:
        self._cached[slots] = tokens
