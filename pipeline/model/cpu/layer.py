"""A fused decoder layer for float32 on a CPU.

It works on numpy arrays, and calls nothing but its kernels. Each matrix product pushes torch's code out of the caches,
so that the few dozen calls to torch in a `FusedLayer` took up to a fifth of a decoding step.
"""

from typing import Any

import numpy as np
import torch
from torch import nn

from ..attention import Scoring
from ..layer_parts import LayerParts
from ..layers import Kernels
from .attention import CpuAttention
from .elementwise import ACTIVATIONS, NO_HEAD_NORM, add_in_place, gate, normalize, rotate_in_place
from .linear import PanelLinear, cpu_linear
from .products import UNROLL


class CpuLayer(nn.Module):
    """Does what a `FusedLayer` does, and writes its result over its input. It also runs the layers of Gemma 3."""

    @staticmethod
    def supports(parts: LayerParts, kernels: Kernels) -> bool:
        return (
            kernels.attention is CpuAttention
            and kernels.linear is cpu_linear
            and parts.activation in ACTIVATIONS
            and not any(linears[0].in_features % UNROLL for linears in parts.projections)
        )

    def __init__(self, parts: LayerParts, scoring: Scoring, kernels: Kernels, *, is_last: bool) -> None:
        super().__init__()
        self._products = [linear.multiply for linear in parts.joined_projections(PanelLinear)]
        self._norms = [norm.numpy() for norm in parts.input_norms]
        self._output_norms = [norm.numpy() for norm in parts.output_norms]
        self._head_norm = NO_HEAD_NORM if parts.head_norm is None else parts.head_norm.numpy()
        self._sizes = parts.sizes
        self._activation = parts.activation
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
        paged: CpuAttention,
        kept_tokens: torch.Tensor,
        **unused: Any,
    ) -> torch.Tensor:
        to_qkv, out, gate_up, down = self._products
        sizes = self._sizes
        hidden = hidden_states.numpy()[0]  # [tokens, width]
        cos, sin = (np.ascontiguousarray(angles.numpy()[0]) for angles in position_embeddings)

        qkv = to_qkv(normalize(hidden, self._norms[0], self._epsilon))
        rotate_in_place(qkv, sizes.heads + sizes.kv_heads, cos, sin, self._head_norm, self._epsilon)
        attended = paged.attend_joined(self._index, qkv, self._scoring, only_sampled=self._is_last)
        if self._is_last:
            hidden_states = hidden_states[:, kept_tokens]
            hidden = hidden_states.numpy()[0]
            attended = attended[kept_tokens.numpy()]
        self._add(hidden, out(attended), 0)

        inner = gate(gate_up(normalize(hidden, self._norms[1], self._epsilon)), sizes.inner, self._activation)
        self._add(hidden, down(inner), 1)
        return hidden_states

    def _add(self, hidden: np.ndarray, update: np.ndarray, half: int) -> None:
        if self._output_norms:
            update = normalize(update, self._output_norms[half], self._epsilon)
        add_in_place(hidden, update, self._residual_scale)
