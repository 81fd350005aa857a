"""A run's workers: as many as there is room and work for, without those that hang or keep failing."""

import logging
import time
from collections.abc import Callable
from typing import NamedTuple

from ..cluster.demand import ResourceRequest
from ..cluster.metrics import Metrics
from ..cluster.pool import Answer, Event, Lost, Pool, Ready, Slot
from ..errors import RedraftError
from ..worker.messages import WorkerStatus
from .health import FailureCounts, Watchdog

log = logging.getLogger(__name__)

_OTHER_PLACE_SECONDS = 10
_REVIEW_SECONDS = 1


class _Wait(NamedTuple):
    """For any place at all."""

    since: float
    seconds: float
    failure: RedraftError


class WorkerSupervisor:
    def __init__(
        self,
        pool: Pool,
        demand: ResourceRequest,
        stall_seconds: float | str,
        metrics: Metrics,
        confirm: Callable[[], None],
    ) -> None:
        """`confirm` raises if the driver itself can't go on."""
        self._pool, self._demand, self._metrics, self._confirm = pool, demand, metrics, confirm
        self._vigil, self._strikes = Watchdog(stall_seconds), FailureCounts()
        self._refusals: set[str] = set()
        self._room, self._reviewed_at = demand.workers(), time.monotonic()
        self._wait = _Wait(self._reviewed_at, demand.wait_seconds, demand.unmet(demand.wait_seconds))
        self.worker_seconds = 0.0  # since each was ready
        self._counted_at = self._reviewed_at

    def __len__(self) -> int:
        """The workers that hold a place, loading ones too; at least 1."""
        return max(len(self._pool.places), 1)

    def events(self, busy: int, waiting_shards: int) -> list[Event]:
        self._scale(busy, waiting_shards)
        events, now = self._pool.events(timeout=_REVIEW_SECONDS), time.monotonic()
        self._vigil.watch(self._pool.places, now)
        self.worker_seconds += (now - self._counted_at) * len(self._vigil.ready)
        self._counted_at = now
        for event in events:
            self._note(event, now)
        if now - self._reviewed_at >= _REVIEW_SECONDS:
            self._review_room(now)
            hung = self._end_hung(now)
            events = [*(event for event in events if event.worker not in hung), *hung.values()]
        return events

    def call(self, worker: str, *arguments: object) -> None:
        self._vigil.note_call(worker, time.monotonic())
        self._pool.call(worker, "advance", *arguments)

    def release(self, worker: str) -> None:
        self._vigil.forget(worker)
        self._pool.release(worker)

    def has_worked(self, worker: str) -> bool:
        return worker in self._strikes.have_worked

    def may_try_a_suspect(self, worker: str) -> bool:
        return self._strikes.may_try_a_suspect(self._pool.places[worker])

    def judge(self, lost: Lost, *, among_rows: bool, on_trial: bool) -> None:
        """It was decoding if it died `among_rows`. Raises if the run can't go on."""
        self._metrics.count_failure("node" if lost.with_its_node else "storage" if lost.error else "worker")
        if lost.error:
            self._judge_refusal(lost.error, lost.place)
            return
        log.warning(f"Lost {lost.worker}: {lost.cause}.")
        if among_rows and self.has_worked(lost.worker):
            if on_trial:
                self._strikes.clear(lost.place)
        elif not lost.with_its_node:
            self._strikes.add(lost.place)
            failure = RedraftError(f"The workers keep failing. The last cause: {lost.cause}.")
            if self._strikes.is_hopeless(self._room):
                raise failure
            if lost.place and self._strikes.is_out(lost.place):
                self._retire(lost.place, failure)

    def _judge_refusal(self, error: RedraftError, place: Slot | None) -> None:
        """It ends the run, unless it may be this node's own: a missing mount, say."""
        nodes = {own.node for own in self._pool.places.values()}
        if not place or nodes <= {place.node} or str(error) in self._refusals:
            raise error
        self._confirm()
        self._refusals.add(str(error))
        self._retire(Slot(place.node, ""), error)

    def _retire(self, place: Slot, reason: RedraftError) -> None:
        log.warning(f"Retired {place.slot or 'all workers'} of node {place.node[:8]}. {reason}")
        self._pool.retire(place)
        seconds = self._demand.wait_seconds if self._demand.scales else _OTHER_PLACE_SECONDS
        self._wait = _Wait(time.monotonic(), seconds, reason)

    def _scale(self, busy: int, waiting_shards: int) -> None:
        workers = self._pool.workers
        for _ in range(min(self._room, busy + waiting_shards) - len(workers)):
            self._pool.add_worker()
        for worker in () if waiting_shards else set(workers) - self._vigil.ready:  # it would find nothing to do
            self.release(worker)

    def _note(self, event: Event, now: float) -> None:
        match event:
            case Lost(worker):
                self._vigil.forget(worker)
            case Ready(worker):
                self._vigil.note_ready(worker, now)
            case Answer(worker, report):
                self._note_report(worker, report, now)

    def _note_report(self, worker: str, report: WorkerStatus, now: float) -> None:
        has_progressed = report.has_progressed or not report.rows_done  # or it had no shard
        self._vigil.note_answer(worker, now, report.longest_step_seconds, has_progressed=has_progressed)
        if report.output_tokens:
            self._strikes.have_worked.add(worker)
        if report.receipts:
            self._strikes.clear(self._pool.places[worker])

    def _review_room(self, now: float) -> None:
        self._reviewed_at, self._room = now, self._demand.workers()
        if not self._pool.places and now - self._wait.since > self._wait.seconds:
            raise self._wait.failure
        if self._pool.places and now - self._wait.since > _OTHER_PLACE_SECONDS:
            seconds = self._demand.replacement_seconds
            self._wait = _Wait(now, seconds, self._demand.unmet(seconds))

    def _end_hung(self, now: float) -> dict[str, Lost]:
        hung = {
            worker: Lost(worker, f"it made no progress for {seconds:.0f} s", self._pool.places[worker])
            for worker, seconds in self._vigil.hung(now, knows_pace=bool(self._strikes.have_worked)).items()
        }
        for worker in hung:
            self.release(worker)
        return hung
