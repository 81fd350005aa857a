"""A leaner stand-in for the decoder layer of Llama and its close relatives."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from transformers.pytorch_utils import Conv1D

from .attention import Attention, Backend, ReferenceAttention, Scoring


class Elementwise(NamedTuple):
    rms_norm: Callable[[torch.Tensor, torch.Tensor, float], torch.Tensor]
    rotate: Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
    gated_silu: Callable[[torch.Tensor], torch.Tensor]


def rms_norm(hidden: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
    # The weight comes after the rounding, as in the stock layer.
    return weight * F.rms_norm(hidden, weight.shape, None, epsilon)


def rotate(heads: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """Rotary embedding of [tokens, heads, head_dim], with `cos` and `sin` [tokens, head_dim]."""
    first, second = heads.chunk(2, -1)
    return heads * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]


def gated_silu(gate_and_up: torch.Tensor) -> torch.Tensor:
    gate, up = gate_and_up.chunk(2, -1)
    return F.silu(gate) * up


PLAIN = Elementwise(rms_norm, rotate, gated_silu)


# Makes a layer from its weight [outputs, inputs] and bias.
LinearMaker = Callable[[torch.Tensor, torch.Tensor | None], nn.Module]


class PlainLinear(nn.Module):
    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        super().__init__()
        self.weight, self.bias = weight, bias

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return nn.functional.linear(inputs, self.weight, self.bias)


def replace_linears(model: Any, make: LinearMaker) -> None:
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if type(child) is nn.Linear:
                setattr(parent, name, make(child.weight.data, child.bias))
            elif type(child) is Conv1D:
                setattr(parent, name, make(child.weight.data.T, child.bias))


_LAYER_CLASSES = {"LlamaDecoderLayer", "MistralDecoderLayer", "Qwen2DecoderLayer", "Qwen3DecoderLayer"}


class Kernels(NamedTuple):
    attention: Backend = ReferenceAttention
    elementwise: Elementwise = PLAIN
    linear: LinearMaker = PlainLinear
    new_recorder: Callable[[], Any] | None = None  # for steps of fixed shapes, which need this attention


def can_fuse(model: Any) -> bool:
    layers = getattr(model.base_model, "layers", [None])
    return (
        type(layers[0]).__name__ in _LAYER_CLASSES
        and type(layers[0]).__module__.startswith("transformers.models.")
        and model.config.hidden_act == "silu"
    )


def fuse_layers(model: Any, scorings: Sequence[Scoring], kernels: Kernels) -> None:
    """From now on the model must be called with `kept_tokens=`, and returns logits for those alone."""
    layers = model.base_model.layers
    for index, scoring in enumerate(scorings):
        layers[index] = FusedLayer(layers[index], scoring, kernels, is_last=index == len(scorings) - 1)


class FusedLayer(nn.Module):
    """Joins the q, k, v and the gate, up projections. The last layer finishes only the tokens that are sampled."""

    def __init__(self, stock: Any, scoring: Scoring, kernels: Kernels, *, is_last: bool) -> None:
        super().__init__()

        def joined(*linears: nn.Linear) -> nn.Module:
            bias = None if linears[0].bias is None else torch.cat([linear.bias for linear in linears])
            return kernels.linear(torch.cat([linear.weight for linear in linears]), bias)

        attention, mlp = stock.self_attn, stock.mlp
        self._projections = (
            joined(attention.q_proj, attention.k_proj, attention.v_proj),
            joined(attention.o_proj),
            joined(mlp.gate_proj, mlp.up_proj),
            joined(mlp.down_proj),
        )
        self._norms = stock.input_layernorm.weight.data, stock.post_attention_layernorm.weight.data
        self._head_norms = (
            (attention.q_norm.weight.data, attention.k_norm.weight.data) if hasattr(attention, "q_norm") else None
        )
        self._elementwise = kernels.elementwise
        self._epsilon = float(stock.input_layernorm.variance_epsilon)
        self._head_dim = attention.head_dim
        self._heads = attention.q_proj.out_features // attention.head_dim
        self._kv_heads = attention.k_proj.out_features // attention.head_dim
        self._index, self._scoring, self._is_last = attention.layer_idx, scoring, is_last
        self.attention_type = getattr(stock, "attention_type", None)  # some models pick a layer's mask by this

    def forward(
        self,
        hidden_states: torch.Tensor,
        *,
        position_embeddings: tuple[torch.Tensor, torch.Tensor],
        paged: Attention,
        kept_tokens: torch.Tensor,
        **unused: Any,
    ) -> torch.Tensor:
        qkv, out, gate_up, down = (projection.forward for projection in self._projections)
        rms_norm, _, gated_silu = self._elementwise
        hidden = hidden_states[0]  # [tokens, width]
        query, key, value = self._split(qkv(rms_norm(hidden, self._norms[0], self._epsilon)), *position_embeddings)
        attended = paged.attend(self._index, query, key, value, self._scoring).flatten(1)
        if self._is_last:
            hidden, attended = hidden[kept_tokens], attended[kept_tokens]
        hidden = out(attended).add_(hidden)
        return down(gated_silu(gate_up(rms_norm(hidden, self._norms[1], self._epsilon)))).add_(hidden)[None]

    def _split(
        self, qkv: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        rms_norm, rotate, _ = self._elementwise
        heads, turned = qkv.view(len(qkv), -1, self._head_dim), self._heads + self._kv_heads
        both, value = heads[:, :turned], heads[:, turned:]
        if self._head_norms:
            query = rms_norm(both[:, : self._heads], self._head_norms[0], self._epsilon)
            both = torch.cat([query, rms_norm(both[:, self._heads :], self._head_norms[1], self._epsilon)], 1)
        both = rotate(both, cos[0], sin[0])
        return both[:, : self._heads], both[:, self._heads :], value
