"""`draft`: classic speculative decoding, in which a smaller model with the same tokenizer proposes the tokens."""

import numpy as np
import torch

from ...config.sections import Model
from ...config.speculation import StrategySettings
from ...errors import JobError
from ...model.assembly import assemble
from ...model.compatibility import draft_incompatibility
from ...model.loading import Checkpoint
from ...model.packed import PackedModel
from ...model.runner import ModelRunner
from ...model.slow_paths import SlowPaths
from ...model.step import Step, StepLimits, pages_for, runs, step_of
from ..protocol import DraftLimits, History, Resources, TargetPass
from .cost import PassCost
from .pages import MIN_PAGES, DraftPages
from .trees import TreeDrafter

_MIN_SAMPLES = 64  # that its CUDA graphs have room for


class StandaloneModel:
    """A `DraftModel` that is a whole language model. Its vocabulary may differ from the target's in its padding."""

    def __init__(self, source: Model, target: Checkpoint) -> None:
        self._checkpoint = Checkpoint(source)
        if reason := draft_incompatibility(self._checkpoint.info, target.info):
            raise JobError(reason)
        self.parameters = self._checkpoint.count_parameters()
        self.page_bytes = self.state_bytes = 0
        self.kernel_names: dict[str, str] = {}

    def load(self, target: PackedModel, slow_paths: SlowPaths) -> None:
        self._model = assemble(self._checkpoint, target.shape.device, slow_paths)
        self._slow_paths = slow_paths
        self._target_vocabulary = target.vocabulary
        self.page_bytes = self._model.shape.page_bytes

    def allocate(self, limits: DraftLimits) -> None:
        self.max_context = min(self._checkpoint.max_context, limits.max_context)
        self.pass_tokens = limits.pass_tokens
        self.prefix = np.array(limits.prefix[: self.max_context], np.int32)
        self.runner = ModelRunner(self._model, max(limits.pages, pages_for(len(self.prefix)) + MIN_PAGES))
        step_limits = StepLimits(limits.rows, limits.pass_tokens, max(2 * limits.rows, _MIN_SAMPLES), self.max_context)
        self.runner.record_graphs(step_limits, self._slow_paths)
        self.kernel_names = self.runner.kernel_names
        self.cost = PassCost.measure(self.forward, limits.rows, self.runner.pages, self.max_context)
        if len(self.prefix):
            self.runner.prefill(self._clamp(self.prefix).tolist(), limits.pass_tokens)

    def forward(self, step: Step) -> torch.Tensor:
        logits = self.runner.forward(step._replace(tokens=self._clamp(step.tokens)))
        return logits[:, : self._target_vocabulary]

    def _clamp(self, tokens: np.ndarray) -> np.ndarray:
        return np.minimum(tokens, self._model.vocabulary - 1)


class StandaloneDrafter(TreeDrafter):
    """Computes a row's known tokens only once it is asked to draft for that row."""

    model_class = StandaloneModel

    def __init__(self, settings: StrategySettings, resources: Resources) -> None:
        model: StandaloneModel = resources.draft_model
        max_length = model.max_context + settings.n_max
        pages = DraftPages(resources.slots, model.runner.pages, max_length, model.prefix.tolist())
        super().__init__(settings, resources.slots, pages, model.cost)
        self._model = model
        self._cached_drafts = np.full((resources.slots, self.max_nodes), -1)

    def observe(self, history: History, slots: np.ndarray, added: np.ndarray, target: TargetPass | None) -> None:
        """Cached draft tokens that turned out right count as computed."""
        super().observe(history, slots, added, target)
        drafted = self._guesses.counts[slots] > 0
        slots = slots[drafted]
        offsets = np.arange(self.max_nodes)
        positions = np.minimum(self._pages.computed[slots, None] + offsets, history.tokens.shape[1] - 1)
        is_written = offsets < added[drafted, None]
        is_right = is_written & (history.tokens[slots[:, None], positions] == self._cached_drafts[slots])
        self._pages.computed[slots] += is_right.cumprod(1).sum(1)

    def max_depths(self, history: History, slots: np.ndarray) -> np.ndarray:
        return self._model.max_context + 1 - history.lengths[slots]

    def uncomputed_tokens(self, history: History, slots: np.ndarray) -> np.ndarray:
        return np.maximum(history.lengths[slots] - self._pages.computed[slots], 1)

    def _root_logits(self, history: History, slots: np.ndarray) -> torch.Tensor:
        computed = self._pages.computed
        lengths = history.lengths[slots]
        computed[slots] = np.minimum(computed[slots], lengths - 1)
        # Chunked prefill, until all that is left fits into one pass.
        while (lengths - computed[slots]).sum() > max(self._model.pass_tokens, len(slots)):
            behind = lengths - computed[slots] - 1
            chunks = np.diff(np.minimum(np.cumsum(behind), self._model.pass_tokens), prepend=0)
            self._prefill(history, slots[chunks > 0], chunks[chunks > 0], wants_logits=False)
        return self._prefill(history, slots, lengths - computed[slots], wants_logits=True)

    def _prefill(self, history: History, slots: np.ndarray, counts: np.ndarray, *, wants_logits: bool) -> torch.Tensor:
        """Compute each row's next `counts` known tokens."""
        cached = self._pages.computed[slots]
        tokens = history.tokens[np.repeat(slots, counts), runs(cached, counts)]
        sampled = np.cumsum(counts) - 1 if wants_logits else np.zeros(0, np.int32)
        logits = self._model.forward(step_of(tokens, counts, cached, self._pages.row_pages(slots), sampled))
        self._pages.computed[slots] += counts
        return logits

    def _tip_logits(self, step: Step, parent_samples: np.ndarray) -> torch.Tensor:
        return self._model.forward(step)

    def _record_cached(self, slots: np.ndarray, tokens: np.ndarray) -> None:
        self._cached_drafts[slots] = tokens
