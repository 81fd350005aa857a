"""A worker: reads its shards, keeps one batch full across their borders, and writes their parts."""

import math
import threading
import time
from collections import Counter, deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from .. import heartbeat
from ..cluster.placement import WorkerResources
from ..output.stats import ShardStats
from .config import WorkerConfig
from .helper import HelperProcess
from .loading import load_rewriter
from .messages import Receipt, RowGroup, ShardTask, WorkerStatus
from .reuse import ReusingBackend
from .text_work import TextWork
from .warning_buffer import WarningBuffer

if TYPE_CHECKING:
    from ..rewrite.group import RequestGroup

_ANSWER_SECONDS = 1.0
_TOKENIZER_MODULE = "transformers.tokenization_utils_tokenizers"  # takes seconds to import


@dataclass
class _Shard:
    task: ShardTask
    requests: "RequestGroup"  # empty if it is bisected
    started_at: float
    read_seconds: float
    waited_seconds: float = 0.0  # for which the batch stood empty until it was read

    @property
    def rows_done(self) -> int:
        """In rows of the input, which may have several rewrites each."""
        return self.task.rows * self.requests.rows_done // max(1, len(self.requests.rows))


@dataclass
class _Bisection:
    """A shard that has killed workers runs alone, one group of rows at a time; see `driver/bisect.py`."""

    shard: _Shard
    waiting: deque[RowGroup]  # the last is empty, since no row is to blame for a death while writing
    announced: RowGroup = ()  # the driver has heard that these rows are next
    # The announced rows pass through these three.
    preparing: "Future[RequestGroup] | None" = None
    requests: "RequestGroup | None" = None
    completing: Future[None] | None = None

    @property
    def awaited(self) -> Future[Any]:
        """While the backend has none of the announced rows."""
        future = self.completing or self.preparing
        assert future
        return future


