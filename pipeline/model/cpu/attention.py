"""Paged attention for float32 on a CPU. One kernel serves all rows of a step, and reads the KV cache in place.

A task is a few tokens of one row, with the group of heads that share one KV head. Each sum runs in the order of its
keys, so no result depends on the rest of the step.
"""

from typing import NamedTuple

import numba
import numpy as np
import torch

from ...compiling import hot
from ..attention import Scoring
from ..kv_cache import KVCache, KVShape
from ..step import PAGE, Step, runs
from .products import PAGES_AHEAD, TILE_LANES, TILE_PAGES, TILE_ROWS, keys_product, values_product
from .simd import aligned_zeros, exponentiate
from .threads import share_threads_with_torch, threaded

_TASK_QUERIES = 36  # they all read a page while it is in the L1 cache
_VALUE_KEYS = 4 * PAGE  # whose values one tile sums before the next tile reads them
_MASKED = np.float32(-1e30)
_ROW, _KV_HEAD, _FIRST, _END = range(4)  # the columns of a task


def supports(shape: KVShape) -> bool:
    return shape.head_dim % PAGE == 0


class _Scratch(NamedTuple):
    """Memory for each thread's current task."""

    block: np.ndarray  # [threads, queries, head_dim] the queries, and later the weighted sums of the values
    scores: np.ndarray  # [threads, queries, keys]
    totals: np.ndarray  # [threads, queries] of the softmax
    reads: np.ndarray  # [threads, pages] the addresses of the pages, in the order in which they are read


