"""Paged attention in Triton, with tree masks, grouped-query attention, sliding windows and soft caps.

A few long rows would leave most of a GPU idle. So in a small step their keys are split among thread blocks, whose
results are then merged, as in Flash-Decoding.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from ..attention import Scoring
from ..kv_cache import KVCache, KVShape
from ..step import PAGE, Step
from ..transfer import to_device
from .layout import BLOCK_FIELDS, MAX_ROW_PARTS, NARROW, WIDE, StepBuffer, StepViews

_NO_WINDOW = 2**30
_SMALL_STEP = 256  # tokens
_BLOCKS_PER_PROCESSOR = 2  # thread blocks that keep a streaming multiprocessor busy
_PROCESSORS_WITHOUT_GPU = 6  # for Triton's interpreter


def layout_for(shape: KVShape, tokens: int, samples: int, rows: int) -> StepBuffer:
    return StepBuffer(tokens, samples, rows, shape.heads // shape.kv_heads, _most_parts(shape, tokens))


def _most_parts(shape: KVShape, tokens: int) -> int:
    """The blocks of queries that fill the device, each taking one thread block for each KV head. 0 in a large step."""
    if tokens > _SMALL_STEP:
        return 0
    processors = _PROCESSORS_WITHOUT_GPU
    if shape.device.type == "cuda":
        processors = torch.cuda.get_device_properties(shape.device).multi_processor_count
    return _BLOCKS_PER_PROCESSOR * processors // shape.kv_heads


def prepare(cache: KVCache, step: Step) -> "TritonAttention":
    """Attention for a step that runs without a CUDA graph."""
    layout = layout_for(cache.shape, len(step.tokens), 0, len(step.row_cached))
    array = layout.pack(step._replace(sampled=step.sampled[:0]))
    return TritonAttention(cache, layout.split(to_device(array, cache.shape.device)))


class TritonAttention:
    """It reads the step only from `views` on the device, so that a CUDA graph can replay it for another step."""

    def __init__(self, cache: KVCache, views: StepViews) -> None:
        self._cache = cache
        self._views = views
        shape = cache.shape
        self._parts = _most_parts(shape, len(views.tokens))
        # For each query and part of a split row: the output over that part's keys, and the log of its softmax's sum.
        results = max(1, self._parts * WIDE * shape.kv_heads)
        self._part_outputs = torch.empty(results, shape.head_dim, dtype=torch.float32, device=shape.device)
        self._part_logs = torch.empty(results, dtype=torch.float32, device=shape.device)

    def attend(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scoring: Scoring
    ) -> torch.Tensor:
        shape = self._cache.shape
        views = self._views
        keys = self._cache.keys[layer]
        values = self._cache.values[layer]
        query, key, value = (_with_dense_heads(states.to(shape.dtype)) for states in (query, key, value))
        output = query.new_empty(query.shape)
        partial_results = self._part_outputs, self._part_logs, views.part_starts
        store_kernel[len(key), shape.kv_heads](
            key,
            value,
            keys,
            values,
            output,
            views.slot_mapping,
            *key.stride()[:2],
            *value.stride()[:2],
            **store_constants(self._cache),
        )
        for queries, blocks in (NARROW, views.narrow_blocks), (WIDE, views.wide_blocks):
            if len(blocks):
                attend_kernel[len(blocks) // BLOCK_FIELDS, shape.kv_heads](
                    query,
                    keys,
                    values,
                    output,
                    *partial_results,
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
        if self._parts:
            merge_kernel[len(query), shape.kv_heads](output, *partial_results, **merge_constants(shape))
        return output


def _with_dense_heads(states: torch.Tensor) -> torch.Tensor:
    return states if states.stride(2) == 1 else states.contiguous()


def _head_constants(shape: KVShape) -> dict[str, Any]:
    return {
        "KV_HEADS": shape.kv_heads,
        "GROUP": shape.heads // shape.kv_heads,
        "HEAD_DIM": shape.head_dim,
        "DIMS": max(16, triton.next_power_of_2(shape.head_dim)),
    }


def merge_constants(shape: KVShape) -> dict[str, Any]:
    return {**_head_constants(shape), "PARTS": MAX_ROW_PARTS}


def store_constants(cache: KVCache) -> dict[str, Any]:
    return {
        **_head_constants(cache.shape),
        "PAGE": PAGE,
        "KEY_STRIDE": cache.keys.stride(3),
        "KEY_DIM_STRIDE": cache.keys.stride(4),
    }


def attend_constants(cache: KVCache, queries: int, softcap: float) -> dict[str, Any]:
    return {
        **store_constants(cache),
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
    output: tl.tensor,
    slot_mapping: tl.tensor,
    key_token_stride: int,
    key_head_stride: int,
    value_token_stride: int,
    value_head_stride: int,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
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
    real = dim < HEAD_DIM
    if slot < 0:  # a padding token, whose output must be finite although no block attends for it
        for member in range(GROUP):
            tl.store(output + ((token * KV_HEADS + head) * GROUP + member) * HEAD_DIM + dim, 0.0, real)
        return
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
    part_outputs: tl.tensor,
    part_logs: tl.tensor,
    part_starts: tl.tensor,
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
    """One block of queries against one KV head, with an online softmax over its part of the row's keys."""
    block = blocks + tl.program_id(0) * FIELDS
    kv_head = tl.program_id(1)
    first = tl.load(block)
    end = tl.load(block + 1)
    if first >= end:
        return
    start = tl.load(block + 2)
    cached = tl.load(block + 3)
    row_pages = pages + tl.load(block + 4)
    part = tl.load(block + 5)
    parts = tl.load(block + 6)

    lane = first + tl.arange(0, QUERIES)[:, None]
    dim = tl.arange(0, DIMS)[None, :]
    own = tl.minimum(lane, end - 1)  # spare lanes repeat the last query
    token = own // GROUP
    head = kv_head * GROUP + own % GROUP
    queries = tl.load(query + token * token_stride + head * head_stride + dim, dim < HEAD_DIM, 0.0)
    oldest = tl.load(positions + token) - window + 1
    key_count = cached + (end - 1) // GROUP - start + 1

    # The parts share the tiles that hold only cached keys. The last one also takes the tiles with this step's keys.
    first_tile = tl.maximum(0, cached - window + 1) // KEYS
    cached_tiles = cached // KEYS - first_tile

    top = tl.full([QUERIES], -1e30, tl.float32)
    total = tl.zeros([QUERIES], tl.float32)
    weighted_sum = tl.zeros([QUERIES, DIMS], tl.float32)
    for HAS_NEW_KEYS in tl.static_range(2):  # compiled as two loops
        if HAS_NEW_KEYS:
            first_key = cached // KEYS * KEYS
            end_key = tl.where(part == parts - 1, key_count, 0)
        else:
            first_key = (first_tile + cached_tiles * part // parts) * KEYS
            end_key = (first_tile + cached_tiles * (part + 1) // parts) * KEYS
        for tile_start in range(first_key, end_key, KEYS):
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

            if HAS_NEW_KEYS:
                key_token = start + key - cached
                is_new = exists & (key >= cached)
                key_ends = tl.load(subtree_ends + key_token, is_new, 2147483647)[None, :]
                key_positions = tl.where(is_new, tl.load(positions + key_token, is_new, 0), key)[None, :]
                visible = (key_token[None, :] <= token) & (token < key_ends) & (key_positions >= oldest)
            else:
                visible = key[None, :] >= oldest
            # What a wholly masked tile or part adds is wiped out by a visible key; a query always sees itself.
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

    total = tl.maximum(total, 1.0)  # it is less only in a part that a sliding window has left no keys
    attended = weighted_sum / total[:, None]
    is_real = (lane < end) & (dim < HEAD_DIM)
    if parts == 1:
        tl.store(output + (token * KV_HEADS * GROUP + head) * HEAD_DIM + dim, attended, is_real)
    else:
        result = (tl.load(part_starts + token) + part) * KV_HEADS * GROUP + head
        tl.store(part_outputs + result * HEAD_DIM + dim, attended, is_real)
        tl.store(part_logs + result, (top + tl.log(total))[:, None], lane < end)


@triton.jit
def merge_kernel(
    output: tl.tensor,
    part_outputs: tl.tensor,
    part_logs: tl.tensor,
    part_starts: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """The output of a split row's token: the mean of its parts' outputs, weighted by their shares of the softmax."""
    token = tl.program_id(0)
    first = tl.load(part_starts + token)
    end = tl.load(part_starts + token + 1)
    if first >= end:
        return
    part = first + tl.arange(0, PARTS)
    dim = tl.arange(0, DIMS)
    filled = (part < end)[:, None] & (dim < HEAD_DIM)[None, :]
    for member in range(GROUP):
        head = tl.program_id(1) * GROUP + member
        result = part * KV_HEADS * GROUP + head
        logs = tl.load(part_logs + result, part < end, -1e30)
        shares = tl.exp(logs - tl.max(logs))
        outputs = tl.load(part_outputs + result[:, None] * HEAD_DIM + dim[None, :], filled, 0.0)
        merged = tl.sum(outputs * shares[:, None], 0) / tl.sum(shares)
        tl.store(output + (token * KV_HEADS * GROUP + head) * HEAD_DIM + dim, merged, dim < HEAD_DIM)
