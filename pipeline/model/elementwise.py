"""The cheap parts of a Llama-style layer: in torch for any device, and each as one pass in numba for float32 on CPU."""

import numba
import numpy as np
import torch
import torch.nn.functional as F

from .simd import FAST_MATH, exp


def _on_kernels(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype == torch.float32


def rms_norm(hidden: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
    if not _on_kernels(hidden):
        # The weight comes after the rounding, as in the stock layer.
        return weight * F.rms_norm(hidden, weight.shape, None, epsilon)
    output = torch.empty(hidden.shape)
    width = len(weight)
    _rms_norm(
        hidden.contiguous().numpy().reshape(-1, width), weight.numpy(), epsilon, output.numpy().reshape(-1, width)
    )
    return output


def rotate(heads: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """Rotary embedding of [tokens, heads, head_dim], with `cos` and `sin` [tokens, head_dim]."""
    if not _on_kernels(heads):
        first, second = heads.chunk(2, -1)
        return heads * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]
    output = torch.empty(heads.shape)
    _rotate(heads.contiguous().numpy(), cos.contiguous().numpy(), sin.contiguous().numpy(), output.numpy())
    return output


def gated_silu(gate_and_up: torch.Tensor) -> torch.Tensor:
    if not _on_kernels(gate_and_up):
        gate, up = gate_and_up.chunk(2, -1)
        return F.silu(gate) * up
    output = torch.empty(len(gate_and_up), gate_and_up.shape[1] // 2)
    _gated_silu(gate_and_up.numpy(), output.numpy())
    return output


@numba.njit(cache=True, parallel=True, nogil=True, fastmath=FAST_MATH, error_model="numpy")
def _rms_norm(hidden: np.ndarray, weight: np.ndarray, epsilon: float, output: np.ndarray) -> None:
    for token in numba.prange(len(hidden)):
        source, target = hidden[token], output[token]
        squares = np.float32(0)
        for at in range(len(source)):
            squares += source[at] * source[at]
        scale = np.float32(1 / np.sqrt(squares / len(source) + epsilon))
        for at in range(len(source)):
            target[at] = source[at] * scale * weight[at]


@numba.njit(cache=True, parallel=True, nogil=True, fastmath=FAST_MATH, error_model="numpy")
def _rotate(heads: np.ndarray, cos: np.ndarray, sin: np.ndarray, output: np.ndarray) -> None:
    half = heads.shape[2] // 2
    for token in numba.prange(len(heads)):
        c, s = cos[token], sin[token]  # each holds its half twice
        for head in range(heads.shape[1]):
            first, second = heads[token, head, :half], heads[token, head, half:]
            low, high = output[token, head, :half], output[token, head, half:]
            for at in range(half):
                low[at] = first[at] * c[at] - second[at] * s[at]
            for at in range(half):
                high[at] = second[at] * c[at] + first[at] * s[at]


@numba.njit(cache=True, parallel=True, nogil=True, fastmath=FAST_MATH, error_model="numpy")
def _gated_silu(gate_and_up: np.ndarray, output: np.ndarray) -> None:
    width = output.shape[1]
    for token in numba.prange(len(output)):
        gate, up, target = gate_and_up[token, :width], gate_and_up[token, width:], output[token]
        for at in range(width):
            target[at] = gate[at] / (np.float32(1) + exp(-gate[at])) * up[at]