class CpuAttention:
    def __init__(self, cache: KVCache, step: Step) -> None:
        shape = cache.shape
        self._keys = cache.keys.transpose(-1, -2).numpy()  # [layers, pages, kv_heads, head_dim, PAGE]
        self._values = cache.values.numpy()
        self._step = step
        self._width = shape.heads * shape.head_dim
        group = shape.heads // shape.kv_heads
        task_tokens = max(1, _TASK_QUERIES // group)
        self._tasks = _tasks(step.row_starts, shape.kv_heads, task_tokens)

        threads = share_threads_with_torch()
        longest = int((step.row_cached + np.diff(step.row_starts)).max())
        pages = (longest // PAGE + TILE_PAGES + PAGES_AHEAD) | 1  # odd, so that rows of scores use other cache sets
        self._scratch = _Scratch(
            block=aligned_zeros((threads, task_tokens * group, shape.head_dim), np.float32),
            scores=aligned_zeros((threads, task_tokens * group, pages * PAGE), np.float32),
            totals=np.zeros((threads, task_tokens * group), np.float32),
            reads=np.zeros((threads, 2 * pages), np.int64),
        )

    def attend(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scoring: Scoring
    ) -> torch.Tensor:
        qkv = torch.cat([query, key, value], 1).flatten(1).numpy()
        return torch.from_numpy(self.attend_joined(layer, qkv, scoring)).view(query.shape)

    def attend_joined(self, layer: int, qkv: np.ndarray, scoring: Scoring, *, only_sampled: bool = False) -> np.ndarray:
        """The same, with each token's queries, keys and values side by side. Returns [tokens, heads * head_dim]."""
        tasks = self._tasks
        if only_sampled:
            samples_before = np.searchsorted(self._step.sampled, tasks[:, _FIRST:])
            tasks = tasks[samples_before[:, 0] < samples_before[:, 1]]
        output = (np.zeros if only_sampled else np.empty)((len(qkv), self._width), np.float32)
        scoring = Scoring(float(scoring.scale), int(scoring.window), float(scoring.softcap))  # or numba compiles again
        _attend(qkv, self._keys[layer], self._values[layer], output, tasks, self._scratch, self._step, scoring)
        return output


def _tasks(row_starts: np.ndarray, kv_heads: int, most_tokens: int) -> np.ndarray:
    """[tasks, 4]. Those that read the same pages follow each other."""
    tokens = np.diff(row_starts).astype(np.int64)
    blocks = -(-tokens // most_tokens)
    rows = np.repeat(np.arange(len(blocks)), blocks * kv_heads)
    heads, block = np.divmod(runs(0, blocks * kv_heads), blocks[rows])
    first = row_starts[rows] + block * most_tokens
    return np.stack([rows, heads, first, np.minimum(first + most_tokens, row_starts[rows + 1])], 1)


@threaded()
def _attend(
    qkv: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    output: np.ndarray,
    tasks: np.ndarray,
    scratch: _Scratch,
    step: Step,
    scoring: Scoring,
) -> None:
    for token in numba.prange(len(qkv)):
        _store(qkv[token, output.shape[1] :], step.slot_mapping[token], keys, values)
    threads = len(scratch.block)
    for thread in numba.prange(threads):
        for at in range(thread, len(tasks), threads):
            later = tasks[min(at + threads, len(tasks) - 1)]
            _run_task(qkv, keys, values, output, tasks[at], later, scratch, thread, step, scoring)


@hot
def _store(key_value: np.ndarray, slot: int, keys: np.ndarray, values: np.ndarray) -> None:
    page, offset = slot // PAGE, slot % PAGE
    kv_heads, head_dim = keys.shape[1], keys.shape[2]
    for head in range(kv_heads):
        key = key_value[head * head_dim :]
        value = key_value[(kv_heads + head) * head_dim :]
        for dim in range(head_dim):
            keys[page, head, dim, offset] = key[dim]
        for dim in range(head_dim):
            values[page, head, offset, dim] = value[dim]


@hot
def _run_task(
    qkv: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    output: np.ndarray,
    task: np.ndarray,
    later: np.ndarray,
    scratch: _Scratch,
    thread: int,
    step: Step,
    scoring: Scoring,
) -> None:
    """Its last reads prefetch the first pages of the task `later`."""
    row, kv_head, first, end = task[_ROW], task[_KV_HEAD], task[_FIRST], task[_END]
    head_dim = keys.shape[2]
    group = output.shape[1] // (keys.shape[1] * head_dim)
    block = scratch.block[thread, : (end - first) * group]
    scores = scratch.scores[thread]
    reads = scratch.reads[thread]
    first_page = _first_page(step, row, scoring.window)
    key_zero = step.row_starts[row] - step.row_cached[row] + first_page * PAGE  # the first key, as an index of tokens
    pages = (end - key_zero + PAGE - 1) // PAGE

    for page in range(pages):
        reads[page] = _address(keys, step.row_pages[row, first_page + page], kv_head)
        reads[pages + page] = _address(values, step.row_pages[row, first_page + page], kv_head)
    for page in range(PAGES_AHEAD + TILE_PAGES):
        at = min(_first_page(step, later[_ROW], scoring.window) + page, step.row_pages.shape[1] - 1)
        reads[2 * pages + page] = _address(keys, step.row_pages[later[_ROW], at], later[_KV_HEAD])

    for token in range(first, end):
        for member in range(group):
            source = qkv[token, (kv_head * group + member) * head_dim :]
            query = block[(token - first) * group + member]
            for dim in range(head_dim):
                query[dim] = source[dim] * np.float32(scoring.scale)
    _score(scores, block, reads, pages)

    fork = step.row_starts[row]  # the tokens before it lead to every token of the task
    while fork < first and step.subtree_ends[fork] >= end:
        fork += 1
    for token in range(first, end):
        for at in range((token - first) * group, (token - first + 1) * group):
            own = scores[at, : pages * PAGE]
            if scoring.softcap:
                _soft_cap(own, np.float32(scoring.softcap))
            _mask(own, first_page * PAGE, key_zero, fork, token, step, scoring.window)
            scratch.totals[thread, at] = exponentiate(own)

    _weigh(block, scores, reads[pages:], end - key_zero)
    for token in range(first, end):
        for member in range(group):
            target = output[token, (kv_head * group + member) * head_dim :]
            sums = block[(token - first) * group + member]
            scale = np.float32(1) / scratch.totals[thread, (token - first) * group + member]
            for dim in range(head_dim):
                target[dim] = sums[dim] * scale


@hot
def _first_page(step: Step, row: int, window: int) -> int:
    return max(0, step.row_cached[row] - window + 1) // PAGE if window else 0


@hot
def _address(pool: np.ndarray, page: int, kv_head: int) -> int:
    return int(np.int64(pool.ctypes.data)) + page * pool.strides[0] + kv_head * pool.strides[1]


@hot
def _score(scores: np.ndarray, queries: np.ndarray, reads: np.ndarray, pages: int) -> None:
    """scores = queries @ keys. The last tile may reach into other pages, whose scores nothing reads."""
    tiles = (len(queries) + TILE_ROWS - 1) // TILE_ROWS
    stride = (PAGE + tiles - 1) // tiles  # each tile prefetches its share of a page
    for page in range(0, pages, TILE_PAGES):
        for tile in range(tiles):
            rows = slice(tile * TILE_ROWS, (tile + 1) * TILE_ROWS)
            prefetch = tile * stride * queries.shape[1], stride
            keys_product(scores[rows, page * PAGE :], queries[rows], reads[page:], prefetch)


@hot
def _weigh(sums: np.ndarray, scores: np.ndarray, reads: np.ndarray, key_count: int) -> None:
    """sums = scores @ values. It stops at `key_count`, since the rest of the last page may hold anything."""
    queries, head_dim = sums.shape
    for at in range(queries):
        for dim in range(head_dim):
            sums[at, dim] = 0
    lanes = PAGE if head_dim % TILE_LANES else TILE_LANES
    tiles = (queries + TILE_ROWS - 1) // TILE_ROWS
    stride = (lanes + tiles - 1) // tiles
    for key in range(0, key_count, _VALUE_KEYS):
        pages = reads[key // PAGE :]
        prefetched = 0
        for first in range(0, queries, TILE_ROWS):
            weights = scores[first : min(first + TILE_ROWS, queries), key : min(key + _VALUE_KEYS, key_count)]
            for dim in range(0, head_dim, lanes):
                target = sums[first:, dim:]
                if lanes == TILE_LANES:
                    values_product(target, weights, pages, (dim, head_dim), (prefetched, stride), TILE_LANES)
                else:
                    values_product(target, weights, pages, (dim, head_dim), (prefetched, stride), PAGE)
                prefetched += stride * PAGE


@hot
def _soft_cap(scores: np.ndarray, cap: np.float32) -> None:
    for key in range(len(scores)):
        scores[key] = cap * np.tanh(scores[key] / cap)


@hot
def _mask(
    scores: np.ndarray, first_position: int, key_zero: int, fork: int, token: int, step: Step, window: int
) -> None:
    """Hide the keys that are outside the sliding window, on another branch of the tree, or after `token`."""
    oldest = step.positions[token] - window + 1 if window else 0
    for key in range(min(oldest - first_position, fork - key_zero)):
        scores[key] = _MASKED
    for other in range(fork, token):
        if step.subtree_ends[other] <= token or step.positions[other] < oldest:
            scores[other - key_zero] = _MASKED
    later = scores[token + 1 - key_zero :]
    for key in range(len(later)):
        later[key] = _MASKED
