"""The model runner: the engine gives it a step, and gets logits back."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch

from ..errors import brief
from .checks import check_replay
from .kv_cache import KVCache
from .packed import PackedModel
from .slow_paths import SlowPaths
from .step import Step, StepLimits, chain_step, pages_for


class ModelRunner:
    """A packed model with its KV cache and, on a GPU, its CUDA graphs."""

    def __init__(self, model: PackedModel, pages: int) -> None:
        self._model = model
        self._cache = KVCache(model.shape, pages)
        self._forward: Callable[[Step], torch.Tensor] = partial(model.forward, self._cache)
        self.pages = pages
        self.graph_sizes: list[tuple[int, int]] = []  # tokens and samples; a step is padded to the first that it fits

    @property
    def replays_graphs(self) -> bool:
        return bool(self.graph_sizes)

    @property
    def kernel_names(self) -> dict[str, str]:
        return self._model.kernel_names | {"graphs": "cuda" if self.replays_graphs else "none"}

    def record_graphs(self, limits: StepLimits, slow_paths: SlowPaths) -> None:
        """Capture CUDA graphs for steps within `limits`, where the device can. This overwrites the KV cache."""
        if self._model.new_recorder is None:
            return
        from .gpu.graphs import GraphRunner  # imports Triton

        try:
            graphs = GraphRunner(self._model, self._cache, limits, self._model.new_recorder())
            check_replay(graphs.forward, self._forward, self._model, limits, self.pages)
        except Exception as error:  # even when out of memory, since the model may still fit without graphs
            problem = f"CUDA graphs failed their check ({brief(error)})."
            slow_paths.take(problem, fix=_graphs_fix(error), instead="without them")
            return
        self._forward = graphs.forward
        self.graph_sizes = graphs.sizes

    def forward(self, step: Step) -> torch.Tensor:
        """Cache the step's tokens. The logits [samples, vocabulary] are valid until the next call."""
        return self._forward(step)

    def copy_pages(self, sources: np.ndarray, targets: np.ndarray) -> None:
        self._cache.copy_pages(sources, targets)

    def prefill(self, tokens: Sequence[int], pass_tokens: int) -> torch.Tensor:
        """Compute one row into the first pages, and return the logits [1, vocabulary] after its last token."""
        pages = np.arange(pages_for(len(tokens)))[None]
        for start in range(0, len(tokens), pass_tokens):
            step = chain_step([tokens[start : start + pass_tokens]], [start], pages)
            logits = self.forward(step._replace(sampled=step.sampled[-1:]))
        return logits


def _graphs_fix(error: Exception) -> str | None:
    if isinstance(error, torch.OutOfMemoryError):
        return "Lower workers.kv_cache_mb or workers.batch_size to leave them room."
    if "synchronizing" in str(error):
        return "This model reads values on the host during a step, so it can't have them."
    return None
