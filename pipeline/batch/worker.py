"""A worker: reads its shards, keeps one batch full across their borders, and publishes their parts."""

import logging
import os
import resource
import sys
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from logging.handlers import BufferingHandler

import pyarrow as pa
import torch
import transformers

from ..cluster.layout import Seat
from ..domain.fetching import open_static
from ..engine.rewriter import Rewriter
from ..engine.rows import Finished
from ..engine.workset import Workset
from ..errors import RedraftError
from ..storage.files import failing_as
from ..storage.parquet import to_bytes
from .checkpoint import localise
from .folder import OutputFolder
from .messages import Briefing, Order, Report
from .parts import footer_of, with_results
from .reading import ShardReader, ShardRows
from .sharing import TokenSharing
from .statistics import ShardStats, shard_statistics

_REPORT_SECONDS = 1.0
_PIECE_BITS = 32  # a request's id is its shard, then its place among the shard's pieces


@dataclass
class _Shard:
    order: Order
    rows: ShardRows
    work: Workset
    started_at: float
    read_seconds: float
    waited_seconds: float = 0.0  # for which the batch stood empty until this shard was read


class Worker:
    """Reading, tokenizing and writing happen on a second thread, so that the device never waits for them."""

    def __init__(self, briefing: Briefing, seat: Seat) -> None:
        self._warnings = BufferingHandler(sys.maxsize)
        logging.getLogger(__name__.partition(".")[0]).addHandler(self._warnings)
        transformers.logging.disable_progress_bar()
        torch.set_num_threads(seat.threads)
        device = torch.device("cuda:0" if seat.gpus and torch.cuda.is_available() else "cpu")
        if seat.gpus and device.type == "cpu":
            logging.getLogger(__name__).warning(
                "torch can't use the worker's GPU, so it runs on the CPU. Install a CUDA build, or set workers.gpus: 0."
            )

        job = briefing.job
        static, self._cache_version = open_static(briefing.static)
        self._rewriter = Rewriter(
            job.model_copy(update={"model": localise(job.model, briefing.revision)}),
            briefing.templates,
            device,
            today=briefing.today,
            truncate=job.input.on_too_long == "truncate",
            memory_share=seat.gpus if device.type == "cuda" else seat.memory_share,
            static=static,
        )
        self._loop = self._rewriter.new_loop(job.speculation)
        self._briefing, self._name, self._device = briefing, seat.name, device
        self._device_name = f"cuda:{os.environ.get('CUDA_VISIBLE_DEVICES', '0')}" if device.type == "cuda" else "cpu"
        self._reader = ShardReader(briefing.kept, briefing.templates.fields)
        self._folder = OutputFolder(job.output.path)
        self._background = ThreadPoolExecutor(1)
        self._sharing = TokenSharing(self._folder, briefing, self._loop, self._background)
        self._reading: deque[Future[_Shard]] = deque()
        self._decoding: dict[int, _Shard] = {}
        self._writing: deque[Future[ShardStats]] = deque()
        self._rows_done: dict[int, int] = {}
        self._requests_left = 0  # a row that is not yet read counts as one
        pa.array([0])  # pyarrow's first conversion imports much; better now than between two steps

    def advance(self, orders: list[Order], landed: list[int]) -> Report:
        """Take on `orders`, and work until there is a receipt, a need for more rows, or about a second has passed.

        `landed` names shards of other workers, to learn from.
        """
        self._sharing.ask_for(landed)
        for order in orders:
            self._reading.append(self._background.submit(self._read, order))
            self._rows_done[order.shard] = 0
            self._requests_left += order.rows
        deadline, was_wanting, tokens = time.monotonic() + _REPORT_SECONDS, self._wanted() > 0, 0
        while self._reading or self._loop.busy:
            while self._reading and (self._reading[0].done() or not self._loop.busy):
                self._start(self._reading.popleft())
            self._sharing.take_in()
            if self._loop.busy:
                tokens += sum(map(self._finish, self._loop.step()))
            if (
                time.monotonic() > deadline
                or (self._wanted() and not was_wanting)
                or (self._writing and self._writing[0].done())
            ):
                break
        return self._report(tokens)

    def _wanted(self) -> int:
        """Rows that would fill the batch and leave as many again waiting."""
        room = max(0, 2 * self._rewriter.capacity.rows - self._requests_left)
        if self._briefing.job.chunking.max_tokens:  # one row may fill it, so each shard is read before the next comes
            return 0 if self._reading else min(room, 1)
        return room

    def _start(self, reading: Future[_Shard]) -> None:
        asked = time.perf_counter()
        shard = reading.result()
        shard.waited_seconds = time.perf_counter() - asked
        self._requests_left += shard.work.running - shard.order.rows
        self._decoding[shard.order.shard] = shard
        self._loop.add(shard.work.longest_first())
        self._count_done(shard)

    def _finish(self, finished: Finished) -> int:
        shard = self._decoding[finished.id >> _PIECE_BITS]
        shard.work.record(finished)
        self._requests_left -= 1
        self._count_done(shard)
        return len(finished.tokens)

    def _count_done(self, shard: _Shard) -> None:
        self._rows_done[shard.order.shard] = shard.work.rows_done
        if not shard.work.running:
            self._writing.append(self._background.submit(self._write, self._decoding.pop(shard.order.shard)))

    def _report(self, tokens: int) -> Report:
        receipts = []
        while self._writing and (self._writing[0].done() or not (self._reading or self._loop.busy)):
            receipts.append(self._writing.popleft().result())
            del self._rows_done[receipts[-1]["shard"]]
        warnings = [record.getMessage() for record in self._warnings.buffer]
        self._warnings.flush()
        return Report(receipts, dict(self._rows_done), tokens, self._wanted(), warnings)

    def _read(self, order: Order) -> _Shard:
        started_at, started = time.time(), time.perf_counter()
        rows = self._reader.read(order)
        work = self._rewriter.codec.prepare(rows.fields, rows.sources, order.shard << _PIECE_BITS)
        return _Shard(order, rows, work, started_at, time.perf_counter() - started)

    def _write(self, shard: _Shard) -> ShardStats:
        started, job = time.perf_counter(), self._briefing.job
        completions = self._rewriter.codec.complete(shard.work, self._loop.strategies)
        table = with_results(shard.rows.kept, completions, shard.rows.sources, job.output.column, job.prompt.thinking)
        self._sharing.publish(shard.order.shard, shard.work)
        stats: ShardStats = {}

        def footer() -> dict[bytes, bytes]:
            stats.update(
                shard_statistics(
                    completions,
                    shard.waited_seconds,
                    read_seconds=shard.read_seconds,
                    write_seconds=time.perf_counter() - started,
                    shard=shard.order.shard,
                    worker=self._name,
                    device=self._device_name,
                    cache_version=self._cache_version,
                    attempts=shard.order.attempt,
                    peak_memory_bytes=self._peak_memory(),
                    started_at=shard.started_at,
                    finished_at=time.time(),
                )
            )
            return footer_of(self._briefing.run_id, stats)

        data = to_bytes(table, footer)
        with failing_as(RedraftError, f"write to {self._folder.url}"):
            self._folder.publish_part(shard.order.shard, data)
        return stats

    def _peak_memory(self) -> int:
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated(self._device)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
