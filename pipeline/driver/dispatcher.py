"""Hands shards to the workers that ask for them, until each shard's part is stored."""

import logging
from collections.abc import Mapping

from ..cluster.metrics import Metrics
from ..cluster.placement import ResourceRequest
from ..cluster.pool import Answer, Pool, Ready
from ..output.lease import Lease
from ..output.manifest import Manifest
from ..output.pending import PendingWork
from ..worker.messages import Receipt, ShardTask, WorkerStatus
from .backlog import Backlog
from .cache_hooks import ShardExchange
from .supervisor import WorkerSupervisor

log = logging.getLogger(__name__)


class Dispatcher:
    """It deals only with living workers. The supervisor starts them, and takes back the shards of those that die."""

    def __init__(
        self,
        pool: Pool,
        request: ResourceRequest,
        manifest: Manifest,
        work: Mapping[int, PendingWork],
        backlog: Backlog,
        lease: Lease,
        stall_seconds: float | str,
    ) -> None:
        self._manifest = manifest
        self._work = work
        self._metrics = Metrics(manifest.run_id)
        self._exchange = ShardExchange()
        self._warned: set[str] = set()
        self.backlog = backlog
        self.supervisor = WorkerSupervisor(pool, request, self.backlog, lease, stall_seconds, self._metrics)
        self.has_had_worker = False
        self.output_tokens = 0

    def poll(self) -> list[Receipt]:
        """Serve the workers for up to a second, and return the receipts of the parts that they have stored."""
        receipts = []
        for event in self.supervisor.poll():
            match event:
                case Ready(worker):
                    # It gets its first shards in a later poll, so that the driver can store the plan in between.
                    self.has_had_worker = True
                    self.backlog.note_done(worker, {})
                    self.supervisor.advance(worker, [], [])
                case Answer(worker, status):
                    receipts += status.receipts
                    self._record(worker, status)
                    self._deal(worker, status.wanted_rows)
        self._metrics.show_state(self.supervisor.worker_count, self.backlog.rows_left)
        return receipts

    def _record(self, worker: str, status: WorkerStatus) -> None:
        self.output_tokens += status.output_tokens
        self.backlog.note_done(worker, status.rows_done)
        self._exchange.note(worker, status)
        for stats, _ in status.receipts:
            tokens = {
                "prompt": stats.prompt_tokens,
                "output": stats.output_tokens,
                "drafted": stats.drafted_tokens,
                "accepted": stats.accepted_tokens,
            }
            self._metrics.count_stored(stats.rows_by_status, tokens)
        for warning in status.warnings:
            if warning not in self._warned:
                self._warned.add(warning)
                log.warning(warning)

    def _deal(self, worker: str, wanted_rows: int) -> None:
        supervisor = self.supervisor
        dealt = self.backlog.deal(
            worker, wanted_rows, supervisor.worker_count, bisect_first=supervisor.may_bisect(worker)
        )
        if self.backlog.held[worker]:
            supervisor.advance(worker, [self._task(shard) for shard in dealt], self._exchange.news_for(worker))
        else:  # an idle actor would keep its node rented
            self.backlog.take_back(worker)
            supervisor.release(worker)

    def _task(self, shard: int) -> ShardTask:
        manifest, pending = self._manifest, self._work[shard]
        bisection = self.backlog.bisection(shard) if self.backlog.is_bisected(shard) else None
        return ShardTask(
            shard,
            manifest.ranges(pending.spans),
            pending.rewrites,
            attempt=self.backlog.attempts[shard],
            amendments=pending.amendments,
            whole_part=manifest.ranges(manifest.shards[shard]) if pending.amends else None,
            groups=bisection.groups() if bisection else None,
            poison_rows=bisection.poison_rows if bisection else {},
        )
