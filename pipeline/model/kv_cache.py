"""The memory of the paged KV cache. The scheduler's block table says which row holds which page."""

from dataclasses import dataclass

import numpy as np
import torch

from .cpu.simd import aligned_zeros
from .step import PAGE
from .transfer import to_device

_PAGES_AT_ONCE = 32  # copying makes a temporary tensor, of over a megabyte a page for an 8B model


@dataclass(frozen=True)
class KVShape:
    """The sizes of a model's attention, which decide the shape of its KV cache."""

    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    dtype: torch.dtype
    device: torch.device

    @property
    def page_bytes(self) -> int:
        return 2 * self.layers * self.kv_heads * PAGE * self.head_dim * self.dtype.itemsize


class KVCache:
    """`keys` and `values` are [layers, pages, kv_heads, PAGE, head_dim]."""

    def __init__(self, shape: KVShape, pages: int) -> None:
        self.shape = shape
        self.pages = pages
        outer = (shape.layers, pages, shape.kv_heads)
        self.values = _zeros((*outer, PAGE, shape.head_dim), shape)
        if shape.device.type == "cpu":
            # A page's keys lie side by side, so that one vector instruction scores them all.
            self.keys = _zeros((*outer, shape.head_dim, PAGE), shape).transpose(-1, -2)
        else:
            self.keys = _zeros((*outer, PAGE, shape.head_dim), shape)

    def store(self, layer: int, slot_mapping: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> None:
        """`key` and `value` are [tokens, kv_heads, head_dim]."""
        pages = slot_mapping // PAGE
        offsets = slot_mapping % PAGE
        self.keys[layer][pages, :, offsets] = key.to(self.shape.dtype)
        self.values[layer][pages, :, offsets] = value.to(self.shape.dtype)

    def copy_pages(self, sources: np.ndarray, targets: np.ndarray) -> None:
        source, target = to_device(np.array([sources, targets], np.int64), self.shape.device)
        for start in range(0, len(source), _PAGES_AT_ONCE):
            part = slice(start, start + _PAGES_AT_ONCE)
            for pool in self.keys, self.values:
                pool[:, target[part]] = pool[:, source[part]]


def _zeros(size: tuple[int, ...], shape: KVShape) -> torch.Tensor:
    if shape.device.type != "cpu":
        return torch.zeros(size, dtype=shape.dtype, device=shape.device)
    # Allocated as bytes, because numpy has no bfloat16.
    memory = aligned_zeros((*size[:-1], size[-1] * shape.dtype.itemsize), np.uint8)
    return torch.from_numpy(memory).view(shape.dtype)
