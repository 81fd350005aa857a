"""Linear layers whose weights are laid out once for the device, not on every call."""

import math
import time
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from .cpu.panels import PanelLinear
from .cpu.simd import HAS_AVX2, UNROLL

# Makes a layer from its weight [outputs, inputs] and bias.
LinearMaker = Callable[[torch.Tensor, torch.Tensor | None], nn.Module]


class PlainLinear(nn.Module):
    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        super().__init__()
        self.weight, self.bias = weight, bias

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return nn.functional.linear(inputs, self.weight, self.bias)


class OneDnnLinear(nn.Module):
    """Up to twice as fast as `F.linear` on few tokens. Both operators are private to torch, so loading checks them."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        super().__init__()
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 64)
        self._bias = bias
        self._multiply = torch.ops.mkldnn._linear_pointwise.default

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self._multiply(inputs, self._weight, self._bias, "none", [], "")


def fastest_cpu_linear() -> LinearMaker:
    return OneDnnLinear if not HAS_AVX2 and _onednn_is_clearly_faster() else _panels_where_possible


def _panels_where_possible(weight: torch.Tensor, bias: torch.Tensor | None) -> nn.Module:
    return PlainLinear(weight, bias) if weight.shape[1] % UNROLL else PanelLinear(weight, bias)


@cache
def _onednn_is_clearly_faster() -> bool:
    """On a processor that our panels are not cut for, oneDNN may win. It needs a margin: it reads weights slowly."""
    weight, inputs = torch.ones(1536, 768), torch.ones(192, 768)
    try:
        layers = OneDnnLinear(weight, None), PanelLinear(weight, None)
    except (AttributeError, RuntimeError):
        return False
    best = [math.inf, math.inf]
    for _ in range(8):
        for at, layer in enumerate(layers):
            started = time.perf_counter()
            layer(inputs)
            best[at] = min(best[at], time.perf_counter() - started)
    return best[0] < 0.75 * best[1]


def replace_linears(model: Any, make: LinearMaker) -> None:
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if type(child) is nn.Linear:
                setattr(parent, name, make(child.weight.data, child.bias))
            elif type(child) is Conv1D:
                setattr(parent, name, make(child.weight.data.T, child.bias))
