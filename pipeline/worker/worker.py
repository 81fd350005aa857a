"""A worker: reads its shards, keeps one batch full across their borders, and publishes their parts."""

import logging
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from logging.handlers import BufferingHandler
from typing import Any, Protocol

import pyarrow as pa

from ..cluster.placement import WorkerResources
from ..driver.bisect import Group
from ..input.reader import ShardReader, ShardRows
from ..output.lease import confirmed
from ..output.stats import ShardStats
from ..rewrite.completion import Completion
from .messages import ShardTask, WorkerConfig, WorkerStatus
from .writer import PartWriter


class Warnings:
    def __init__(self) -> None:
        self._handler = BufferingHandler(sys.maxsize)
        self._handler.setLevel(logging.WARNING)
        logging.getLogger(__name__.partition(".")[0]).addHandler(self._handler)

    def take(self) -> list[str]:
        records, self._handler.buffer = self._handler.buffer, []
        return [record.getMessage() for record in records]


_REPORT_SECONDS = 1.0


class Decoder(Protocol):
    """A `work` has `running`, its requests that haven't ended, and `rows_done`. Some methods run on a second thread."""

    batch_rows: int

    @property
    def busy(self) -> bool: ...

    def prepare(self, fields: Sequence[Mapping[str, Any]], sources: Sequence[tuple[str, int]]) -> Any: ...

    def start(self, work: Any) -> None: ...

    def step(self) -> int:
        """Returns the tokens of the requests that it ended."""

    def complete(self, work: Any, shard: int | None) -> list[Completion]:
        """With a `shard`, other workers and the domain's cache may learn from it."""

    def learn_from(self, shards: Sequence[int]) -> None: ...

    def facts(self) -> dict[str, Any]:
        """For the statistics of the shard that is being written."""


DecoderMaker = Callable[[WorkerConfig, WorkerResources, Executor], Decoder]


@dataclass
class _Shard:
    order: ShardTask
    rows: ShardRows
    work: Any  # None on trial
    facts: dict[str, Any]


