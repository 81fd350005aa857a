"""What a draft model's forward pass costs, which decides whether it is asked and how deep it drafts."""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from ...model.step import Step, chain_step, pages_for

_HOST_SECONDS = 3e-4  # of our own work for each pass
_MIN_TOKENS = 16  # in the pass that a small batch is timed with
_MAX_ROWS = 512
_CONTEXT = 512
_REPEATS = 2  # the first pass of a size may allocate or compile


class PassCost(NamedTuple):
    """In seconds: a fixed part, a part for each token, and a part for each key that it reads from the KV cache."""

    fixed: float
    token: float
    key: float = 0.0

    @classmethod
    def measure(cls, forward: Callable[[Step], torch.Tensor], rows: int, pages: int, max_context: int) -> "PassCost":
        """Time one row, a full batch, and a full batch of long rows. This writes over the KV cache of `pages` pages.

        A few tokens would hide behind the time for reading the weights, and in a batch the keys take longest of all.
        """
        rows = min(rows, _MAX_ROWS)
        cached = min(_CONTEXT, max_context) - 1
        row_tokens = min(max(1, _MIN_TOKENS // rows), max_context)
        alone = _seconds(forward, 1, 1, 0, pages)
        batch = _seconds(forward, rows, row_tokens, 0, pages)
        short_rows = batch if row_tokens == 1 else _seconds(forward, rows, 1, 0, pages)
        long_rows = _seconds(forward, rows, 1, cached, pages)
        token = max(0.0, batch - alone) / (rows * row_tokens - 1)
        key = max(0.0, long_rows - short_rows) / (rows * cached)
        return cls(max(0.0, alone - token) + _HOST_SECONDS, token, key)


def _seconds(forward: Callable[[Step], torch.Tensor], rows: int, tokens: int, cached: int, pages: int) -> float:
    row_pages = np.arange(rows * pages_for(cached + tokens)).reshape(rows, -1) % pages
    step = chain_step([[0] * tokens] * rows, [cached] * rows, row_pages)
    times = []
    for _ in range(_REPEATS):
        started = time.perf_counter()
        forward(step).topk(1).indices.cpu()
        times.append(time.perf_counter() - started)
    return min(times)
