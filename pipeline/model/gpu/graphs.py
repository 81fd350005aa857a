"""CUDA graphs. In a small step, launching the kernels one by one takes longer than running them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ..kv_cache import KVCache
from ..packed import PackedModel
from ..step import Step, StepLimits, pages_for
from .attention import TritonAttention, layout_for
from .layout import StepBuffer

# Captures a function whose inputs and outputs are at fixed addresses, and returns a function that replays it.
Recorder = Callable[[Callable[[], None]], Callable[[], None]]


def token_buckets(most: int) -> list[int]:
    """The step sizes that get a graph.

    Padding is nearly free while reading the weights bounds a step's time. From 128 tokens on, it is under a quarter.
    """
    buckets = [8]
    while buckets[-1] < most:
        last = buckets[-1]
        increase = min(last, 32) if last < 128 else 2 ** (last.bit_length() - 3)
        buckets.append(last + increase)
    return buckets


class GraphRunner:
    """Pads each step to one of a few fixed shapes, and replays that shape's CUDA graph."""

    @torch.inference_mode()
    def __init__(self, model: PackedModel, cache: KVCache, limits: StepLimits, record: Recorder) -> None:
        self._model = model
        self._cache = cache
        self._rows = limits.rows
        shape = model.shape
        # Prefill tokens need no logits, so larger steps also get graphs that sample a half and a quarter of the tokens.
        layouts = {
            layout_for(shape, tokens, min(tokens // part, limits.samples), limits.rows)
            for tokens in token_buckets(limits.tokens)
            for part in ((1, 2, 4) if tokens >= 128 else (1,))
        }
        self._layouts = sorted(layouts)
        self.sizes = [(layout.tokens, layout.samples) for layout in self._layouts]
        largest = self._layouts[-1]
        most_pages = limits.rows * min(cache.pages, pages_for(limits.context) + 1)
        self._inputs = torch.zeros(largest.size(most_pages), dtype=torch.int32, device=shape.device)
        self._logits = torch.empty(largest.samples, model.vocabulary, dtype=shape.dtype, device=shape.device)
        self._replays = {}
        for layout in reversed(self._layouts):  # the smaller graphs then fit into the largest one's memory
            self._inputs.zero_()
            layout.split(self._inputs).slot_mapping.fill_(-1)
            self._replays[layout] = record(partial(self._run, layout))

    @torch.inference_mode()
    def forward(self, step: Step) -> torch.Tensor:
        """The logits are valid until the next call. A step that fits no graph runs without one."""
        tokens = len(step.tokens)
        samples = len(step.sampled)
        layout = next((fit for fit in self._layouts if fit.tokens >= tokens and fit.samples >= samples), None)
        if layout is None or len(step.row_cached) > self._rows:
            return self._model.forward(self._cache, step)
        array = layout.pack(step)
        if len(array) > len(self._inputs):
            return self._model.forward(self._cache, step)
        self._inputs[: len(array)].copy_(torch.from_numpy(array), non_blocking=True)
        self._replays[layout]()
        return self._logits[:samples]

    def _run(self, layout: StepBuffer) -> None:
        views = layout.split(self._inputs)
        tokens = views.tokens.long()
        positions = views.positions.long()
        sampled = views.sampled.long()
        logits = self._model.run(tokens, positions, sampled, TritonAttention(self._cache, views))
        self._logits[: layout.samples].copy_(logits)


def cuda_recorder() -> Recorder:
    """Its graphs share one pool of memory, so only one may run at a time."""
    return partial(_record, torch.cuda.graph_pool_handle(), torch.cuda.Stream())


def _record(pool: Any, stream: torch.cuda.Stream, work: Callable[[], None]) -> Callable[[], None]:
    stream.wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(stream):
            work()  # compiles, and sets up cuBLAS for this stream
            # A model that reads a value on the host, as some routers do, must fail here and not within a capture.
            torch.cuda.set_sync_debug_mode("error")
            work()
    finally:
        torch.cuda.set_sync_debug_mode("default")
        torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
        work()
    return graph.replay
