"""Routes a stock model's attention calls to ours."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from transformers import AttentionInterface

from .attention import Attention, Backend, Scoring
from .kv_cache import KVCache, KVShape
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


_NAME = "redraft_paged"


class Unpackable(Exception):
    """The model asks something of attention that we don't provide."""


def install(model: Any) -> None:
    """From now on the model must be called with `paged=` an Attention."""
    AttentionInterface.register(_NAME, _attend)
    # It reads the tokens on the host, which a CUDA graph can't, to warn of padding that we never have.
    model.base_model.warn_if_padding_and_no_attention_mask = lambda *_: None
    model.set_attn_implementation({"text_config": _NAME} if hasattr(model.config, "text_config") else _NAME)


def _attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    *,
    paged: Attention | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    if paged is None:
        raise Unpackable("its layers don't pass our plan on to attention")
    if options.get("s_aux") is not None:
        raise Unpackable("attention sinks are not supported")
    window = options["sliding_window"] if "sliding_window" in options else _configured_window(module)
    scoring = Scoring(options.get("scaling") or query.shape[-1] ** -0.5, window or 0, options.get("softcap") or 0.0)
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    return paged.attend(module.layer_idx, query, key, value, scoring)[None], None


def _configured_window(module: Any) -> int | None:
    """Some models put their window only into the mask, which we don't receive."""
    layer_types = getattr(module.config, "layer_types", None)
    if layer_types and layer_types[module.layer_idx] != "sliding_attention":
        return None
    return getattr(module.config, "sliding_window", None)
