"""RMS norm, rotary embedding and gated SiLU on a GPU, each as one Triton kernel. Residual sums need none."""

import torch
import triton
import triton.language as tl
from torch import nn

from ..layers import PLAIN, Elementwise, HeadNorm, PlainLinear

_SILU_LANES = 1024


def rms_norm(hidden: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
    hidden = hidden.contiguous()
    width = len(weight)
    output = torch.empty_like(hidden)
    rms_norm_kernel[(hidden.numel() // width,)](hidden, weight, output, epsilon, width, triton.next_power_of_2(width))
    return output


def rotate(heads: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, norm: HeadNorm | None = None) -> torch.Tensor:
    tokens, count, head_dim = heads.shape
    output = heads.new_empty(heads.shape)
    rotate_kernel[(tokens,)](
        heads,
        cos.contiguous(),
        sin.contiguous(),
        *(norm or (None, 0.0)),
        output,
        heads.stride(0),
        heads.stride(1),
        count,
        head_dim // 2,
        triton.next_power_of_2(count),
        triton.next_power_of_2(head_dim // 2),
    )
    return output


def gated_silu(gate_and_up: torch.Tensor) -> torch.Tensor:
    tokens = len(gate_and_up)
    width = gate_and_up.shape[1] // 2
    output = gate_and_up.new_empty(tokens, width)
    gated_silu_kernel[tokens, triton.cdiv(width, _SILU_LANES)](gate_and_up.contiguous(), output, width, _SILU_LANES)
    return output


def add_linear(residual: torch.Tensor, linear: nn.Module, inputs: torch.Tensor) -> torch.Tensor:
    if isinstance(linear, PlainLinear) and linear.bias is None:
        return residual.addmm_(inputs, linear.weight.T)  # in place, or torch would copy the residual first
    return PLAIN.add_linear(residual, linear, inputs)


KERNELS = Elementwise(rms_norm, rotate, gated_silu, add_linear)


@triton.jit
def rms_norm_kernel(
    hidden: tl.tensor, weight: tl.tensor, output: tl.tensor, epsilon: float, WIDTH: tl.constexpr, LANES: tl.constexpr
) -> None:
    lane = tl.arange(0, LANES)
    at = tl.program_id(0) * WIDTH + lane
    values = tl.load(hidden + at, lane < WIDTH, 0.0).to(tl.float32)
    normed = (values * tl.rsqrt(tl.sum(values * values) / WIDTH + epsilon)).to(output.dtype.element_ty)
    tl.store(output + at, normed * tl.load(weight + lane, lane < WIDTH), lane < WIDTH)


@triton.jit
def rotate_kernel(
    heads: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    norm_weight: tl.tensor,  # or None
    epsilon: float,
    output: tl.tensor,
    token_stride: int,
    head_stride: int,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    HEAD_LANES: tl.constexpr,
    HALF_LANES: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    head = tl.arange(0, HEAD_LANES)[:, None]
    dim = tl.arange(0, HALF_LANES)[None, :]
    inside = (head < HEADS) & (dim < HALF)
    source = heads + token * token_stride + head * head_stride + dim
    first = tl.load(source, inside, 0.0).to(tl.float32)
    second = tl.load(source + HALF, inside, 0.0).to(tl.float32)
    if norm_weight is not None:
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1) / (2 * HALF) + epsilon)[:, None]
        weight = norm_weight + head * 2 * HALF + dim
        first *= scale * tl.load(weight, inside).to(tl.float32)
        second *= scale * tl.load(weight + HALF, inside).to(tl.float32)
    c = tl.load(cos + token * 2 * HALF + dim, dim < HALF).to(tl.float32)  # the second halves repeat the first
    s = tl.load(sin + token * 2 * HALF + dim, dim < HALF).to(tl.float32)
    target = output + (token * HEADS + head) * 2 * HALF + dim
    tl.store(target, first * c - second * s, inside)
    tl.store(target + HALF, second * c + first * s, inside)


@triton.jit
def gated_silu_kernel(gate_and_up: tl.tensor, output: tl.tensor, WIDTH: tl.constexpr, LANES: tl.constexpr) -> None:
    token = tl.program_id(0).to(tl.int64)
    lane = tl.program_id(1) * LANES + tl.arange(0, LANES)
    source = gate_and_up + token * 2 * WIDTH + lane
    gate = tl.load(source, lane < WIDTH).to(tl.float32)
    up = tl.load(source + WIDTH, lane < WIDTH).to(tl.float32)
    tl.store(output + token * WIDTH + lane, gate * tl.sigmoid(gate) * up, lane < WIDTH)
