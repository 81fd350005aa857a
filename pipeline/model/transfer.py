"""Copies numpy arrays to a device without waiting for it."""

import numpy as np
import torch


def to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """CUDA copies unpinned memory to a staging buffer at once, so the caller may change `array` afterwards."""
    return torch.from_numpy(array).to(device, non_blocking=True)


def to_index(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """The array as an int64 tensor, which torch can index with."""
    return to_device(array.astype(np.int64, copy=False), device)
