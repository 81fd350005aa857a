"""`model.quantize: int8`: linear layers on torch's integer matrix products.

Weights have one scale for each output and inputs one for each token, so that no row affects another. Both are first
turned by the same Hadamard matrix, which leaves their product as it is but spreads the few huge channels that would
set a token's scale. On SmolLM2-135M that cuts the divergence from float32 to a ninth.
"""

import logging
import math
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from ..errors import brief
from .cpu import linear as rounding
from .cpu.simd import HAS_VNNI
from .layers import LinearMaker

log = logging.getLogger(__name__)

_BLOCK = 64  # channels that are turned together
_MOST = 127


class Product(NamedTuple):
    """`prepare` takes int8 weights [outputs, inputs], and returns what multiplies int8 inputs by them, exactly."""

    prepare: Callable[[torch.Tensor], Callable[[torch.Tensor], torch.Tensor]]
    most_input: int


class Int8Linear(nn.Module):
    def __init__(self, product: Product, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        super().__init__()
        self._outputs, inputs = weight.shape
        self._turn = hadamard(math.gcd(inputs, _BLOCK)).to(weight.device)
        integers, scales = zip(*(quantize(part, self._turn, _MOST) for part in weight.split(4096)), strict=True)
        self._multiply, self._most_input = product.prepare(torch.cat(integers)), product.most_input
        self._scales = torch.cat(scales) / len(self._turn)  # turning twice multiplies by the block's size
        self._bias = torch.zeros_like(self._scales) if bias is None else bias.detach().float()

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        integers, scales = quantize(inputs.reshape(-1, inputs.shape[-1]), self._turn, self._most_input)
        sums = self._multiply(integers)
        if sums.is_cpu:
            output = rounding.rescale(sums, scales, self._scales, self._bias)
        else:
            output = sums.float().mul_(scales[:, None]).mul_(self._scales).add_(self._bias)
        return output.to(inputs.dtype).view(*inputs.shape[:-1], self._outputs)


def quantize(rows: torch.Tensor, turn: torch.Tensor, most: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The turned rows as integers of at most `most`, and the scale of each."""
    return rounding.quantize(rows.float(), len(turn), most) if rows.is_cpu else quantize_in_torch(rows, turn, most)


def quantize_in_torch(rows: torch.Tensor, turn: torch.Tensor, most: int) -> tuple[torch.Tensor, torch.Tensor]:
    turned = (turn @ rows.float().unflatten(1, (len(turn), -1))).flatten(1)
    scales = turned.abs().amax(1).clamp_min(1e-30) / most
    return (turned / scales[:, None]).round().to(torch.int8), scales


def hadamard(size: int) -> torch.Tensor:
    return torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), hadamard(size // 2)) if size > 1 else torch.ones(1, 1)


def int8_linear(device: torch.device) -> LinearMaker:
    return partial(Int8Linear, _checked_product(device))


@cache
def _checked_product(device: torch.device) -> Product:
    # Without VNNI a CPU adds pairs of products in 16 bits, which inputs of 7 bits can't overflow.
    product = Product(_int_mm, _MOST) if device.type != "cpu" or HAS_VNNI else Product(_onednn, _MOST // 2)
    weight = torch.tensor([_MOST, -_MOST, 1, 0] * 4, dtype=torch.int8, device=device)[:, None].repeat(1, _BLOCK)
    inputs = torch.tensor([1, -1, 0], dtype=torch.int8, device=device)[:, None].repeat(1, _BLOCK) * product.most_input
    try:
        if not torch.equal(product.prepare(weight)(inputs).float(), _in_float(weight)(inputs)):
            raise RuntimeError("its sums are wrong")
    except (AttributeError, RuntimeError) as error:
        log.warning(f"torch's int8 product failed its check ({brief(error)}). Multiplying in float32, which is slower.")
        return product._replace(prepare=_in_float)
    return product


def _int_mm(weight: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
    if weight.is_cpu:
        # numpy asks for huge pages. With torch's, touching a step's logits takes longer than computing them.
        return lambda rows: torch._int_mm(
            rows, weight.T, out=torch.from_numpy(np.empty((len(rows), len(weight)), np.int32))
        )
    # CUDA wants sizes in eights, and more than 16 tokens.
    outputs, inputs = weight.shape
    padded = F.pad(weight, (0, -inputs % 8, 0, -outputs % 8)).T

    def multiply(rows: torch.Tensor) -> torch.Tensor:
        extra = max(32 - len(rows), -len(rows) % 8)
        return torch._int_mm(F.pad(rows, (0, -inputs % 8, 0, extra)), padded)[: len(rows), :outputs]

    return multiply


def _onednn(weight: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
    packed, zero = torch.ops.onednn.qlinear_prepack(weight, None), _MOST // 2 + 1
    rest = torch.ones(len(weight)), torch.zeros(len(weight), dtype=torch.long), None, 1.0, 0, torch.float32
    multiply = torch.ops.onednn.qlinear_pointwise.default
    return lambda rows: multiply((rows + zero).view(torch.uint8), 1.0, zero, packed, *rest, "none", [], "")


def _in_float(weight: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
    return lambda rows: F.linear(rows.float(), weight.float())
