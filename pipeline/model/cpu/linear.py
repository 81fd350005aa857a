"""Linear layers on a CPU: a float32 matrix product, and the conversions around the int8 one."""

import numba
import numpy as np
import torch
from torch import nn

from ...compiling import hot, kernel
from ..layers import PlainLinear
from .products import TILE_LANES, TILE_ROWS, UNROLL, panel_product
from .simd import FAST_MATH, aligned_zeros, larger
from .threads import threaded

_BLOCK_TOKENS = 96  # tokens that stay in the L2 cache while all panels are multiplied with them


def cpu_linear(weight: torch.Tensor, bias: torch.Tensor | None) -> nn.Module:
    """A `PanelLinear`, unless its unrolled loop doesn't divide the number of inputs."""
    if weight.shape[1] % UNROLL:
        return PlainLinear(weight, bias)
    return PanelLinear(weight, bias)


class PanelLinear(nn.Module):
    """A float32 linear layer that stores its weights in panels of TILE_LANES outputs, and reads them in order.

    A token's result never depends on the other tokens in the pass. Weights that came from a bfloat16 checkpoint are
    kept in 16 bits, which loses nothing and halves the memory traffic.
    """

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        super().__init__()
        self._outputs, self._inputs = weight.shape
        panels = -(-self._outputs // TILE_LANES)
        bits = weight.contiguous().numpy().view(np.uint32)
        is_bfloat16 = not np.bitwise_or.reduce(bits, axis=None) & 0xFFFF  # then two values fit in a word
        words = aligned_zeros((panels, self._inputs, TILE_LANES // 2 if is_bfloat16 else TILE_LANES), np.uint32)
        _pack(bits, words)
        self._panels = words if is_bfloat16 else words.view(np.float32)
        self._bias = np.zeros(panels * TILE_LANES, np.float32)
        if bias is not None:
            self._bias[: self._outputs] = bias.numpy()

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        array = np.ascontiguousarray(inputs.numpy())
        output = self.multiply(array.reshape(-1, self._inputs))
        return torch.from_numpy(output[:, : self._outputs].reshape(*array.shape[:-1], -1))

    def multiply(self, inputs: np.ndarray) -> np.ndarray:
        """[tokens, outputs], and then the columns that fill the last panel."""
        output = np.empty((len(inputs), len(self._bias)), np.float32)
        _multiply(inputs, self._panels, self._bias, output)
        return output


@hot
def _pack(bits: np.ndarray, panels: np.ndarray) -> None:
    """Lay the weights out as `panel_product` reads them. With numpy's copies, this took a second of each start."""
    words = panels.shape[2]
    for output in range(len(bits)):
        lane = output % TILE_LANES
        shift = 16 if lane < words < TILE_LANES else 0
        column = panels[output // TILE_LANES, :, lane % words]
        for at in range(bits.shape[1]):
            column[at] |= bits[output, at] >> shift


@threaded()
def _multiply(inputs: np.ndarray, panels: np.ndarray, bias: np.ndarray, output: np.ndarray) -> None:
    tokens, depth = inputs.shape
    size = panels.shape[1] * panels.shape[2]
    blocks = (tokens + _BLOCK_TOKENS - 1) // _BLOCK_TOKENS
    all_tiles = (tokens + TILE_ROWS - 1) // TILE_ROWS
    for block in range(blocks):
        first_tile = all_tiles * block // blocks
        end_tile = all_tiles * (block + 1) // blocks
        share = size // (end_tile - first_tile)  # how much of the next panel each tile prefetches
        stride = -(-share // (depth // UNROLL))
        for panel in numba.prange(len(panels)):
            column = np.int64(panel) * TILE_LANES
            for tile in range(first_tile, end_tile):
                first = tokens * tile // all_tiles
                end = tokens * (tile + 1) // all_tiles
                prefetch = size + (tile - first_tile) * share, stride
                panel_product(output[first:, column:], inputs[first:end], panels[panel], bias[column:], prefetch)


def quantize(rows: torch.Tensor, block: int, most: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Rotate each row in blocks of `block` channels and round it to int8, in one pass. Returns the scales too."""
    integers, scales = _quantize(np.ascontiguousarray(rows.detach().numpy()), block, most)
    return torch.from_numpy(integers), torch.from_numpy(scales)


def rescale(sums: torch.Tensor, by_token: torch.Tensor, by_output: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    """Turn the sums of an int8 product into float32. This overwrites `sums`, which are int32 or float32."""
    output = sums.view(torch.float32)
    _rescale(sums.numpy(), by_token.numpy(), by_output.numpy(), bias.numpy(), output.numpy())
    return output


@kernel(parallel=True, nogil=True, fastmath=FAST_MATH, error_model="numpy")
def _quantize(rows: np.ndarray, block: int, most: int) -> tuple[np.ndarray, np.ndarray]:
    integers = np.empty(rows.shape, np.int8)
    scales = np.empty(len(rows), np.float32)
    for row in numba.prange(len(rows)):
        rotated = _hadamard_transform(rows[row], block)
        target = integers[row]
        top = np.float32(1e-30)
        nan_or_zero = np.float32(0)
        for at in range(len(rotated)):
            top = larger(top, abs(rotated[at]))
            nan_or_zero += rotated[at] * np.float32(0)  # a NaN must reach the logits, where it is noticed
        scales[row] = top / np.float32(most) + nan_or_zero
        factor = np.float32(most) / top
        for at in range(len(rotated)):
            target[at] = np.int32(np.rint(rotated[at] * factor))
    return integers, scales


@kernel(error_model="numpy")
def _hadamard_transform(row: np.ndarray, block: int) -> np.ndarray:
    """The channels of a block lie len(row) / block apart, so that every loop vectorises."""
    values = row.copy()
    distance = len(row) // block
    while distance < len(row):
        for start in range(0, len(row), 2 * distance):
            low = values[start : start + distance]
            high = values[start + distance : start + 2 * distance]
            for at in range(distance):
                low[at], high[at] = low[at] + high[at], low[at] - high[at]
        distance *= 2
    return values


@kernel(parallel=True, nogil=True, error_model="numpy")
def _rescale(
    sums: np.ndarray, by_token: np.ndarray, by_output: np.ndarray, bias: np.ndarray, output: np.ndarray
) -> None:
    for token in numba.prange(len(sums)):
        source = sums[token].astype(np.float32)
        target = output[token]
        scale = by_token[token]
        for at in range(len(source)):
            target[at] = source[at] * scale * by_output[at] + bias[at]
