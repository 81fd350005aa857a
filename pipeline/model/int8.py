"""`model.quantize: int8`: linear layers on torch's integer matrix products.

Weights have one scale for each output, and inputs one for each token, so that no row affects another. Both are first
rotated by the same Hadamard matrix. That leaves their product unchanged, but evens out the few outlier channels that
would otherwise set a token's scale. On SmolLM2-135M it cuts the divergence from float32 to a ninth.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from ..errors import brief
from .cpu import linear as cpu
from .cpu.simd import HAS_VNNI
from .slow_paths import ALLOWED, SlowPaths

_BLOCK = 64  # channels that are rotated together
_INT8_MAX = 127


@dataclass(frozen=True)
class Product:
    """An exact int8 matrix product. `prepare` takes weights [outputs, inputs], and returns the multiplying function."""

    prepare: Callable[[torch.Tensor], Callable[[torch.Tensor], torch.Tensor]]
    most_input: int  # the largest input that can't overflow it
    name: str = "int8"  # for the statistics

    def __call__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> "Int8Linear":
        """As a `LinearMaker`: the layer that multiplies with this product."""
        return Int8Linear(self, weight, bias)


class Int8Linear(nn.Module):
    def __init__(self, product: Product, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        super().__init__()
        self._outputs, inputs = weight.shape
        self._rotation = hadamard(math.gcd(inputs, _BLOCK)).to(weight.device)
        parts = [quantize(part, self._rotation, _INT8_MAX) for part in weight.split(4096)]
        integers, scales = zip(*parts, strict=True)
        self._multiply = product.prepare(torch.cat(integers))
        self._most_input = product.most_input
        self._scales = torch.cat(scales) / len(self._rotation)  # rotating both factors multiplies by the block's size
        self._bias = torch.zeros_like(self._scales) if bias is None else bias.detach().float()

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        integers, scales = quantize(inputs.reshape(-1, inputs.shape[-1]), self._rotation, self._most_input)
        sums = self._multiply(integers)
        if sums.is_cpu:
            output = cpu.rescale(sums, scales, self._scales, self._bias)
        else:
            output = sums.float().mul_(scales[:, None]).mul_(self._scales).add_(self._bias)
        return output.to(inputs.dtype).view(*inputs.shape[:-1], self._outputs)


def quantize(rows: torch.Tensor, rotation: torch.Tensor, most: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The rotated rows as integers from -`most` to `most`, and the scale of each row."""
    if rows.is_cpu:
        return cpu.quantize(rows.float(), len(rotation), most)
    return quantize_in_torch(rows, rotation, most)


def quantize_in_torch(rows: torch.Tensor, rotation: torch.Tensor, most: int) -> tuple[torch.Tensor, torch.Tensor]:
    rotated = (rotation @ rows.float().unflatten(1, (len(rotation), -1))).flatten(1)
    scales = rotated.abs().amax(1).clamp_min(1e-30) / most
    return (rotated / scales[:, None]).round().to(torch.int8), scales


def hadamard(size: int) -> torch.Tensor:
    if size <= 1:
        return torch.ones(1, 1)
    return torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), hadamard(size // 2))


@cache
def checked_product(device: torch.device, slow_paths: SlowPaths = ALLOWED) -> Product:
    """The device's int8 product, or one in float32 if its sums are wrong."""
    product = Product(_int_mm, _INT8_MAX)
    if device.type == "cpu" and not HAS_VNNI:
        # Such a CPU adds pairs of products in 16 bits, so the inputs get only 7 bits, which can't overflow.
        product = Product(_onednn, _INT8_MAX // 2)
    weight = torch.tensor([_INT8_MAX, -_INT8_MAX, 1, 0] * 4, dtype=torch.int8, device=device)[:, None].repeat(1, _BLOCK)
    inputs = torch.tensor([1, -1, 0], dtype=torch.int8, device=device)[:, None].repeat(1, _BLOCK) * product.most_input
    try:
        if not torch.equal(product.prepare(weight)(inputs).float(), _in_float(weight)(inputs)):
            raise RuntimeError("its sums are wrong")
    except (AttributeError, RuntimeError) as error:
        slow_paths.take(
            f"torch's int8 product failed its check ({brief(error)}).",
            fix="Remove model.quantize.",
            instead="with products in float32",
        )
        return replace(product, prepare=_in_float, name="int8, in float32")
    return product


def _int_mm(weight: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
    if weight.is_cpu:
        # numpy asks for huge pages. In memory from torch, the page faults take longer than computing the logits.
        return lambda rows: torch._int_mm(
            rows, weight.T, out=torch.from_numpy(np.empty((len(rows), len(weight)), np.int32))
        )
    # CUDA needs sizes that are multiples of 8, and more than 16 tokens.
    outputs, inputs = weight.shape
    padded = F.pad(weight, (0, -inputs % 8, 0, -outputs % 8)).T

    def multiply(rows: torch.Tensor) -> torch.Tensor:
        extra = max(32 - len(rows), -len(rows) % 8)
        return torch._int_mm(F.pad(rows, (0, -inputs % 8, 0, extra)), padded)[: len(rows), :outputs]

    return multiply


def _onednn(weight: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
    packed = torch.ops.onednn.qlinear_prepack(weight, None)
    zero_point = _INT8_MAX // 2 + 1  # oneDNN takes unsigned inputs
    # The weights' scales and zero points, no bias, and the output's scale, zero point and dtype.
    unscaled = torch.ones(len(weight)), torch.zeros(len(weight), dtype=torch.long), None, 1.0, 0, torch.float32
    qlinear = torch.ops.onednn.qlinear_pointwise.default

    def multiply(rows: torch.Tensor) -> torch.Tensor:
        return qlinear((rows + zero_point).view(torch.uint8), 1.0, zero_point, packed, *unscaled, "none", [], "")

    return multiply


def _in_float(weight: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
    return lambda rows: F.linear(rows.float(), weight.float())
