"""Paged attention: the interface that a model's layers call, and a reference implementation in plain torch.

The fast implementations are in `cpu/attention.py` and `gpu/attention.py`.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F

from .kv_cache import KVCache
from .step import Step, pages_for


class Scoring(NamedTuple):
    """How one layer computes attention scores. 0 means no sliding window, or no soft cap."""

    scale: float
    window: int = 0
    softcap: float = 0.0


class Attention(Protocol):
    """Built once for each step, then called by each layer."""

    def attend(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scoring: Scoring
    ) -> torch.Tensor:
        """Cache `key` and `value` [tokens, kv_heads, head_dim], and attend with `query` [tokens, heads, head_dim]."""


AttentionFactory = Callable[[KVCache, Step], Attention]


class _Row(NamedTuple):
    """One row's part of a step, with its attention mask."""

    tokens: slice
    pages: torch.Tensor
    visible: torch.Tensor  # [queries, keys]
    distances: torch.Tensor  # [queries, keys] in positions


class ReferenceAttention:
    """Attends row by row. It works on any device and dtype, and the fast kernels are checked against it."""

    def __init__(self, cache: KVCache, step: Step) -> None:
        self._cache = cache
        self._slot_mapping = torch.as_tensor(step.slot_mapping, dtype=torch.long, device=cache.shape.device)
        self._rows = [_plan_row(step, row, cache.shape.device) for row in range(len(step.row_cached))]

    def attend(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scoring: Scoring
    ) -> torch.Tensor:
        keys = self._cache.keys[layer]
        values = self._cache.values[layer]
        self._cache.store(layer, self._slot_mapping, key, value)
        output = torch.empty(query.shape, dtype=values.dtype, device=query.device)
        for row in self._rows:
            length = row.visible.shape[1]
            row_keys, row_values = (
                pool[row.pages].transpose(0, 1).flatten(1, 2)[:, :length] for pool in (keys, values)
            )
            visible = row.visible
            if scoring.window:
                visible = visible & (row.distances < scoring.window)
            queries = query[row.tokens].transpose(0, 1).to(keys.dtype)
            output[row.tokens] = _attend(queries, row_keys, row_values, visible, scoring).transpose(0, 1)
        return output


def _plan_row(step: Step, row: int, device: torch.device) -> _Row:
    start, end = step.row_starts[row : row + 2]
    cached = step.row_cached[row]
    new = np.arange(start, end)
    sees_new = (new <= new[:, None]) & (new[:, None] < step.subtree_ends[new])
    visible = np.hstack([np.ones((len(new), cached), bool), sees_new])
    key_positions = np.concatenate([np.arange(cached, dtype=np.int32), step.positions[new]])
    return _Row(
        tokens=slice(start, end),
        pages=torch.as_tensor(step.row_pages[row, : pages_for(len(key_positions))], dtype=torch.long, device=device),
        visible=torch.as_tensor(visible, device=device),
        distances=torch.as_tensor(step.positions[new, None] - key_positions, device=device),
    )


def _attend(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, visible: torch.Tensor, scoring: Scoring
) -> torch.Tensor:
    """Queries are [heads, queries, head_dim]; keys and values [kv_heads, keys, head_dim]."""
    if not scoring.softcap:
        return F.scaled_dot_product_attention(
            queries[None], keys[None], values[None], attn_mask=visible, scale=scoring.scale, enable_gqa=True
        )[0]
    grouped = queries.unflatten(0, (len(keys), -1)).float()
    scores = grouped @ keys[:, None].float().transpose(-1, -2) * scoring.scale
    scores = (scoring.softcap * torch.tanh(scores / scoring.softcap)).masked_fill(~visible, -torch.inf)
    return (scores.softmax(-1).to(values.dtype) @ values[:, None]).flatten(0, 1)
