"""A worker's model, with the rows of several shards in one batch."""

import os
import resource
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from itertools import count
from typing import Any

import torch

from ..cluster.placement import WorkerResources
from ..rewrite.completion import Completion
from ..rewrite.rewriter import Workset
from .loading import load
from .messages import WorkerConfig
from .token_sharing import TokenSharing

_PIECE_BITS = 32  # a request's id is its workset's number, then its place among the set's pieces


class ModelDecoder:
    """See `Decoder`."""

    def __init__(self, config: WorkerConfig, resources: WorkerResources, background: Executor) -> None:
        self._rewriter, [speculation], self._cache_version = load(config.setup, resources)
        self._loop, self._device = self._rewriter.new_loop(speculation), self._rewriter.model.shape.device
        self._sharing = TokenSharing(config, self._loop, background)
        self._numbers, self._running = count(), dict[int, Workset]()
        self._pauses = Counter[str]()  # that a shard's statistics have had
        self.batch_rows = self._rewriter.capacity.rows

    @property
    def busy(self) -> bool:
        return self._loop.busy

    def prepare(self, fields: Sequence[Mapping[str, Any]], sources: Sequence[tuple[str, int]]) -> Workset:
        return self._rewriter.codec.prepare(fields, sources, next(self._numbers) << _PIECE_BITS)

    def start(self, work: Workset) -> None:
        if work.running:
            self._running[work.requests[0].id >> _PIECE_BITS] = work
            self._loop.add(work.longest_first())

    def step(self) -> int:
        self._sharing.take_in()
        tokens = 0
        for finished in self._loop.step():
            work = self._running[finished.id >> _PIECE_BITS]
            work.record(finished)
            tokens += len(finished.tokens)
            if not work.running:
                del self._running[finished.id >> _PIECE_BITS]
        return tokens

    def complete(self, work: Workset, shard: int | None) -> list[Completion]:
        if shard is not None:
            self._sharing.publish(shard, work)
        return self._rewriter.codec.complete(work, self._loop.strategies)

    def learn_from(self, shards: Sequence[int]) -> None:
        self._sharing.ask_for(shards)

    def facts(self) -> dict[str, Any]:
        on_gpu, pauses = self._device.type == "cuda", self._loop.pauses() - self._pauses
        self._pauses += pauses
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return {
            "device": f"cuda:{os.environ.get('CUDA_VISIBLE_DEVICES', '0')}" if on_gpu else "cpu",
            "cache_version": self._cache_version,
            "peak_memory_bytes": torch.cuda.max_memory_allocated(self._device) if on_gpu else peak,
            "strategy_notes": self._loop.notes(),
            "pauses_by_strategy": dict(pauses),
        }
