"""RMS norm, rotary embedding and gated activations for float32 on a CPU, each as one numba kernel.

The arrays are [tokens, columns]. An input may have more columns than are used, as a `PanelLinear` leaves it.
"""

import math

import numba
import numpy as np
import torch

from ..layers import Elementwise, HeadNorm, add_linear
from .simd import FAST_MATH, exp
from .threads import threaded

# Both activations are x * sigmoid(a * x + b * x**3). These are a and b, by the names that configs use.
ACTIVATIONS = {
    "silu": (1.0, 0.0),
    "gelu_pytorch_tanh": (math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi)),
}
NO_HEAD_NORM = np.zeros((0, 0), np.float32)


def normalize(hidden: np.ndarray, weight: np.ndarray, epsilon: float) -> np.ndarray:
    output = np.empty((len(hidden), len(weight)), np.float32)
    _normalize(hidden, weight, epsilon, output)
    return output


def gate(gate_and_up: np.ndarray, width: int, activation: str) -> np.ndarray:
    output = np.empty((len(gate_and_up), width), np.float32)
    _gate(gate_and_up, *ACTIVATIONS[activation], output)
    return output


@threaded(fastmath=FAST_MATH)
def rotate_in_place(
    qkv: np.ndarray, heads: int, cos: np.ndarray, sin: np.ndarray, norm: np.ndarray, epsilon: float
) -> None:
    """Rotary embedding of the first `heads`, after an RMS norm of each by its row of `norm`, if that has any."""
    head_dim = cos.shape[1]
    for token in numba.prange(len(qkv)):
        for head in range(heads):
            first = qkv[token, head * head_dim :]
            if len(norm):
                squares = np.float32(0)
                for at in range(head_dim):
                    squares += first[at] * first[at]
                scale = np.float32(1 / math.sqrt(squares / head_dim + epsilon))
                for at in range(head_dim):
                    first[at] = first[at] * scale * norm[head, at]
            second = first[head_dim // 2 :]
            for at in range(head_dim // 2):  # the second halves of cos and sin repeat the first
                low, high = first[at], second[at]
                first[at] = low * cos[token, at] - high * sin[token, at]
                second[at] = high * cos[token, at] + low * sin[token, at]


@threaded()
def add_in_place(hidden: np.ndarray, update: np.ndarray, scale: float) -> None:
    for token in numba.prange(len(hidden)):
        for at in range(hidden.shape[1]):
            hidden[token, at] += update[token, at] * np.float32(scale)


@threaded(fastmath=FAST_MATH)
def _normalize(hidden: np.ndarray, weight: np.ndarray, epsilon: float, output: np.ndarray) -> None:
    for token in numba.prange(len(hidden)):
        squares = np.float32(0)
        for at in range(len(weight)):
            squares += hidden[token, at] * hidden[token, at]
        scale = np.float32(1 / math.sqrt(squares / len(weight) + epsilon))
        for at in range(len(weight)):
            output[token, at] = hidden[token, at] * scale * weight[at]


@threaded(fastmath={"contract"})
def _gate(gate_and_up: np.ndarray, a: float, b: float, output: np.ndarray) -> None:
    for token in numba.prange(len(output)):
        up = gate_and_up[token, output.shape[1] :]
        for at in range(output.shape[1]):
            x = gate_and_up[token, at]
            output[token, at] = x * up[at] / (np.float32(1) + exp(x * (np.float32(-a) - np.float32(b) * x * x)))


# The same kernels on tensors, for int8 models and draft heads.


def _rms_norm(hidden: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
    rows = np.ascontiguousarray(hidden.numpy()).reshape(-1, len(weight))
    return torch.from_numpy(normalize(rows, weight.numpy(), epsilon).reshape(hidden.shape))


def _rotate(heads: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, norm: HeadNorm | None = None) -> torch.Tensor:
    output = heads.numpy().copy()
    angles = (np.ascontiguousarray(tensor.numpy()) for tensor in (cos, sin))
    weight, epsilon = (norm.weight.numpy(), norm.epsilon) if norm else (NO_HEAD_NORM, 0.0)
    rotate_in_place(output.reshape(len(output), -1), heads.shape[1], *angles, weight, epsilon)
    return torch.from_numpy(output)


def _gated_silu(gate_and_up: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(gate(np.ascontiguousarray(gate_and_up.numpy()), gate_and_up.shape[1] // 2, "silu"))


KERNELS = Elementwise(_rms_norm, _rotate, _gated_silu, add_linear)
