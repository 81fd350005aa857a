"""A float32 linear layer for CPUs that streams its weights once, in panels, while it multiplies.

A token's result never depends on the other tokens in the pass. Weights that came from a bfloat16 checkpoint are kept
in 16 bits, which loses nothing and halves the reading. docs/speed.md compares this with oneDNN.
"""

import numba
import numpy as np
import torch
from torch import nn

from .simd import HAS_AVX512, UNROLL, aligned_zeros, panel_product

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
