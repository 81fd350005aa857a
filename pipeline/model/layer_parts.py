"""Reads the decoder layers of Llama and its relatives into one form, from which the fused layers are built."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

_Linear = TypeVar("_Linear")
_FAMILIES = {"Llama", "Mistral", "Qwen2", "Qwen3", "Granite", "GraniteMoeHybrid", "Gemma3"}


class LayerSizes(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    inner: int  # of the MLP


class LayerParts(NamedTuple):
    """A layer has two halves, attention and a gated MLP. Each norms its input, and adds its output to that input."""

    number: int  # in the model
    sizes: LayerSizes
    projections: list[list[nn.Linear]]  # q, k and v; the attention's output; gate and up; down
    input_norms: list[torch.Tensor]  # the weights of an RMS norm for each half
    output_norms: list[torch.Tensor]  # the same, or none
    head_norm: torch.Tensor | None  # [heads + kv_heads, head_dim] for the queries and keys
    epsilon: float
    activation: str
    residual_scale: float  # of each half's output

    def joined_projections(self, make: Callable[[torch.Tensor, torch.Tensor | None], _Linear]) -> list[_Linear]:
        """Four linear layers, since projections of the same input are one matrix product."""

        def joined(linears: list[nn.Linear]) -> _Linear:
            if len(linears) == 1:
                return make(linears[0].weight.data, linears[0].bias)
            bias = None if linears[0].bias is None else torch.cat([linear.bias for linear in linears])
            return make(torch.cat([linear.weight for linear in linears]), bias)

        return [joined(linears) for linears in self.projections]


def can_fuse(model: Any) -> bool:
    """Whether `parts_of` describes the model's layers."""
    layer = getattr(model.base_model, "layers", [None])[0]
    return (
        _family(layer) in _FAMILIES
        and type(layer).__module__.startswith("transformers.models.")
        and not getattr(layer, "has_experts", False)
        and model.base_model.rotary_emb is not None
    )


def parts_of(layer: Any) -> LayerParts:
    attention = layer.self_attn
    config = attention.config
    is_gemma = _family(layer) == "Gemma3"

    def weights(*norms: Any) -> list[torch.Tensor]:
        return [1 + norm.weight.data if is_gemma else norm.weight.data for norm in norms]

    if _family(layer) == "GraniteMoeHybrid":
        gate_up, down = [layer.shared_mlp.input_linear], layer.shared_mlp.output_linear
    else:
        gate_up, down = [layer.mlp.gate_proj, layer.mlp.up_proj], layer.mlp.down_proj
    heads, kv_heads = (linear.out_features // attention.head_dim for linear in (attention.q_proj, attention.k_proj))
    head_norm = None
    if hasattr(attention, "q_norm"):
        head_norm = torch.stack(weights(*[attention.q_norm] * heads, *[attention.k_norm] * kv_heads))
    before_mlp = layer.pre_feedforward_layernorm if is_gemma else layer.post_attention_layernorm
    return LayerParts(
        number=attention.layer_idx,
        sizes=LayerSizes(heads, kv_heads, attention.head_dim, down.in_features),
        projections=[[attention.q_proj, attention.k_proj, attention.v_proj], [attention.o_proj], gate_up, [down]],
        input_norms=weights(layer.input_layernorm, before_mlp),
        output_norms=weights(layer.post_attention_layernorm, layer.post_feedforward_layernorm) if is_gemma else [],
        head_norm=head_norm,
        epsilon=float(config.rms_norm_eps),
        activation=config.hidden_activation if is_gemma else config.hidden_act,
        residual_scale=float(getattr(layer, "residual_multiplier", 1)),
    )


def _family(layer: Any) -> str:
    return type(layer).__name__.removesuffix("DecoderLayer")
