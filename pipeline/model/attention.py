"""What the layers of a model ask of attention."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch

from .kv import KVCache
from .step import Step


class Scoring(NamedTuple):
    """How one layer scores keys. A window or soft cap of 0 is none."""

    scale: float
    window: int = 0
    softcap: float = 0.0


class Attention(Protocol):
    """Prepared once for a step, then called by each layer."""

    def attend(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scoring: Scoring
    ) -> torch.Tensor:
        """Store `key` and `value` [tokens, kv_heads, head_dim], and answer `query` [tokens, heads, head_dim]."""


Backend = Callable[[KVCache, Step], Attention]