class Worker:
    """A shard passes through three queues: reading, generating, writing.

    A second thread does the `TextWork`, so that it overlaps with generating. Its heartbeats count as progress, just as
    the backend's steps do. Threads share the GIL, and a GPU would idle while a step waits for it. So on a GPU, the
    second thread only passes that work on to a helper process.
    """

    def __init__(self, config: WorkerConfig, resources: WorkerResources) -> None:
        self._warnings = WarningBuffer()
        config.lease.confirm_with_retries()
        job = config.resolved.job
        self._name = resources.name
        self._splits_rows = bool(job.chunking.max_tokens)
        self._rewrites_per_row = len(job.rewrites)
        self._has_beaten = threading.Event()
        self._background = ThreadPoolExecutor(1, initializer=heartbeat.listen, initargs=(self._has_beaten.set,))
        imports = [_TOKENIZER_MODULE] if config.load is load_rewriter else []
        self._helper = HelperProcess(imports) if resources.gpus else None  # it starts up while the model loads
        self._rewriter = config.load(config.resolved, resources)
        if config.reuse_salt:
            backend = self._rewriter.backend
            self._rewriter.backend = ReusingBackend(backend, config.reuse_salt, config.resolved.cache_version)
        self._text = self._start_text_work(config)
        self._sharing = None
        if config.shares_tokens or config.shares_results:
            from .sharing import Sharing  # imports numba, which the driver does without

            self._sharing = Sharing(config, self._rewriter.backend, self._background)

        self._reading: deque[tuple[ShardTask, Future[_Shard]]] = deque()
        self._generating: list[_Shard] = []
        self._writing: deque[tuple[ShardTask, Future[Receipt]]] = deque()
        self._bisecting: _Bisection | None = None
        self._waited_seconds = 0.0
        self._reported_pauses: Counter[str] = Counter()

    def _start_text_work(self, config: WorkerConfig) -> TextWork:
        codec, info = self._rewriter.codec, self._rewriter.backend.info
        if not self._helper:
            return TextWork(config, codec, info)
        # The helper loads no backend, and another loader may not be fit to pickle.
        return self._helper.build(TextWork, replace(config, load=load_rewriter), codec, info)

    def advance(self, tasks: list[ShardTask], others_shards: list[int]) -> WorkerStatus:
        """Take on `tasks`, and work until a part is stored, more rows are needed, or about a second has passed.

        `others_shards` are shards that other workers have finished, to draft from and to reuse.
        """
        if self._helper:
            self._helper.require_alive()  # it holds the rows, so generating without it would be in vain
        if self._sharing:
            self._sharing.fetch(others_shards)
        self._reading += [(task, self._background.submit(self._read, task)) for task in tasks]
        deadline = time.monotonic() + _ANSWER_SECONDS
        had_enough_rows = not self._wanted_rows()
        tokens = 0
        longest_step = 0.0
        has_progressed = False
        while self._reading or self._generating or self._bisecting or self._writing:
            if self._sharing:
                self._sharing.learn_fetched()
            has_progressed |= self._start_read_shards()
            if self._bisecting and self._advance_bisection(self._bisecting):
                return self._status(tokens, longest_step, has_progressed=True)

            new_tokens = 0
            if self._rewriter.busy:
                started = time.monotonic()
                new_tokens = self._rewriter.step()
                longest_step = max(longest_step, time.monotonic() - started)
                tokens += new_tokens
                has_progressed = True
            elif self._bisecting:
                wait([self._bisecting.awaited], max(0, deadline - time.monotonic()))
            elif not self._generating:
                self._wait_for_storage(deadline)

            if new_tokens or not self._rewriter.busy:  # otherwise no shard can have finished
                self._write_finished_shards()
                if had_enough_rows and self._wanted_rows():
                    break
            if time.monotonic() > deadline or self._has_receipt():
                break
        return self._status(tokens, longest_step, has_progressed=has_progressed)

    def _has_receipt(self) -> bool:
        return bool(self._writing) and self._writing[0][1].done()

    def _wanted_rows(self) -> int:
        """Enough to fill the batch and leave as many again waiting. An unread rewrite counts as one request."""
        unread = self._rewrites_per_row * sum(task.rows for task, _ in self._reading)
        running = sum(shard.requests.running for shard in self._generating)
        room = max(0, 2 * self._rewriter.backend.info.batch_size - unread - running)
        if self._splits_rows:  # one row may fill the batch, so each shard is read before the next is asked for
            return 0 if self._reading else min(room, 1)
        return math.ceil(room / self._rewrites_per_row)

    def _start_read_shards(self) -> bool:
        """Returns whether there were any."""
        unread = len(self._reading)
        while self._reading and self._reading[0][1].done():
            shard = self._reading.popleft()[1].result()
            shard.waited_seconds = self._waited_seconds
            self._waited_seconds = 0.0
            if shard.task.groups is None:
                self._rewriter.start(shard.requests)
                self._generating.append(shard)
            else:
                self._bisecting = _Bisection(shard, deque([*shard.task.groups, ()]))
        return len(self._reading) < unread

    def _wait_for_storage(self, deadline: float) -> None:
        started = time.monotonic()
        awaited: Future[Any] = (self._reading or self._writing)[0][1]
        wait([awaited], max(0, deadline - started))
        if self._reading:
            self._waited_seconds += time.monotonic() - started

    def _write_finished_shards(self) -> None:
        for shard in self._generating:
            if not shard.requests.running:
                self._writing.append((shard.task, self._background.submit(self._write, shard)))
        self._generating = [shard for shard in self._generating if shard.requests.running]

    def _advance_bisection(self, bisection: _Bisection) -> bool:
        """Returns whether the driver must hear of it before the next step, so that it knows which rows to blame."""
        shard = bisection.shard
        if bisection.announced:
            if not self._advance_group(bisection):
                return False
            bisection.preparing = bisection.requests = bisection.completing = None

        if bisection.waiting:
            bisection.announced = bisection.waiting.popleft()
        else:
            self._writing.append((shard.task, self._background.submit(self._write, shard)))
            self._bisecting = None
        return True

    def _advance_group(self, bisection: _Bisection) -> bool:
        """Take the announced rows as far as they can go without waiting. Returns whether they are done."""
        shard = bisection.shard.task.shard
        if bisection.preparing is None:
            bisection.preparing = self._background.submit(self._text.encode, shard, bisection.announced)
        if bisection.requests is None and bisection.preparing.done():
            bisection.requests = bisection.preparing.result()
            self._rewriter.start(bisection.requests)
        if bisection.requests is None or bisection.requests.running:
            return False
        if bisection.completing is None:
            bisection.completing = self._background.submit(self._text.decode, shard, bisection.requests.generations)
        if not bisection.completing.done():
            return False
        bisection.completing.result()  # raises if they failed
        return True

    def _status(self, tokens: int, longest_step: float, *, has_progressed: bool) -> WorkerStatus:
        receipts = []
        while self._has_receipt():
            receipts.append(self._writing.popleft()[1].result())
        rows_done = {task.shard: 0 for task, _ in self._reading}
        if self._bisecting:
            rows_done[self._bisecting.shard.task.shard] = 0
        rows_done |= {shard.task.shard: shard.rows_done for shard in self._generating}
        rows_done |= {task.shard: task.rows for task, _ in self._writing}
        has_beaten = self._has_beaten.is_set()
        self._has_beaten.clear()
        return WorkerStatus(
            receipts=receipts,
            rows_done=rows_done,
            output_tokens=tokens,
            wanted_rows=self._wanted_rows(),
            warnings=self._warnings.take(),
            has_progressed=has_progressed or has_beaten or bool(receipts),
            longest_step_seconds=longest_step,
            next_group=self._bisecting.announced if self._bisecting else (),
        )

    # These two run on the second thread.

    def _read(self, task: ShardTask) -> _Shard:
        started_at = time.time()
        started = time.perf_counter()
        self._text.read(task)
        # Tokenizing may be what kills the worker, so in a bisected shard it waits for each group's turn.
        requests = self._text.encode(task.shard, range(task.rows) if task.groups is None else ())
        return _Shard(task, requests, started_at, read_seconds=time.perf_counter() - started)

    def _write(self, shard: _Shard) -> Receipt:
        started = time.perf_counter()
        task, backend = shard.task, self._rewriter.backend
        if task.groups is None:
            if self._sharing:
                self._sharing.publish(task, shard.requests)
            self._text.decode(task.shard, shard.requests.generations)
        totals = backend.stats()
        pauses = Counter(totals.pauses_by_strategy) - self._reported_pauses
        self._reported_pauses += pauses
        stats = ShardStats(
            shard=task.shard,
            worker=self._name,
            device=backend.info.device,
            backend=backend.info.name,
            kernels=backend.info.kernels,
            attempts=task.attempt,
            amendments=task.amendments,
            pauses_by_strategy=dict(pauses),
            strategy_notes=totals.strategy_notes,
            cache_version=backend.info.cache_version,
            started_at=shard.started_at,
            seconds=shard.waited_seconds,
            seconds_by_phase={"read": shard.read_seconds},
            peak_memory_bytes=totals.peak_memory_bytes,
        )
        return self._text.write(task, stats, started)
