"""A packed model together with its KV cache."""

from collections.abc import Sequence

import numpy as np
import torch

from .kv import KVCache
from .packed import PackedModel
from .step import Step, chain_step, pages_for


class Runner:
    def __init__(self, model: PackedModel, pages: int) -> None:
        self._model = model
        self._cache = KVCache(model.shape, pages)
        self.pages = pages

    def forward(self, step: Step) -> torch.Tensor:
        return self._model.forward(self._cache, step)

    def copy_pages(self, sources: np.ndarray, targets: np.ndarray) -> None:
        self._cache.copy_pages(sources, targets)

    def store_prefix(self, prefix: Sequence[int], pass_tokens: int) -> None:
        """Compute `prefix` into the first pages."""
        pages = np.arange(pages_for(len(prefix)))[None]
        for start in range(0, len(prefix), pass_tokens):
            step = chain_step([prefix[start : start + pass_tokens]], [start], pages)
            self.forward(step._replace(sampled=step.sampled[:0]))
