"""The attention kernel alone: the bytes of keys and values that it reads in a second. It needs no model."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from pipeline.model.assembly import checked_kernels
from pipeline.model.attention import AttentionFactory, Scoring
from pipeline.model.gpu.device import has_bfloat16
from pipeline.model.kv_cache import KVCache, KVShape
from pipeline.model.slow_paths import SlowPaths
from pipeline.model.step import PAGE, chain_step, pages_for

from .task import Task, show

_CALLS = 20


def measure(task: Task, label: str, seconds: float) -> None:
    device = task.device()
    on_gpu = device.type == "cuda"
    show("device", f"{torch.cuda.get_device_name(device) if on_gpu else 'CPU'}, torch {torch.__version__}")
    memory = torch.ones(2**28 if on_gpu else 2**20, device=device)
    copy_seconds = _seconds(partial(torch.empty_like(memory).copy_, memory), device)
    show("a plain copy", f"{2 * memory.nbytes / copy_seconds / 1e9:,.1f} GB/s, read and written")
    del memory

    half = torch.bfloat16 if has_bfloat16(device) else torch.float16
    heads = task.shape.num_attention_heads, task.shape.num_key_value_heads, task.shape.head_dim
    shape = KVShape(1, *heads, half if on_gpu else torch.float32, device)
    scoring = Scoring(shape.head_dim**-0.5)
    attention = checked_kernels(shape, [scoring], SlowPaths(allowed=False)).attention
    batch = task.rows or 512
    context = task.mean_context
    for rows, cached, tokens in (batch, context, 1), (batch, context, 4), (8, 12 * context, 1), (4, 0, task.tokens_in):
        layer_seconds = _time_layer(attention, shape, scoring, rows, cached, tokens)
        read = rows * (cached + tokens) * shape.page_bytes / PAGE
        show(
            f"{label}, {rows} rows of {cached} + {tokens} tokens",
            f"{read / layer_seconds / 1e9:,.1f} GB/s, {1e3 * layer_seconds:.3f} ms a layer",
        )


def _time_layer(
    attention: AttentionFactory, shape: KVShape, scoring: Scoring, rows: int, cached: int, tokens: int
) -> float:
    pages = np.random.default_rng(0).permutation(rows * pages_for(cached + tokens)).reshape(rows, -1)
    cache = KVCache(shape, pages.size)
    cache.keys.normal_()
    cache.values.normal_()
    query, key, value = (
        torch.randn(rows * tokens, heads, shape.head_dim, dtype=shape.dtype, device=shape.device)
        for heads in (shape.heads, shape.kv_heads, shape.kv_heads)
    )
    prepared = attention(cache, chain_step([[0] * tokens] * rows, [cached] * rows, pages))
    return _seconds(partial(prepared.attend, 0, query, key, value, scoring), shape.device)


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    times = []
    for _ in range(3):  # the first may compile
        started = time.perf_counter()
        for _ in range(_CALLS):
            work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append((time.perf_counter() - started) / _CALLS)
    return min(times)
