"""A head's arithmetic, but for attention. Drafting runs it on the device's kernels, and training on plain torch.

Entry t of a row pairs the state of position t with token t + 1, and predicts token t + 2.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from ..kernels import Kernels
from .design import Design, Layer


class Entries(NamedTuple):
    inputs: torch.Tensor  # [entries, 2 * width] what attention projects
    residual: torch.Tensor  # [entries, width]
    cos: torch.Tensor  # [entries, head_dim]
    sin: torch.Tensor

    def take(self, at: torch.Tensor | slice) -> "Entries":
        return Entries(*(tensor[at] for tensor in self))


def rotary_of(layer: Layer) -> torch.nn.Module:
    """Of one attention head, since LlamaConfig refuses a width that the heads don't divide."""
    config = LlamaConfig(
        hidden_size=layer.head_dim,
        num_attention_heads=1,
        max_position_embeddings=layer.max_position_embeddings,
        rope_parameters=dict(layer.rope_parameters),
    )
    return LlamaRotaryEmbedding(config)


class HeadLayer:
    def __init__(
        self, design: Design, weights: Mapping[str, torch.Tensor], embedding: torch.Tensor, kernels: Kernels
    ) -> None:
        def joined(*names: str) -> torch.nn.Module:
            return kernels.linear(
                torch.cat([weights[name] for name in names]) if names[1:] else weights[names[0]], None
            )

        self._design, self._embedding, self._elementwise = design, embedding, kernels.elementwise
        self._norms = {name: weight for name, weight in weights.items() if name.endswith("norm")}
        self._rotary = rotary_of(design.layer).to(embedding.device)
        self._query, self._key_value = joined("self_attn.q_proj"), joined("self_attn.k_proj", "self_attn.v_proj")
        self._out, self._down = joined("self_attn.o_proj"), joined("mlp.down_proj")
        self._gate_up, self._scores = joined("mlp.gate_proj", "mlp.up_proj"), joined("lm_head")
        self.fuse = joined("fc")  # from the target's features to a state
        self.scale = design.scale

    def enter(self, states: torch.Tensor, tokens: torch.Tensor, positions: torch.Tensor) -> Entries:
        embedded = self._embedding[tokens.clamp_max(len(self._embedding) - 1)].to(states.dtype)
        normed = self._norm(states, "hidden_norm")
        cos, sin = self._rotary(states, positions[None])
        inputs = torch.cat([self._norm(embedded, "input_layernorm"), normed], 1)
        return Entries(inputs, normed if self._design.norm_before_residual else states, cos[0], sin[0])

    def queries(self, entries: Entries) -> torch.Tensor:
        return self._elementwise.rotate(self._heads(self._query(entries.inputs)), entries.cos, entries.sin)

    def keys_and_values(self, entries: Entries) -> tuple[torch.Tensor, torch.Tensor]:
        keys, values = self._heads(self._key_value(entries.inputs)).chunk(2, 1)
        return self._elementwise.rotate(keys, entries.cos, entries.sin), values

    def finish(self, attended: torch.Tensor, residual: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The states for the next depth, and the logits over the draft vocabulary."""
        hidden = self._out(attended.flatten(1)) + residual
        inner = self._elementwise.gated_silu(self._gate_up(self._norm(hidden, "post_attention_layernorm")))
        hidden = self._down(inner) + hidden
        normed = self._norm(hidden, "norm")
        return normed if self._design.feeds_back_normed else hidden, self._scores(normed)

    def _norm(self, hidden: torch.Tensor, name: str) -> torch.Tensor:
        return self._elementwise.rms_norm(hidden, self._norms[name], self._design.layer.rms_norm_eps)

    def _heads(self, projected: torch.Tensor) -> torch.Tensor:
        return projected.unflatten(1, (-1, self._design.layer.head_dim))
