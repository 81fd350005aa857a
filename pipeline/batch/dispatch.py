"""Hands shards to the workers that ask for them, until each is published."""

import logging
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable

from ..cluster.pool import Answer, Pool, Ready
from ..errors import RedraftError
from .gossip import Gossip
from .manifest import Manifest
from .messages import Order, Progress, Report
from .statistics import ShardStats

log = logging.getLogger(__name__)

_MOST_ATTEMPTS = 3
_PLACEMENT_SECONDS = 600


class Dispatcher:
    def __init__(self, pool: Pool, manifest: Manifest, shards: Iterable[int], workers: int) -> None:
        self._pool, self._manifest, self._workers = pool, manifest, workers
        self._rows = manifest.rows
        self._queue = deque(sorted(shards))
        self._queued_rows = sum(map(manifest.shard_rows, self._queue))
        self._held: dict[str, dict[int, int]] = {}  # by ready worker: the rows left in each of its shards
        self._gossip = Gossip()
        self._attempts: Counter[int] = Counter()
        self._failed_starts = self._output_tokens = 0
        self._warned: set[str] = set()
        self.receipts: list[ShardStats] = []
        self._first_ready_at: float | None = None
        self._placed_at = time.monotonic()

    def wait_for_first_worker(self, on_progress: Callable[[Progress], None]) -> None:
        """Start the workers. None is given a shard before `run`."""
        for _ in range(self._workers):
            self._pool.add_worker()
        while not self._held:
            self._handle_next(on_progress)
        self._first_ready_at = time.monotonic()

    def run(self, on_progress: Callable[[Progress], None]) -> None:
        while self._queue or any(self._held.values()):
            self._handle_next(on_progress)

    def _handle_next(self, on_progress: Callable[[Progress], None]) -> None:
        event = self._pool.next_event(timeout=1)
        if isinstance(event, Ready):
            self._held[event.worker] = {}
            self._pool.call(event.worker, "advance", [], [])
        elif isinstance(event, Answer):
            self._take_report(event.worker, event.value)
        elif event:
            self._replace(event.worker, event.cause)
        if self._pool.any_placed():
            self._placed_at = time.monotonic()
        elif time.monotonic() - self._placed_at > _PLACEMENT_SECONDS:
            raise RedraftError(f"Ray found no room for a worker in {_PLACEMENT_SECONDS} s. Check `ray status`.")
        on_progress(self._progress())

    def _take_report(self, worker: str, report: Report) -> None:
        self.receipts += report.receipts
        self._gossip.note(worker, report)
        self._output_tokens += report.output_tokens
        self._held[worker] = {
            shard: self._manifest.shard_rows(shard) - done for shard, done in report.rows_done.items()
        }
        for warning in report.warnings:
            if warning not in self._warned:
                self._warned.add(warning)
                log.warning(warning)
        orders = self._deal(self._held[worker], report.wants_rows)
        if self._held[worker]:
            self._pool.call(worker, "advance", orders, self._gossip.news_for(worker))
        else:
            del self._held[worker]
            self._pool.release(worker)

    def _deal(self, held: dict[int, int], wanted: int) -> list[Order]:
        """Shards in ascending order, but no more than a fair share of what is left: other workers may be loading."""
        orders: list[Order] = []
        fair_share = self._rows_left() / len(self._pool) if self._queue and wanted else 0
        while self._queue and wanted > 0:
            shard, rows = self._queue[0], self._manifest.shard_rows(self._queue[0])
            if any(held.values()) and sum(held.values()) + rows / 2 > fair_share:
                break
            self._queue.popleft()
            self._queued_rows -= rows
            self._attempts[shard] += 1
            held[shard], wanted = rows, wanted - rows
            spans = tuple(
                (self._manifest.files[file], start, stop) for file, start, stop in self._manifest.shards[shard]
            )
            orders.append(Order(shard, spans, self._attempts[shard]))
        return orders

    def _replace(self, worker: str, cause: str) -> None:
        if worker not in self._held:
            self._failed_starts += 1
            if self._failed_starts >= _MOST_ATTEMPTS * self._workers:
                raise RedraftError(f"The workers keep failing while they load the model. The last cause: {cause}")
        for shard in sorted(self._held.pop(worker, ()), reverse=True):
            if self._attempts[shard] >= _MOST_ATTEMPTS:
                raise RedraftError(f"Shard {shard} lost its worker {_MOST_ATTEMPTS} times. The last cause: {cause}")
            self._queue.appendleft(shard)
            self._queued_rows += self._manifest.shard_rows(shard)
        log.warning(f"Lost {worker} ({cause}).")
        if self._queue:
            self._pool.add_worker()

    def _rows_left(self) -> int:
        return self._queued_rows + sum(sum(held.values()) for held in self._held.values())

    def _progress(self) -> Progress:
        seconds = None if self._first_ready_at is None else time.monotonic() - self._first_ready_at
        return Progress(self._rows, self._rows - self._rows_left(), self._output_tokens, seconds)
