"""RMS norm, rotary embedding and gated SiLU for float32 on a CPU, each as one numba kernel."""

import numba
import numpy as np
import torch

from ..layers import Elementwise, HeadNorm, add_linear
from .simd import FAST_MATH, exp


def rms_norm(hidden: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
    width = weight.shape[-1]
    rows = np.ascontiguousarray(hidden.numpy()).reshape(-1, width)
    output = _rms_norm(rows, weight.numpy().reshape(-1, width), epsilon)
    return torch.from_numpy(output.reshape(hidden.shape))


def rotate(heads: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, norm: HeadNorm | None = None) -> torch.Tensor:
    if norm:
        heads = rms_norm(heads, *norm)
    return torch.from_numpy(_rotate(*(np.ascontiguousarray(tensor.numpy()) for tensor in (heads, cos, sin))))


def gated_silu(gate_and_up: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(_gated_silu(np.ascontiguousarray(gate_and_up.numpy())))


KERNELS = Elementwise(rms_norm, rotate, gated_silu, add_linear)


@numba.njit(cache=True, parallel=True, nogil=True, fastmath=FAST_MATH, error_model="numpy")
def _rms_norm(hidden: np.ndarray, weights: np.ndarray, epsilon: float) -> np.ndarray:
    """The rows of `hidden` take those of `weights` in turn."""
    output = np.empty_like(hidden)
    for token in numba.prange(len(hidden)):
        source = hidden[token]
        target = output[token]
        weight = weights[np.int64(token) % len(weights)]
        squares = np.float32(0)
        for at in range(len(source)):
            squares += source[at] * source[at]
        scale = np.float32(1 / np.sqrt(squares / len(source) + epsilon))
        for at in range(len(source)):
            target[at] = source[at] * scale * weight[at]
    return output


@numba.njit(cache=True, parallel=True, nogil=True, fastmath=FAST_MATH, error_model="numpy")
def _rotate(heads: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> np.ndarray:
    output = np.empty_like(heads)
    half = heads.shape[2] // 2
    for token in numba.prange(len(heads)):
        # The second halves of cos and sin repeat the first.
        c = cos[token]
        s = sin[token]
        for head in range(heads.shape[1]):
            first = heads[token, head, :half]
            second = heads[token, head, half:]
            low = output[token, head, :half]
            high = output[token, head, half:]
            for at in range(half):
                low[at] = first[at] * c[at] - second[at] * s[at]
            for at in range(half):
                high[at] = second[at] * c[at] + first[at] * s[at]
    return output


@numba.njit(cache=True, parallel=True, nogil=True, fastmath=FAST_MATH, error_model="numpy")
def _gated_silu(gate_and_up: np.ndarray) -> np.ndarray:
    width = gate_and_up.shape[1] // 2
    output = np.empty((len(gate_and_up), width), np.float32)
    for token in numba.prange(len(output)):
        gate = gate_and_up[token, :width]
        up = gate_and_up[token, width:]
        target = output[token]
        for at in range(width):
            target[at] = gate[at] / (np.float32(1) + exp(-gate[at])) * up[at]
    return output
