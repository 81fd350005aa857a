"""Paged attention for float32 on a CPU. One kernel serves all rows of a step, and reads the KV cache in place."""

import numba
import numpy as np
import torch

from ..attention import Scoring
from ..kv_cache import KVCache, KVShape
from ..step import PAGE, Step
from .simd import FAST_MATH, HAS_AVX512, exp, larger, share_threads_with_torch, tile_product

_BLOCK = 24  # queries that read a page while it is in the L1 cache
# A tile's sums must fit the vector registers. It is _ROWS queries by PAGE lanes, or _WIDE_ROWS by _WIDE.
_ROWS = 12 if HAS_AVX512 else 6
_WIDE_ROWS = 6
_WIDE = 64 if HAS_AVX512 else PAGE
_MASKED = np.float32(-1e30)


def supports(shape: KVShape) -> bool:
    return shape.head_dim % PAGE == 0


class CpuAttention:
    def __init__(self, cache: KVCache, step: Step) -> None:
        self._keys = cache.keys.transpose(-1, -2).numpy()  # [layers, pages, kv_heads, head_dim, PAGE]
        self._values = cache.values.numpy()
        self._step = step
        self._blocks = _query_blocks(step.row_starts, cache.shape.heads // cache.shape.kv_heads)
        longest = int((step.row_cached + np.diff(step.row_starts)).max())
        width = (longest // PAGE | 1) * PAGE + 2 * PAGE
        self._scores = np.empty((share_threads_with_torch(), _BLOCK, width), np.float32)  # scratch for each thread

    def attend(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scoring: Scoring
    ) -> torch.Tensor:
        step = self._step
        keys = self._keys[layer]
        values = self._values[layer]
        _store(key.contiguous().numpy(), value.contiguous().numpy(), step.slot_mapping, keys, values)
        output = torch.empty(query.shape)
        _attend(
            query.contiguous().numpy(),
            keys,
            values,
            output.numpy(),
            self._scores,
            self._blocks,
            step.row_starts,
            step.row_cached,
            step.row_pages,
            step.positions,
            step.subtree_ends,
            float(scoring.scale),
            int(scoring.window),
            float(scoring.softcap),
        )
        return output


@numba.njit(cache=True)
def _query_blocks(row_starts: np.ndarray, group: int) -> np.ndarray:
    """Cut each row's queries into blocks, and return the row, first query and end query of each: [blocks, 3].

    For a given KV head, query q belongs to token q // group and to head q % group of that head's group.
    """
    blocks = np.empty((len(row_starts) + row_starts[-1] * group // _BLOCK, 3), np.int64)
    count = 0
    for row in range(len(row_starts) - 1):
        end = row_starts[row + 1] * group
        for first in range(row_starts[row] * group, end, _BLOCK):
            blocks[count] = row, first, min(first + _BLOCK, end)
            count += 1
    return blocks[:count]


@numba.njit(cache=True, parallel=True, nogil=True)
def _store(key: np.ndarray, value: np.ndarray, slot_mapping: np.ndarray, keys: np.ndarray, values: np.ndarray) -> None:
    for token in numba.prange(len(slot_mapping)):
        page, offset = divmod(slot_mapping[token], PAGE)
        for head in range(key.shape[1]):
            for dim in range(key.shape[2]):
                keys[page, head, dim, offset] = key[token, head, dim]
            for dim in range(key.shape[2]):
                values[page, head, offset, dim] = value[token, head, dim]


@numba.njit(cache=True, parallel=True, nogil=True, error_model="numpy")
def _attend(
    query: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    output: np.ndarray,
    scores: np.ndarray,
    blocks: np.ndarray,
    row_starts: np.ndarray,
    row_cached: np.ndarray,
    row_pages: np.ndarray,
    positions: np.ndarray,
    subtree_ends: np.ndarray,
    scale: float,
    window: int,
    softcap: float,
) -> None:
    threads = len(scores)
    kv_heads = keys.shape[1]
    for thread in numba.prange(threads):
        for task in range(thread, len(blocks) * kv_heads, threads):
            row, first, end = blocks[task // kv_heads]
            _attend_block(
                query,
                keys,
                values,
                output,
                scores[thread],
                task % kv_heads,
                first,
                end,
                row_starts[row],
                row_cached[row],
                row_pages[row],
                positions,
                subtree_ends,
                scale,
                window,
                softcap,
            )


@numba.njit(fastmath=FAST_MATH, error_model="numpy")
def _attend_block(
    query: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    output: np.ndarray,
    scores: np.ndarray,
    kv_head: int,
    first: int,
    end: int,
    start: int,
    cached: int,
    pages: np.ndarray,
    positions: np.ndarray,
    subtree_ends: np.ndarray,
    scale: float,
    window: int,
    softcap: float,
) -> None:
    """Attend with the queries from `first` to `end` of one KV head, in the row whose tokens begin at `start`."""
    kv_heads = keys.shape[1]
    head_dim = keys.shape[2]
    group = query.shape[1] // kv_heads
    count = end - first
    width = scores.shape[1]
    key_count = cached + (end - 1) // group - start + 1
    first_page = max(0, cached - window + 1) // PAGE if window else 0
    end_page = (key_count + PAGE - 1) // PAGE

    # Gather and scale the queries.
    block = np.empty((count, head_dim), np.float32)
    for at in range(count):
        token, member = divmod(first + at, group)
        source = query[token, kv_head * group + member]
        for dim in range(head_dim):
            block[at, dim] = source[dim] * np.float32(scale)

    # scores = queries @ keys, page by page.
    page_size = head_dim * PAGE
    for page in range(first_page, end_page):
        page_at = (pages[page] * kv_heads + kv_head) * page_size
        next_at = (pages[min(page + 1, end_page - 1)] * kv_heads + kv_head) * page_size
        for at in range(0, count, _ROWS):
            tile_product(
                _ROWS,
                PAGE,
                False,
                min(_ROWS, count - at),
                head_dim,
                scores,
                at * width + page * PAGE,
                width,
                block,
                at * head_dim,
                head_dim,
                keys,
                page_at,
                PAGE,
                next_at,
            )

    # The softmax, except for the division by the totals.
    totals = np.empty((count, PAGE), np.float32)
    ones = np.ones(end_page - first_page, np.float32)
    for at in range(count):
        live = scores[at, first_page * PAGE : end_page * PAGE]
        if softcap:
            _soft_cap(live, np.float32(softcap))
        _mask(
            scores[at, : end_page * PAGE],
            first_page * PAGE,
            (first + at) // group,
            start,
            cached,
            positions,
            subtree_ends,
            window,
        )
        _exponentiate(live)
        # Summed lane by lane, so that masked pages, whose number depends on the batch, can't change the rounding.
        start_at = at * width + first_page * PAGE
        tile_product(1, PAGE, False, 1, len(ones), totals, at * PAGE, 0, ones, 0, 0, scores, start_at, PAGE, start_at)

    # block = scores @ values, which reuses the queries' memory.
    block[:] = 0
    wide_dims = head_dim - head_dim % _WIDE
    for page in range(first_page, end_page):
        page_at = (pages[page] * kv_heads + kv_head) * page_size
        next_at = (pages[min(page + 1, end_page - 1)] * kv_heads + kv_head) * page_size
        filled = min(PAGE, key_count - page * PAGE)  # the rest of the page may hold anything
        for at in range(0, count, _WIDE_ROWS):
            for dim in range(0, wide_dims, _WIDE):
                tile_product(
                    _WIDE_ROWS,
                    _WIDE,
                    True,
                    min(_WIDE_ROWS, count - at),
                    filled,
                    block,
                    at * head_dim + dim,
                    head_dim,
                    scores,
                    at * width + page * PAGE,
                    width,
                    values,
                    page_at + dim,
                    head_dim,
                    next_at + dim,
                )
        for at in range(0, count, _ROWS):
            for dim in range(wide_dims, head_dim, PAGE):
                tile_product(
                    _ROWS,
                    PAGE,
                    True,
                    min(_ROWS, count - at),
                    filled,
                    block,
                    at * head_dim + dim,
                    head_dim,
                    scores,
                    at * width + page * PAGE,
                    width,
                    values,
                    page_at + dim,
                    head_dim,
                    next_at + dim,
                )

    # Divide by the totals, and scatter the results.
    for at in range(count):
        token, member = divmod(first + at, group)
        target = output[token, kv_head * group + member]
        total = totals[at].sum()
        for dim in range(head_dim):
            target[dim] = block[at, dim] / total


@numba.njit(fastmath=FAST_MATH, error_model="numpy")
def _soft_cap(scores: np.ndarray, cap: np.float32) -> None:
    for key in range(len(scores)):
        scores[key] = cap * np.tanh(scores[key] / cap)


@numba.njit
def _mask(
    scores: np.ndarray,
    first_key: int,
    token: int,
    start: int,
    cached: int,
    positions: np.ndarray,
    subtree_ends: np.ndarray,
    window: int,
) -> None:
    """Hide the keys that are outside the sliding window, on another branch of the tree, or after `token`."""
    oldest = positions[token] - window + 1 if window else 0
    scores[first_key : max(0, min(oldest, cached))] = _MASKED
    new = scores[cached:]
    ends = subtree_ends[start:]
    new_positions = positions[start:]
    for key in range(token - start):
        new[key] = _MASKED if (ends[key] <= token) | (new_positions[key] < oldest) else new[key]
    new[token - start + 1 :] = _MASKED


@numba.njit(fastmath=FAST_MATH, error_model="numpy")
def _exponentiate(scores: np.ndarray) -> None:
    """Turn scores into softmax's numerators."""
    top = _MASKED
    for key in range(len(scores)):
        top = larger(top, scores[key])
    for key in range(len(scores)):
        scores[key] = exp(scores[key] - top)
