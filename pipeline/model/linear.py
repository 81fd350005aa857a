"""Linear layers whose weights are laid out once for the device, not on every call."""

from collections.abc import Callable

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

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


def replace_linears(model: nn.Module, make: LinearMaker) -> None:
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if type(child) is nn.Linear:
                setattr(parent, name, make(child.weight.data, child.bias))
            elif type(child) is Conv1D:
                setattr(parent, name, make(child.weight.data.T, child.bias))
