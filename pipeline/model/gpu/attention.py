"""Paged attention in Triton, with tree masks, grouped-query attention, sliding windows and soft caps."""

from typing import Any

import torch
import triton
import triton.language as tl

from ..attention import Scoring
from ..kv_cache import KVCache, KVShape
from ..step import PAGE, Step
from ..transfer import to_device
from .layout import BLOCK_FIELDS, NARROW, WIDE, StepBuffer, StepViews

_NO_WINDOW = 2**30


def prepare(cache: KVCache, step: Step) -> "TritonAttention":
    """Attention for a step that runs without a CUDA graph."""
    layout = StepBuffer(len(step.tokens), 0, len(step.row_cached), cache.shape.heads // cache.shape.kv_heads)
    array = layout.pack(step._replace(sampled=step.sampled[:0]))
    return TritonAttention(cache, layout.split(to_device(array, cache.shape.device)))


class TritonAttention:
    """It reads the step only from `views` on the device, so that a CUDA graph can replay it for another step."""

    def __init__(self, cache: KVCache, views: StepViews) -> None:
        self._cache = cache
        self._views = views

    def attend(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scoring: Scoring
    ) -> torch.Tensor:
        shape = self._cache.shape
        views = self._views
        keys = self._cache.keys[layer]
        values = self._cache.values[layer]
        query, key, value = (_with_dense_heads(states.to(shape.dtype)) for states in (query, key, value))
        store_kernel[len(key), shape.kv_heads](
            key,
            value,
            keys,
            values,
            views.slot_mapping,
            *key.stride()[:2],
            *value.stride()[:2],
            **store_constants(self._cache),
        )
        output = query.new_zeros(query.shape)  # zeros, so that padding tokens stay finite
        for queries, blocks in (NARROW, views.narrow_blocks), (WIDE, views.wide_blocks):
            if len(blocks):
                attend_kernel[len(blocks) // BLOCK_FIELDS, shape.kv_heads](
                    query,
                    keys,
                    values,
                    output,
                    blocks,
                    views.pages,
                    views.positions,
                    views.subtree_ends,
                    *query.stride()[:2],
                    float(scoring.scale),
                    scoring.window or _NO_WINDOW,
                    **attend_constants(self._cache, queries, scoring.softcap),
                    **launch_options(shape),
                )
        return output


def _with_dense_heads(states: torch.Tensor) -> torch.Tensor:
    return states if states.stride(2) == 1 else states.contiguous()


def store_constants(cache: KVCache) -> dict[str, Any]:
    return {
        "KV_HEADS": cache.shape.kv_heads,
        "HEAD_DIM": cache.shape.head_dim,
        "DIMS": max(16, triton.next_power_of_2(cache.shape.head_dim)),
        "PAGE": PAGE,
        "KEY_STRIDE": cache.keys.stride(3),
        "KEY_DIM_STRIDE": cache.keys.stride(4),
    }


def attend_constants(cache: KVCache, queries: int, softcap: float) -> dict[str, Any]:
    return {
        **store_constants(cache),
        "GROUP": cache.shape.heads // cache.shape.kv_heads,
        "QUERIES": queries,
        "KEYS": _keys_per_tile(cache.shape),
        "FIELDS": BLOCK_FIELDS,
        "SOFTCAP": float(softcap),
    }


def launch_options(shape: KVShape) -> dict[str, int]:
    """Together with `_keys_per_tile`, these stay within the 99 KB of shared memory that smaller cards have."""
    return {"num_warps": 4 if _head_bytes(shape) <= 256 else 8, "num_stages": 2 if _head_bytes(shape) <= 512 else 1}


def _keys_per_tile(shape: KVShape) -> int:
    if _head_bytes(shape) <= 256:
        return 64
    if _head_bytes(shape) <= 512:
        return 32
    return 16


def _head_bytes(shape: KVShape) -> int:
    return triton.next_power_of_2(shape.head_dim) * shape.dtype.itemsize


@triton.jit
def store_kernel(
    key: tl.tensor,
    value: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slot_mapping: tl.tensor,
    key_token_stride: int,
    key_head_stride: int,
    value_token_stride: int,
    value_head_stride: int,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
    PAGE: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    KEY_DIM_STRIDE: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    head = tl.program_id(1)
    dim = tl.arange(0, DIMS)
    slot = tl.load(slot_mapping + token).to(tl.int64)
    if slot < 0:  # a padding token
        return
    real = dim < HEAD_DIM
    page_at = (slot // PAGE * KV_HEADS + head) * PAGE * HEAD_DIM
    offset = slot % PAGE
    new_key = tl.load(key + token * key_token_stride + head * key_head_stride + dim, real)
    new_value = tl.load(value + token * value_token_stride + head * value_head_stride + dim, real)
    tl.store(keys + page_at + offset * KEY_STRIDE + dim * KEY_DIM_STRIDE, new_key, real)
    tl.store(values + page_at + offset * HEAD_DIM + dim, new_value, real)


@triton.jit(do_not_specialize=["window"])  # so that the check at load runs the same code as any other window
def attend_kernel(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    output: tl.tensor,
    blocks: tl.tensor,
    pages: tl.tensor,
    positions: tl.tensor,
    subtree_ends: tl.tensor,
    token_stride: int,
    head_stride: int,
    scale: float,
    window: int,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
    PAGE: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    KEY_DIM_STRIDE: tl.constexpr,
    GROUP: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    FIELDS: tl.constexpr,
    SOFTCAP: tl.constexpr,
) -> None:
    """One block of queries against one KV head, with an online softmax over the row's keys."""
    block = blocks + tl.program_id(0) * FIELDS
    kv_head = tl.program_id(1)
    first = tl.load(block)
    end = tl.load(block + 1)
    if first >= end:
        return
    start = tl.load(block + 2)
    cached = tl.load(block + 3)
    row_pages = pages + tl.load(block + 4)

    lane = first + tl.arange(0, QUERIES)[:, None]
    dim = tl.arange(0, DIMS)[None, :]
    own = tl.minimum(lane, end - 1)  # spare lanes repeat the last query
    token = own // GROUP
    head = kv_head * GROUP + own % GROUP
    queries = tl.load(query + token * token_stride + head * head_stride + dim, dim < HEAD_DIM, 0.0)
    oldest = tl.load(positions + token) - window + 1
    key_count = cached + (end - 1) // GROUP - start + 1

    top = tl.full([QUERIES], -1e30, tl.float32)
    total = tl.zeros([QUERIES], tl.float32)
    weighted_sum = tl.zeros([QUERIES, DIMS], tl.float32)
    for tile_start in range(tl.maximum(0, cached - window + 1) // KEYS * KEYS, key_count, KEYS):
        key = tile_start + tl.arange(0, KEYS)
        exists = key < key_count
        page = tl.load(row_pages + key // PAGE, exists, 0).to(tl.int64)
        page_at = ((page * KV_HEADS + kv_head) * PAGE * HEAD_DIM)[:, None]
        offset = (key % PAGE)[:, None]
        filled = exists[:, None] & (dim < HEAD_DIM)
        tile_keys = tl.load(keys + page_at + offset * KEY_STRIDE + dim * KEY_DIM_STRIDE, filled, 0.0)
        scores = tl.dot(queries, tl.trans(tile_keys), input_precision="ieee") * scale
        if SOFTCAP > 0:
            scores = SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1)

        key_token = start + key - cached
        is_new = exists & (key >= cached)
        key_ends = tl.load(subtree_ends + key_token, is_new, 2147483647)[None, :]
        key_positions = tl.where(is_new, tl.load(positions + key_token, is_new, 0), key)[None, :]
        visible = (key_token[None, :] <= token) & (token < key_ends) & (key_positions >= oldest)
        # What a wholly masked tile adds is wiped out by the first visible key; a query always sees itself.
        scores = tl.where(visible, scores, -1e30)

        new_top = tl.maximum(top, tl.max(scores, 1))
        rescale = tl.exp(top - new_top)
        weights = tl.exp(scores - new_top[:, None])
        tile_values = tl.load(values + page_at + offset * HEAD_DIM + dim, filled, 0.0)
        weighted_sum = tl.dot(
            weights.to(tile_values.dtype), tile_values, weighted_sum * rescale[:, None], input_precision="ieee"
        )
        top = new_top
        total = total * rescale + tl.sum(weights, 1)

    target = output + (token * KV_HEADS * GROUP + head) * HEAD_DIM + dim
    tl.store(target, weighted_sum / total[:, None], (lane < end) & (dim < HEAD_DIM))
