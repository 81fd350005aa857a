"""Faster replacements for a stock model's layers, and the plain torch versions of the kernels that they call."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from transformers.pytorch_utils import Conv1D

from .attention import Attention, AttentionFactory, ReferenceAttention, Scoring
from .layer_parts import LayerParts

# Makes a linear layer from its weight [outputs, inputs] and bias. It may repack the weight for the device.
LinearMaker = Callable[[torch.Tensor, torch.Tensor | None], nn.Module]


class HeadNorm(NamedTuple):
    """An RMS norm of each attention head, as in Qwen3."""

    weight: torch.Tensor  # [heads, head_dim]
    epsilon: float


class Elementwise(NamedTuple):
    """The parts of a Llama-style layer other than attention and matrix products. The plain ones below define them."""

    rms_norm: Callable[[torch.Tensor, torch.Tensor, float], torch.Tensor]
    rotate: Callable[..., torch.Tensor]
    gated_silu: Callable[[torch.Tensor], torch.Tensor]
    add_linear: Callable[[torch.Tensor, nn.Module, torch.Tensor], torch.Tensor]


def rms_norm(hidden: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
    # The weight is applied after rounding to the model's dtype, as in the stock layer.
    return weight * F.rms_norm(hidden, weight.shape[-1:], None, epsilon)


def rotate(heads: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, norm: HeadNorm | None = None) -> torch.Tensor:
    """Rotary embedding of [tokens, heads, head_dim] after their `norm`, with `cos` and `sin` [tokens, head_dim]."""
    if norm:
        heads = rms_norm(heads, *norm)
    first, second = heads.chunk(2, -1)
    return heads * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]


def gated_silu(gate_and_up: torch.Tensor) -> torch.Tensor:
    gate, up = gate_and_up.chunk(2, -1)
    return F.silu(gate) * up


def add_linear(residual: torch.Tensor, linear: nn.Module, inputs: torch.Tensor) -> torch.Tensor:
    """`residual + linear(inputs)`. Other versions may write it over `residual`."""
    return linear.forward(inputs).add_(residual)


PLAIN = Elementwise(rms_norm, rotate, gated_silu, add_linear)


class PlainLinear(nn.Module):
    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        super().__init__()
        self.weight = weight
        self.bias = bias

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return nn.functional.linear(inputs, self.weight, self.bias)


def replace_linears(model: Any, make: LinearMaker) -> None:
    """Replace each stock linear layer in place. GPT-2's `Conv1D` is one too, with its weight transposed."""
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if type(child) is nn.Linear:
                setattr(parent, name, make(child.weight.data, child.bias))
            elif type(child) is Conv1D:
                setattr(parent, name, make(child.weight.data.T, child.bias))


class Kernels(NamedTuple):
    """The implementations that a model runs on. The defaults are plain torch, and work on any device."""

    attention: AttentionFactory = ReferenceAttention
    elementwise: Elementwise = PLAIN
    linear: LinearMaker = PlainLinear
    new_recorder: Callable[[], Any] | None = None  # makes a recorder of CUDA graphs, which need Triton attention

    def names(self, *, is_fused: bool) -> dict[str, str]:
        """For the statistics. Only fused layers call the elementwise kernels."""
        return {
            "attention": _library_of(self.attention),
            "layers": f"fused, {_library_of(self.elementwise.rms_norm)}" if is_fused else "stock",
            "linear": _library_of(self.linear),
        }


def _library_of(kernel: Any) -> str:
    """Read from where the kernel is defined, so that no fallback can leave a wrong name behind."""
    folder = kernel.__module__.rpartition(".")[0].rpartition(".")[2]
    return getattr(kernel, "name", None) or {"gpu": "triton", "cpu": "numba"}.get(folder, "torch")


class FusedLayer(nn.Module):
    """The decoder layer of Llama and its close relatives, with fewer calls.

    The q, k and v projections are one matrix product, and so are the gate and up projections. After attention, the
    last layer goes on only with the tokens that are sampled.
    """

    @staticmethod
    def supports(parts: LayerParts, kernels: Kernels) -> bool:
        return parts.activation == "silu" and not parts.output_norms

    def __init__(self, parts: LayerParts, scoring: Scoring, kernels: Kernels, *, is_last: bool) -> None:
        super().__init__()
        self._projections = parts.joined_projections(kernels.linear)
        self._input_norm, self._post_attention_norm = parts.input_norms
        self._head_norm = None if parts.head_norm is None else HeadNorm(parts.head_norm, parts.epsilon)
        self._heads, self._kv_heads, self._head_dim, _ = parts.sizes
        self._elementwise = kernels.elementwise
        self._epsilon = parts.epsilon
        self._residual_scale = parts.residual_scale
        self._index = parts.number
        self._scoring = scoring
        self._is_last = is_last

    def forward(
        self,
        hidden_states: torch.Tensor,
        *,
        position_embeddings: tuple[torch.Tensor, torch.Tensor],
        paged: Attention,
        kept_tokens: torch.Tensor,
        **unused: Any,
    ) -> torch.Tensor:
        qkv, out, gate_up, down = self._projections
        rms_norm, _, gated_silu, _ = self._elementwise
        hidden = hidden_states[0]  # [tokens, width]

        normed = rms_norm(hidden, self._input_norm, self._epsilon)
        query, key, value = self._split_and_rotate(qkv.forward(normed), *position_embeddings)
        attended = paged.attend(self._index, query, key, value, self._scoring).flatten(1)
        if self._is_last:
            hidden = hidden[kept_tokens]
            attended = attended[kept_tokens]
        hidden = self._add(hidden, out, attended)

        normed = rms_norm(hidden, self._post_attention_norm, self._epsilon)
        return self._add(hidden, down, gated_silu(gate_up.forward(normed)))[None]

    def _add(self, hidden: torch.Tensor, linear: nn.Module, inputs: torch.Tensor) -> torch.Tensor:
        if self._residual_scale == 1:
            return self._elementwise.add_linear(hidden, linear, inputs)
        return hidden.add(linear.forward(inputs), alpha=self._residual_scale)

    def _split_and_rotate(
        self, qkv: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The query, key and value. The first two stay side by side, so that one call norms and rotates both."""
        heads = qkv.view(len(qkv), -1, self._head_dim)
        rotated_heads = self._heads + self._kv_heads
        query_key = self._elementwise.rotate(heads[:, :rotated_heads], cos[0], sin[0], self._head_norm)
        return query_key[:, : self._heads], query_key[:, self._heads :], heads[:, rotated_heads:]
