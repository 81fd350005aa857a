"""The plan of one forward pass."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

PAGE = 16  # tokens in a page of the KV cache


class Step(NamedTuple):
    """The tokens of all rows, packed flat. Every array is int32.

    A row's tokens are its known ones, then its draft tree in depth-first order. They take the row's next places
    in the cache. Token i sees its row's cached tokens, and each token j of this step with j <= i < subtree_ends[j].
    """

    tokens: np.ndarray  # [tokens]
    positions: np.ndarray  # [tokens]
    places: np.ndarray  # [tokens] page * PAGE + offset
    subtree_ends: np.ndarray  # [tokens]
    row_starts: np.ndarray  # [rows + 1] into tokens
    row_cached: np.ndarray  # [rows] tokens cached before this step
    row_pages: np.ndarray  # [rows, pages]
    sampled: np.ndarray  # [samples] the tokens whose logits are wanted, ascending


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Doesn't wait for the device's earlier work. CUDA stages unpinned memory at once, so `array` may change."""
    return torch.from_numpy(array).to(device, non_blocking=True)


def chain_step(rows: Sequence[Sequence[int]], cached: Sequence[int], row_pages: np.ndarray) -> Step:
    """A step without drafts that samples everywhere, for checks and measurements."""
    counts = [len(row) for row in rows]
    starts = np.cumsum([0, *counts], dtype=np.int32)
    owners = np.repeat(np.arange(len(rows)), counts)
    positions = np.concatenate(
        [np.arange(at, at + count, dtype=np.int32) for at, count in zip(cached, counts, strict=True)]
    )
    row_pages = np.ascontiguousarray(row_pages, dtype=np.int32)
    return Step(
        tokens=np.concatenate(rows).astype(np.int32),
        positions=positions,
        places=row_pages[owners, positions // PAGE] * PAGE + positions % PAGE,
        subtree_ends=starts[owners + 1],
        row_starts=starts,
        row_cached=np.array(cached, np.int32),
        row_pages=row_pages,
        sampled=np.arange(starts[-1], dtype=np.int32),
    )
