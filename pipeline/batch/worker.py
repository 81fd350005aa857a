"""A worker: reads its shards, keeps one batch full across their borders, and publishes their parts."""

import logging
import os
import resource
import sys
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from logging.handlers import BufferingHandler

import pyarrow as pa
import torch
import transformers

from ..cluster.layout import Seat
from ..domain.fetching import open_static
from ..engine.codec import Ticket
from ..engine.completion import Completion
from ..engine.rewriter import Rewriter, longest_first
from ..engine.rows import Finished
from ..engine.sampling import row_key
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
_ROW_BITS = 32  # a request's id is its shard, then its row in the shard


@dataclass
class _Shard:
    order: Order
    rows: ShardRows
    prepared: list[Ticket | Completion]
    started_at: float
    read_seconds: float
    finished: dict[int, Finished] = field(default_factory=dict)
    running: int = 0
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
        self._rows_left = 0
        pa.array([0])  # pyarrow's first conversion imports much; better now than between two steps

    def advance(self, orders: list[Order], landed: list[int]) -> Report:
        """Take on `orders`, and work until there is a receipt, a need for more rows, or about a second has passed.

        `landed` names shards of other workers, to learn from.
        """
        self._sharing.ask_for(landed)
        for order in orders:
            self._reading.append(self._background.submit(self._read, order))
            self._rows_done[order.shard] = 0
            self._rows_left += order.rows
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
        return max(0, 2 * self._rewriter.capacity.rows - self._rows_left)

    def _start(self, reading: Future[_Shard]) -> None:
        asked = time.perf_counter()
        shard = reading.result()
        shard.waited_seconds = time.perf_counter() - asked
        tickets = [ticket for ticket in shard.prepared if isinstance(ticket, Ticket)]
        shard.running = len(tickets)
        self._decoding[shard.order.shard] = shard
        self._loop.add(longest_first(tickets))
        self._count_done(shard, len(shard.prepared) - len(tickets))

    def _finish(self, finished: Finished) -> int:
        number, row = divmod(finished.id, 1 << _ROW_BITS)
        shard = self._decoding[number]
        shard.finished[row] = finished
        shard.running -= 1
        self._count_done(shard, 1)
        return len(finished.tokens)

    def _count_done(self, shard: _Shard, rows: int) -> None:
        self._rows_done[shard.order.shard] += rows
        self._rows_left -= rows
        if not shard.running:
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
        ids = [order.shard << _ROW_BITS | row for row in range(order.rows)]
        keys = [row_key(self._briefing.job.sampling.seed, file, row) for file, row in rows.sources]
        prepared = self._rewriter.codec.prepare(rows.fields, ids, keys)
        return _Shard(order, rows, prepared, started_at, time.perf_counter() - started)

    def _write(self, shard: _Shard) -> ShardStats:
        started, job = time.perf_counter(), self._briefing.job
        completions = [
            self._rewriter.codec.complete(ticket, shard.finished[row], self._loop.strategies)
            if isinstance(ticket, Ticket)
            else ticket
            for row, ticket in enumerate(shard.prepared)
        ]
        table = with_results(shard.rows.kept, completions, shard.rows.sources, job.output.column, job.prompt.thinking)
        self._sharing.publish(shard.order.shard, shard.prepared, shard.finished)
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
