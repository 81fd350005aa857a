"""The whole engine, loaded as for a job but with random weights, and timed while its batch is full."""

import copy
import tempfile
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from statistics import median
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import transformers

from pipeline import Engine
from pipeline.backends.native import NativeBackend
from pipeline.config.sections import Sampling
from pipeline.config.speculation import Speculation
from pipeline.engine.loop import DecodeLoop
from pipeline.engine.sampling import greedy
from pipeline.errors import counted
from pipeline.model.gpu.device import has_bfloat16
from pipeline.model.loading import Checkpoint
from pipeline.model.step import chain_step, pages_for
from pipeline.requests import Generation, Request
from pipeline.rewrite.rewriter import Rewriter

from .script import Script, ScriptedSampler, make_tokenizer
from .task import Task, show

_SHARD_ROWS = 64
_MIN_STEPS = 20
_SETTLING_BATCHES = 3  # of rows that finish before prefill and decoding are evenly mixed


@cache
def _load(task: Task) -> tuple[Rewriter, NativeBackend]:
    """Slow paths are allowed, so that a fault is printed with its price."""
    device = task.device()
    if device.type == "cuda":
        torch.cuda.empty_cache()
    config = transformers.AutoConfig.for_model(
        **task.shape._asdict(), tie_word_embeddings=True, bos_token_id=None, eos_token_id=None
    )
    workers = {"batch_size": task.rows or "auto", "allow_slow_paths": True}
    with tempfile.TemporaryDirectory() as folder, patch.object(Checkpoint, "load_weights", _random_weights):
        config.save_pretrained(folder)
        make_tokenizer(task.shape.vocab_size).save_pretrained(folder)
        rewriter = Engine(folder, workers=workers, device=device)._rewriter
    backend = rewriter.backend
    assert isinstance(backend, NativeBackend)
    if device.type == "cuda":  # it computes faster on zeros than on real numbers
        for layer in *backend.runner._cache.keys, *backend.runner._cache.values:
            layer.normal_()
    return rewriter, backend


def _random_weights(checkpoint: Checkpoint, device: torch.device) -> Any:
    dtype = checkpoint.settings.resolve_dtype(
        saved_as="bfloat16", on_gpu=device.type == "cuda", has_bfloat16=has_bfloat16(device)
    )
    torch.manual_seed(0)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(
            copy.deepcopy(checkpoint.config), dtype=getattr(torch, dtype), attn_implementation="eager"
        )
    return model.eval().requires_grad_(False)


def describe_load(task: Task, label: str, seconds: float) -> None:
    started = time.perf_counter()
    _, backend = _load(task)
    info = backend.info
    show(label, f"{time.perf_counter() - started:.0f} s, {backend.model.shape.dtype}")
    show("capacity", f"{info.batch_size} rows, {info.kv_cache_tokens:,} tokens of KV cache")
    show("kernels", "; ".join(f"{part}: {name}" for part, name in info.kernels.items()))


class TextWork:
    """What a worker does on its second thread: it tokenizes each shard's rows, and decodes and checks their outputs."""

    def __init__(self, rewriter: Rewriter, shard_rows: int) -> None:
        self._rewriter = rewriter
        self._shard_rows = shard_rows
        self._thread = ThreadPoolExecutor(1)
        self._shard: list[tuple[Request, Generation]] = []
        self._results: list[Future[float]] = []

    def add(self, request: Request, generation: Generation) -> None:
        self._shard.append((request, generation))
        if len(self._shard) == self._shard_rows:
            self._submit()

    def finish(self) -> str:
        if self._shard:
            self._submit()
        self._thread.shutdown()
        times = [result.result() for result in self._results]
        return f"{1e3 * median(times):.2f} ms of text work a row" if times else "no row finished to be checked"

    def _submit(self) -> None:
        self._results.append(self._thread.submit(self._seconds_a_row, self._shard))
        self._shard = []

    def _seconds_a_row(self, shard: list[tuple[Request, Generation]]) -> float:
        started = time.thread_time()
        decode = self._rewriter.codec.decoder.decode
        rows = [{"text": decode(request.prompt.tolist()).text} for request, _ in shard]
        group = self._rewriter.prepare(rows, [("", 0)] * len(rows))
        for request, (_, generation) in zip(group.requests, shard, strict=True):
            group.record(replace(generation, id=request.id))
        self._rewriter.complete(group)
        return (time.thread_time() - started) / len(shard)


