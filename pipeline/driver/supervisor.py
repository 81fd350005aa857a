"""Keeps as many workers running as there is room and work for, and handles each one that dies or hangs."""

import logging
import time
from collections import defaultdict
from typing import NamedTuple

from ..cluster.metrics import Metrics
from ..cluster.placement import ResourceRequest
from ..cluster.pool import Answer, Event, Lost, Pool, Ready, Slot
from ..errors import RedraftError
from ..output.lease import Lease
from ..worker.messages import RowGroup, ShardTask, WorkerStatus
from .backlog import Backlog
from .health import FailureCounts, Watchdog

log = logging.getLogger(__name__)

_CHECK_SECONDS = 1
_OTHER_SLOT_SECONDS = 10  # for a cluster of fixed size to offer another slot, once one is retired
_MOST_SLOTS_KILLED = 3  # by one shard, outside any of its rows


class _SlotDeadline(NamedTuple):
    """The run ends with `failure` if no worker has a slot, so many seconds after `since`."""

    since: float
    seconds: float
    failure: RedraftError


class WorkerSupervisor:
    """`handle_death` is the whole policy for a lost worker. The next `poll` then starts a replacement."""

    def __init__(
        self,
        pool: Pool,
        request: ResourceRequest,
        backlog: Backlog,
        lease: Lease,
        stall_seconds: float | str,
        metrics: Metrics,
    ) -> None:
        self._pool = pool
        self._request = request
        self._backlog = backlog
        self._lease = lease
        self._metrics = metrics
        self._watchdog = Watchdog(stall_seconds)
        self._failures = FailureCounts()
        self._have_worked: set[str] = set()  # the workers that have finished a request
        self._running_groups: dict[str, RowGroup] = {}  # by worker, while it bisects
        self._slots_killed: dict[int, set[Slot | None]] = defaultdict(set)  # by shard
        self._errors_seen: set[str] = set()
        self._most_workers = request.workers()
        self._polled_at = self._checked_at = time.monotonic()
        self._deadline = _SlotDeadline(self._checked_at, request.wait_seconds, request.unmet(request.wait_seconds))
        self.worker_seconds = 0.0  # summed over the workers, since each was ready

    @property
    def worker_count(self) -> int:
        """Those that hold a slot, loading ones too; at least 1."""
        return max(len(self._pool.slots), 1)

    def poll(self) -> list[Ready | Answer]:
        """What living workers have reported, waiting up to a second for it. Raises if the run can't go on."""
        self._scale()
        events = self._pool.events(timeout=_CHECK_SECONDS)
        now = time.monotonic()
        self._watchdog.watch(self._pool.slots, now)
        self.worker_seconds += (now - self._polled_at) * len(self._watchdog.ready)
        self._polled_at = now
        for event in events:
            self._note(event, now)
        if now - self._checked_at >= _CHECK_SECONDS:
            self._checked_at = now
            self._check_cluster(now)
            hung = self._kill_hung_workers(now)
            events = [*(event for event in events if event.worker not in hung), *hung.values()]
        for event in events:
            if isinstance(event, Lost):
                self.handle_death(event)
        return [event for event in events if not isinstance(event, Lost)]

    def advance(self, worker: str, tasks: list[ShardTask], others_shards: list[int]) -> None:
        """Call `Worker.advance`. Its answer comes from a later `poll`."""
        self._watchdog.note_call(worker, time.monotonic())
        self._pool.call(worker, "advance", tasks, others_shards)

    def release(self, worker: str) -> None:
        self._watchdog.forget(worker)
        self._pool.release(worker)

    def may_bisect(self, worker: str) -> bool:
        return self._failures.may_bisect(self._pool.slots[worker])

    def handle_death(self, lost: Lost) -> None:
        """Put the worker's shards back in the queue, and count its death against them, its slot, or neither."""
        held = list(self._backlog.held.get(lost.worker, ()))
        group = self._running_groups.pop(lost.worker, ())
        had_worked = lost.worker in self._have_worked
        # While it bisects a shard, only a group that it has announced can be at fault.
        is_bisecting = any(map(self._backlog.is_bisected, held))
        suspects_rows = bool(group) if is_bisecting else bool(held)

        if not lost.error and not lost.was_preempted:
            for shard in held:
                self._blame_shard(shard, lost, group, had_worked=had_worked, suspects_rows=suspects_rows)
        self._backlog.take_back(lost.worker)
        self._metrics.count_failure("node" if lost.with_its_node else "storage" if lost.error else "worker")

        if lost.error:
            self._handle_error(lost.error, lost.slot)
            return
        log.warning(f"Lost {lost.worker}: {lost.cause}.")
        if suspects_rows and had_worked:
            if group:  # it got past the control row, so its slot works
                self._failures.clear(lost.slot)
        elif not lost.with_its_node:
            self._blame_slot(lost)

    def _blame_shard(self, shard: int, lost: Lost, group: RowGroup, *, had_worked: bool, suspects_rows: bool) -> None:
        """A shard that is blamed often enough is bisected."""
        bisection = self._backlog.bisection(shard)
        if lost.with_its_node and bisection.excuses_lost_node():
            return
        bisection.note_death(group, lost.cause, had_worked=had_worked, is_last=not self._backlog.has_ordinary_shards)
        if not suspects_rows:
            self._slots_killed[shard].add(lost.slot)
        if len(self._slots_killed[shard]) >= _MOST_SLOTS_KILLED:
            raise RedraftError(f"Reading or writing shard {shard} kills every worker. The last cause: {lost.cause}.")

    def _blame_slot(self, lost: Lost) -> None:
        """A slot that is blamed often enough is retired. If nothing has worked anywhere, the run ends."""
        self._failures.add(lost.slot)
        failure = RedraftError(f"The workers keep failing. The last cause: {lost.cause}.")
        if not self._have_worked and self._failures.are_all_bad(self._most_workers):
            raise failure
        if lost.slot and self._failures.is_bad(lost.slot):
            self._retire(lost.slot, failure)

    def _handle_error(self, error: RedraftError, slot: Slot | None) -> None:
        """A worker gave up with a message. That ends the run, unless it may be one node's fault: a missing mount."""
        nodes = {own.node for own in self._pool.slots.values()}
        if not slot or nodes <= {slot.node} or str(error) in self._errors_seen:
            raise error
        self._lease.confirm_with_retries()  # raises if the driver has the same trouble
        self._errors_seen.add(str(error))
        self._retire(slot.whole_node, error)

    def _retire(self, slot: Slot, reason: RedraftError) -> None:
        log.warning(f"Retired {slot.name or 'all workers'} of node {slot.node[:8]}. {reason}")
        self._pool.retire(slot)
        seconds = self._request.wait_seconds if self._request.scales else _OTHER_SLOT_SECONDS
        self._deadline = _SlotDeadline(time.monotonic(), seconds, reason)

    def _scale(self) -> None:
        workers = self._pool.workers
        wanted = min(self._most_workers, len(self._backlog.held) + self._backlog.waiting)
        for _ in range(wanted - len(workers)):
            self._pool.add_worker()
        if not self._backlog.waiting:  # a worker that is still loading would find nothing to do
            for worker in set(workers) - self._watchdog.ready:
                self.release(worker)

    def _note(self, event: Event, now: float) -> None:
        match event:
            case Lost(worker):
                self._watchdog.forget(worker)
            case Ready(worker):
                self._watchdog.note_ready(worker, now)
            case Answer(worker, status):
                self._note_status(worker, status, now)

    def _note_status(self, worker: str, status: WorkerStatus, now: float) -> None:
        has_progressed = status.has_progressed or not status.rows_done  # or it had no shard
        self._watchdog.note_answer(worker, now, status.longest_step_seconds, has_progressed=has_progressed)
        self._running_groups[worker] = status.next_group
        if status.output_tokens:
            self._have_worked.add(worker)
        if status.receipts:
            self._failures.clear(self._pool.slots[worker])

    def _check_cluster(self, now: float) -> None:
        """Follow the nodes that come and go, and end a run that has had no slot for too long."""
        self._most_workers = self._request.workers()
        waited = now - self._deadline.since
        if not self._pool.slots and waited > self._deadline.seconds:
            raise self._deadline.failure
        if self._pool.slots and waited > _OTHER_SLOT_SECONDS:
            seconds = self._request.replacement_seconds
            self._deadline = _SlotDeadline(now, seconds, self._request.unmet(seconds))

    def _kill_hung_workers(self, now: float) -> dict[str, Lost]:
        lost = {}
        for worker, seconds in self._watchdog.hung(now, knows_pace=bool(self._have_worked)).items():
            lost[worker] = Lost(worker, f"it made no progress for {seconds:.0f} s", self._pool.slots[worker])
            self.release(worker)
        return lost
