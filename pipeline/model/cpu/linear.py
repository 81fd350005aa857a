"""Into and out of int8, each in one pass."""

import math
import time
from functools import cache

import numba
import numpy as np
import torch
from torch import nn

from ..layers import LinearMaker, PlainLinear
from .simd import FAST_MATH, HAS_AVX2, HAS_AVX512, UNROLL, aligned_zeros, larger, panel_product

# A tile's sums fill three quarters of the vector registers.
_TILE_ROWS = 6
_LANES = 64 if HAS_AVX512 else 16
_BLOCK_TOKENS = 96  # stay in the second-level cache while all panels pass


class PanelLinear(nn.Module):
    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        super().__init__()
        self._outputs, self._inputs = weight.shape
        padding = -self._outputs % _LANES
        panels = nn.functional.pad(weight, (0, 0, 0, padding)).view(-1, _LANES, self._inputs).transpose(1, 2).numpy()
        bits = panels.view(np.uint32)
        if not (bits & 0xFFFF).any():
            panels = bits[..., : _LANES // 2] >> 16 | bits[..., _LANES // 2 :]
        self._panels = aligned_zeros(panels.shape, panels.dtype.type)  # [panels, inputs, lanes]
        self._panels[:] = panels
        self._bias = np.zeros(self._outputs + padding, np.float32)
        self._bias[: self._outputs] = 0 if bias is None else bias.numpy()
        self._threads = numba.get_num_threads()

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        array = np.ascontiguousarray(inputs.numpy())
        output = _multiply(array.reshape(-1, self._inputs), self._panels, self._bias, self._threads)
        return torch.from_numpy(output[:, : self._outputs].reshape(*array.shape[:-1], -1))


@numba.njit(cache=True, parallel=True, nogil=True)
def _multiply(inputs: np.ndarray, panels: np.ndarray, bias: np.ndarray, threads: int) -> np.ndarray:
    tokens, depth = inputs.shape
    output = np.empty((tokens, len(bias)), np.float32)
    size, blocks = panels.shape[1] * panels.shape[2], (tokens + _BLOCK_TOKENS - 1) // _BLOCK_TOKENS
    all_tiles = (tokens + _TILE_ROWS - 1) // _TILE_ROWS
    for thread in numba.prange(threads):
        for block in range(blocks):
            first_tile, end_tile = all_tiles * block // blocks, all_tiles * (block + 1) // blocks
            share = size // (end_tile - first_tile)  # of the next panel, that each tile prefetches
            stride = -(-share // (depth // UNROLL))
            for panel in range(len(panels) * thread // threads, len(panels) * (thread + 1) // threads):
                for tile in range(first_tile, end_tile):
                    first, end = tokens * tile // all_tiles, tokens * (tile + 1) // all_tiles
                    ahead_at = (panel + 1) * size + (tile - first_tile) * share
                    panel_product(
                        _TILE_ROWS, _LANES, end - first, depth, output, first * len(bias) + panel * _LANES, len(bias),
                        inputs, first * depth, bias, panel * _LANES, panels, panel * size, ahead_at, stride,
                    )  # fmt: skip
    return output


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
