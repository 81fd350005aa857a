"""A stock transformers model, run on rows that are packed into one sequence.

Only attention looks across tokens, so only attention has to know where a row ends. A hook in transformers' attention
interface sends each layer's call to our paged attention.
"""

from typing import Any, Protocol

import numpy as np
import torch
from transformers import AttentionInterface

from .attention import Attention, Scoring
from .kv_cache import KVCache, KVShape
from .layers import Kernels
from .masks import apply_mask
from .step import Step
from .transfer import to_device

_HOOK_NAME = "redraft_paged"


class OutputLayer(Protocol):
    """Turns the final hidden states into logits. Some may be estimates, so a mask must go through it too."""

    def __call__(self, hidden: torch.Tensor) -> torch.Tensor: ...

    def apply_mask(self, logits: torch.Tensor, mask: np.ndarray) -> None: ...


class PackedModel:
    """A model that has the attention hook, and the kernels that it runs with."""

    def __init__(self, model: Any, shape: KVShape, kernels: Kernels, *, is_fused: bool = False) -> None:
        self.module = model
        self.shape = shape
        self.attention = kernels.attention
        self.new_recorder = kernels.new_recorder
        self.vocabulary: int = model.get_input_embeddings().num_embeddings
        self.kernel_names = kernels.names(is_fused=is_fused)
        self._is_fused = is_fused
        self.output_layer: OutputLayer | None = None  # in place of the model's own; only fused layers may have one

    @torch.inference_mode()
    def forward(self, cache: KVCache, step: Step) -> torch.Tensor:
        """Cache the step's tokens, and return the logits [samples, vocabulary]."""
        wanted = step.sampled if len(step.sampled) else [0]  # the layers can't take an empty tensor
        tokens, positions, sampled = (
            to_device(np.array(array, np.int64), self.shape.device) for array in (step.tokens, step.positions, wanted)
        )
        logits = self.run(tokens, positions, sampled, self.attention(cache, step))
        return logits[: len(step.sampled)]

    def apply_mask(self, logits: torch.Tensor, mask: np.ndarray) -> None:
        """As in `masks.py`, for the logits of the last forward pass."""
        if self.output_layer:
            self.output_layer.apply_mask(logits, mask)
        else:
            apply_mask(logits, mask)

    def run(
        self, tokens: torch.Tensor, positions: torch.Tensor, sampled: torch.Tensor, attention: Attention
    ) -> torch.Tensor:
        """The part of `forward` that stays on the device, so that a CUDA graph can capture it."""
        wanted = {"kept_tokens": sampled} if self._is_fused else {"logits_to_keep": sampled}
        inputs = {"input_ids": tokens[None], "position_ids": positions[None], "use_cache": False, "paged": attention}
        if self.output_layer:
            return self.output_layer(self.module.base_model(**inputs, **wanted).last_hidden_state[0])
        return self.module(**inputs, **wanted).logits[0]


class UnsupportedAttention(Exception):
    """The model needs something of attention that paged attention doesn't provide."""


def install_attention_hook(model: Any) -> None:
    """From now on, the model must be called with an `Attention` as its `paged` argument."""
    AttentionInterface.register(_HOOK_NAME, _attend)
    # This check reads the tokens on the host, which a CUDA graph can't do. Packed rows have no padding to warn of.
    model.base_model.warn_if_padding_and_no_attention_mask = lambda *_: None
    is_multimodal = hasattr(model.config, "text_config")
    model.set_attn_implementation({"text_config": _HOOK_NAME} if is_multimodal else _HOOK_NAME)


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
    """What transformers calls. The states are [1, heads, tokens, head_dim]."""
    if paged is None:
        raise UnsupportedAttention("its layers don't pass our plan on to attention")
    if options.get("s_aux") is not None:
        raise UnsupportedAttention("attention sinks are not supported")
    window = options["sliding_window"] if "sliding_window" in options else _configured_window(module)
    scoring = Scoring(
        scale=options.get("scaling") or query.shape[-1] ** -0.5,
        window=window or 0,
        softcap=options.get("softcap") or 0.0,
    )
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    return paged.attend(module.layer_idx, query, key, value, scoring)[None], None


def _configured_window(module: Any) -> int | None:
    """Some models put their sliding window only into the mask, which the hook doesn't receive."""
    layer_types = getattr(module.config, "layer_types", None)
    if layer_types and layer_types[module.layer_idx] != "sliding_attention":
        return None
    return getattr(module.config, "sliding_window", None)