class Worker:
    """Reading, tokenizing and writing happen on a second thread, so that the device never waits for them."""

    def __init__(self, config: WorkerConfig, make_decoder: DecoderMaker, resources: WorkerResources) -> None:
        self._warnings, self._background = Warnings(), ThreadPoolExecutor(1)
        confirmed(config.lease)
        self._decoder = make_decoder(config, resources, self._background)
        self._reader = ShardReader(config.kept, config.setup.templates.fields, is_patient=True)
        self._publisher, self._name = PartWriter(config), resources.name
        self._splits_rows = bool(config.setup.job.chunking.max_tokens)
        self._reading: deque[tuple[ShardTask, Future[_Shard]]] = deque()
        self._decoding: list[_Shard] = []
        self._writing: deque[tuple[ShardTask, Future[ShardStats]]] = deque()
        self._trial: Iterator[bool] | None = None
        self._trying: Group = ()
        self._on_trial = 0  # the shard of `_trial`
        self._waited = 0.0  # for which the batch has stood empty until a shard was read
        pa.array([0])  # pyarrow's first conversion imports much; better now than between two steps

    def advance(self, orders: list[ShardTask], landed: list[int]) -> WorkerStatus:
        """Take on `orders`, and work until there is a receipt, a need for more rows, or about a second has passed.

        `landed` names shards of other workers, to learn from.
        """
        self._decoder.learn_from(landed)
        self._reading += [(order, self._background.submit(self._read, order)) for order in orders]
        deadline, was_wanting = time.monotonic() + _REPORT_SECONDS, self._wanted() > 0
        tokens, longest_step, has_progressed = 0, 0.0, False
        while self._reading or self._decoding or self._trial or self._writing:
            has_progressed |= self._start_what_is_read()
            if self._trial and next(self._trial, True):
                return self._report(tokens, longest_step, has_progressed=True)
            started, ended = time.monotonic(), 0
            if self._decoder.busy:
                ended, has_progressed = self._decoder.step(), True
                tokens, longest_step = tokens + ended, max(longest_step, time.monotonic() - started)
            elif not self._decoding and not self._trial:
                awaited: Future[Any] = (self._reading or self._writing)[0][1]
                wait([awaited], max(0, deadline - started))
                self._waited += (time.monotonic() - started) * bool(self._reading)
            is_wanting = (ended or not self._decoder.busy) and self._write_what_is_decoded() and not was_wanting
            if is_wanting or time.monotonic() > deadline or (self._writing and self._writing[0][1].done()):
                break
        return self._report(tokens, longest_step, has_progressed=has_progressed)

    def _wanted(self) -> int:
        """Rows that would fill the batch and leave as many again waiting. One that isn't read yet is one request."""
        left = sum(order.rows for order, _ in self._reading) + sum(shard.work.running for shard in self._decoding)
        room = max(0, 2 * self._decoder.batch_rows - left)
        if self._splits_rows:  # one row may fill it, so each shard is read before the next comes
            return 0 if self._reading else min(room, 1)
        return room

    def _start_what_is_read(self) -> bool:
        waiting = len(self._reading)
        while self._reading and self._reading[0][1].done():
            shard = self._reading.popleft()[1].result()
            shard.facts["waited_seconds"], self._waited = self._waited, 0.0
            if shard.work is None:
                self._trial, self._on_trial = self._try(shard), shard.order.shard
            else:
                self._decoder.start(shard.work)
                self._decoding.append(shard)
        return len(self._reading) < waiting

    def _write_what_is_decoded(self) -> bool:
        """Returns whether there is room for more rows."""
        for shard in [shard for shard in self._decoding if not shard.work.running]:
            self._writing.append((shard.order, self._background.submit(self._write, shard)))
        self._decoding = [shard for shard in self._decoding if shard.work.running]
        return self._wanted() > 0

    def _try(self, shard: _Shard) -> Iterator[bool]:
        """Runs a suspect shard group by group. Yields whether the driver must hear of it before the next step."""
        fields, sources = shard.rows.fields, shard.rows.sources
        results = {
            row: Completion(text=None, status="error", error=f"the row ended its worker twice: {cause}")
            for row, cause in shard.order.convicted.items()
        }
        for group in shard.order.groups or ():
            self._trying = group
            yield True
            work = self._decoder.prepare([fields[row] for row in group], [sources[row] for row in group])
            self._decoder.start(work)
            while work.running:
                yield False
            results.update(zip(group, self._decoder.complete(work, None), strict=True))
        self._trying = ()
        yield True
        completions = [results[row] for row in range(len(fields))]
        self._writing.append((shard.order, self._background.submit(self._write, shard, completions)))
        self._trial = None

    def _report(self, tokens: int, longest_step: float, *, has_progressed: bool) -> WorkerStatus:
        receipts = []
        while self._writing and self._writing[0][1].done():
            receipts.append(self._writing.popleft()[1].result())
        rows_done = {
            **{order.shard: 0 for order, _ in self._reading},
            **({self._on_trial: 0} if self._trial else {}),
            **{shard.order.shard: shard.work.rows_done for shard in self._decoding},
            **{order.shard: order.rows for order, _ in self._writing},
        }
        warnings = self._warnings.take()
        has_progressed |= bool(receipts or warnings)  # storage that is tried again warns each time
        return WorkerStatus(
            receipts, rows_done, tokens, self._wanted(), warnings, has_progressed, longest_step, self._trying
        )

    def _read(self, order: ShardTask) -> _Shard:
        started_at, started = time.time(), time.perf_counter()
        rows = self._reader.read(order)
        work = self._decoder.prepare(rows.fields, rows.sources) if order.groups is None else None
        facts = {"worker": self._name, "started_at": started_at, "read_seconds": time.perf_counter() - started}
        return _Shard(order, rows, work, facts)

    def _write(self, shard: _Shard, completions: list[Completion] | None = None) -> ShardStats:
        started, order = time.perf_counter(), shard.order
        if completions is None:
            completions = self._decoder.complete(shard.work, order.shard if order.whole is None else None)
        return self._publisher.publish(order, shard.rows, completions, shard.facts | self._decoder.facts(), started)
