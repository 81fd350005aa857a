"""Arrays of the host as tensors of a device."""

import numpy as np
import torch


def to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Doesn't wait for the device's earlier work. CUDA stages unpinned memory at once, so `array` may change."""
    return torch.from_numpy(array).to(device, non_blocking=True)


def to_index(array: np.ndarray, device: torch.device) -> torch.Tensor:
    return to_device(array.astype(np.int64, copy=False), device)
