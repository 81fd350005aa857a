"""The forward pass over packed rows."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from .attention import Attention, Backend
from .kv import KVCache, KVShape
from .step import Step
from .transfer import to_device


class PackedModel:
    def __init__(
        self,
        model: Any,
        shape: KVShape,
        backend: Backend,
        *,
        trims_last_layer: bool = False,
        new_recorder: Callable[[], Any] | None = None,
    ) -> None:
        self.module = model
        self.shape = shape
        self.backend = backend
        self.new_recorder = new_recorder
        self.vocabulary: int = model.get_input_embeddings().num_embeddings
        self._trims_last_layer = trims_last_layer

    @torch.inference_mode()
    def forward(self, cache: KVCache, step: Step) -> torch.Tensor:
        """Cache the step's tokens, and return the logits [samples, vocabulary]."""
        tokens, positions, sampled = (
            to_device(np.array(array, np.int64), self.shape.device)
            for array in (step.tokens, step.positions, step.sampled if len(step.sampled) else [0])
        )
        return self.run(tokens, positions, sampled, self.backend(cache, step))[: len(step.sampled)]

    def run(
        self, tokens: torch.Tensor, positions: torch.Tensor, sampled: torch.Tensor, attention: Attention
    ) -> torch.Tensor:
        wanted = {"kept_tokens": sampled} if self._trims_last_layer else {"logits_to_keep": sampled}
        output = self.module(
            input_ids=tokens[None], position_ids=positions[None], use_cache=False, paged=attention, **wanted
        )
        return output.logits[0]
