"""Into and out of int8, each in one pass."""

import numba
import numpy as np
import torch

from .simd import FAST_MATH, larger


def quantize(rows: torch.Tensor, block: int, most: int) -> tuple[torch.Tensor, torch.Tensor]:
    integers, scales = _quantize(np.ascontiguousarray(rows.detach().numpy()), block, most)
    return torch.from_numpy(integers), torch.from_numpy(scales)


def rescale(sums: torch.Tensor, by_token: torch.Tensor, by_output: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    """Writes over `sums`, which are int32 or float32."""
    output = sums.view(torch.float32)
    _rescale(sums.numpy(), by_token.numpy(), by_output.numpy(), bias.numpy(), output.numpy())
    return output


@numba.njit(cache=True, parallel=True, nogil=True, fastmath=FAST_MATH, error_model="numpy")
def _quantize(rows: np.ndarray, block: int, most: int) -> tuple[np.ndarray, np.ndarray]:
    integers, scales = np.empty(rows.shape, np.int8), np.empty(len(rows), np.float32)
    for row in numba.prange(len(rows)):
        turned, target = _turned(rows[row], block), integers[row]
        top, poison = np.float32(1e-30), np.float32(0)
        for at in range(len(turned)):
            top = larger(top, abs(turned[at]))
            poison += turned[at] * np.float32(0)  # a NaN must reach the logits
        scales[row] = top / np.float32(most) + poison
        factor = np.float32(most) / top
        for at in range(len(turned)):
            target[at] = np.int32(np.rint(turned[at] * factor))
    return integers, scales


@numba.njit(error_model="numpy")
def _turned(row: np.ndarray, block: int) -> np.ndarray:
    """The fast Hadamard transform. A block's channels lie len(row) / block apart, so that every loop vectorises."""
    values, distance = row.copy(), len(row) // block
    while distance < len(row):
        for start in range(0, len(row), 2 * distance):
            low, high = values[start : start + distance], values[start + distance : start + 2 * distance]
            for at in range(distance):
                low[at], high[at] = low[at] + high[at], low[at] - high[at]
        distance *= 2
    return values


@numba.njit(cache=True, parallel=True, nogil=True, error_model="numpy")
def _rescale(
    sums: np.ndarray, by_token: np.ndarray, by_output: np.ndarray, bias: np.ndarray, output: np.ndarray
) -> None:
    for token in numba.prange(len(sums)):
        source, target, scale = sums[token].astype(np.float32), output[token], by_token[token]
        for at in range(len(source)):
            target[at] = source[at] * scale * by_output[at] + bias[at]
