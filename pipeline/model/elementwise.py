"""The cheap parts of a Llama-style layer, in plain torch. Each device's kernels offer the same three functions."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F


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