class EndlessJob:
    """A decode loop in which a new row waits for each one that finishes."""

    def __init__(self, task: Task, backend: NativeBackend, sampling: Sampling, drafts: bool, edited: float) -> None:
        rows = backend.capacity.rows
        self._script = Script(task, 2 * rows, edited)
        self.sampler = ScriptedSampler(
            self._script, sampling, rows, backend.model.vocabulary, backend.model.shape.device
        )
        chain = backend.speculator.new_chain(
            Speculation.model_validate({"strategies": "auto" if drafts else "none"}), rows
        )
        cost = copy.deepcopy(backend.cost)
        stopping = replace(backend.stopping, stop_loops=False)
        self._loop = DecodeLoop(
            backend.runner,
            backend.capacity,
            self.sampler,
            stopping,
            chain,
            cost if drafts else None,
            0,
            backend.max_context,
        )
        self._requests: dict[int, Request] = {}
        self._finished_tokens = 0
        for share_left in [*np.linspace(0, 1, rows), *[1.0] * rows]:
            self._add(share_left)

        # A long job's steady mix of prefill and decoding comes only after minutes, unless the model is left out.
        finished = 0
        with patch.object(backend.runner, "forward", lambda _: None), patch.object(cost, "add_step", lambda *_: None):
            while finished < _SETTLING_BATCHES * rows:
                finished += len(self.step())

    @property
    def output_tokens(self) -> int:
        batch = self._loop._rows
        return self._finished_tokens + int((batch.history.lengths - batch.history.prompt_lengths)[batch.live].sum())

    def step(self) -> list[tuple[Request, Generation]]:
        finished = [(self._requests.pop(generation.id), generation) for generation in self._loop.step()]
        for _, generation in finished:
            self._finished_tokens += len(generation.tokens)
            self._add()
        return finished

    def run(self, seconds: float, text_work: TextWork | None = None) -> int:
        """Returns the number of steps."""
        deadline = time.perf_counter() + seconds
        steps = 0
        while steps < _MIN_STEPS or time.perf_counter() < deadline:
            steps += 1
            for request, generation in self.step():
                if text_work:
                    text_work.add(request, generation)
        return steps

    def _add(self, share_left: float = 1.0) -> None:
        request = self._script.request(share_left)
        self._requests[request.id] = request
        self._loop.add([request])


def throughput(
    task: Task,
    label: str,
    seconds: float,
    *,
    sampling: Mapping[str, Any] | None = None,
    drafts: bool = False,
    edited: float = 0.3,
    checks: bool = False,
) -> None:
    rewriter, backend = _load(task)
    job = EndlessJob(task, backend, Sampling(**sampling or {}), drafts, edited)
    job.run(seconds / 5)  # sampling compiles and allocates, and the draft budget learns the real times
    text_work = TextWork(rewriter, min(_SHARD_ROWS, backend.capacity.rows)) if checks else None

    tokens_before = job.output_tokens
    rows_before = job.sampler.decoded_rows
    started = time.perf_counter()
    steps = job.run(seconds, text_work)
    elapsed = time.perf_counter() - started
    tokens = job.output_tokens - tokens_before
    rows = job.sampler.decoded_rows - rows_before

    results = [
        f"{tokens / elapsed:,.0f} output tokens/s",
        f"{1e3 * elapsed / steps:.1f} ms a step",
        f"{rows / steps:.0f} rows",
        f"{tokens / max(1, rows):.2f} tokens a row and step",
    ]
    show(label, ", ".join([*results, text_work.finish()] if text_work else results))


def step_times(task: Task, label: str, seconds: float) -> None:
    """What a draft token costs: a step in which each row verifies 1, 2 or 4 tokens."""
    _, backend = _load(task)
    row_pages = pages_for(task.mean_context + 4)
    full = max(1, min(backend.capacity.rows, backend.runner.pages // row_pages))
    for rows in sorted({1, min(64, full), full}):
        pages = np.arange(rows * row_pages).reshape(rows, -1) % backend.runner.pages
        cells = []
        for tokens in 1, 2, 4:
            step = chain_step([[1] * tokens] * rows, [task.mean_context] * rows, pages)
            times = []
            for _ in range(5):
                started = time.perf_counter()
                greedy(backend.runner.forward(step))
                times.append(time.perf_counter() - started)
            cells.append(f"{1e3 * median(times):.2f}")
        show(f"{label} of {counted(rows, 'row')}, 1 / 2 / 4 tokens each", f"{' / '.join(cells)} ms")
    show("peak memory", f"{backend.stats().peak_memory_bytes / 2**30:.1f} GiB")
