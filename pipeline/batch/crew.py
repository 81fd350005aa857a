"""A run's workers: as many as there is room and work for, without those that hang or keep failing."""

import logging
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from ..cluster.demand import Demand
from ..cluster.metrics import Metrics
from ..cluster.pool import Answer, Event, Lost, Place, Pool, Ready
from ..errors import RedraftError
from .messages import Report

log = logging.getLogger(__name__)

_LEAST_STALL_SECONDS, _SLOWDOWN = 60, 10  # hung is silent for so many times the longest step so far
_LOADING_SECONDS = 3600  # a download may be slow
_MOST_STRIKES = 5
_OTHER_PLACE_SECONDS = 10
_REVIEW_SECONDS = 1
_NOWHERE = Place("", "")  # of a worker that couldn't start


@dataclass
class _Life:
    placed_at: float = field(default_factory=time.monotonic)
    is_ready: bool = False
    heard_at: float = field(default_factory=time.monotonic)
    progressed_at: float = field(default_factory=time.monotonic)


class Crew:
    """A place gets a strike for each death that no row explains, until a worker there publishes a part."""

    def __init__(
        self, pool: Pool, demand: Demand, stall_seconds: float | str, metrics: Metrics, confirm: Callable[[], None]
    ) -> None:
        """`confirm` raises if the driver itself can't go on."""
        self._pool, self._demand, self._metrics, self._confirm = pool, demand, metrics, confirm
        self._is_adaptive = isinstance(stall_seconds, str)
        self._stall_seconds = _LEAST_STALL_SECONDS if isinstance(stall_seconds, str) else stall_seconds
        self._lives: dict[str, _Life] = {}
        self._have_worked: set[str] = set()  # the workers that have rewritten a row
        self._strikes: Counter[Place] = Counter()
        self._refusals: set[str] = set()
        self._room, self._reviewed_at = demand.workers(), time.monotonic()
        self._wait = (self._reviewed_at, demand.wait_seconds, demand.unmet(demand.wait_seconds))
        self.worker_seconds = 0.0  # since each was ready
        self._counted_at = self._reviewed_at

    def __len__(self) -> int:
        """The workers that hold a place, loading ones too; at least 1."""
        return max(len(self._pool.places), 1)

    def events(self, busy: int, waiting_shards: int) -> list[Event]:
        self._scale(busy, waiting_shards)
        events, now = self._pool.events(timeout=_REVIEW_SECONDS), time.monotonic()
        for worker in self._pool.places.keys() - self._lives.keys():
            self._lives[worker] = _Life()
        self.worker_seconds += (now - self._counted_at) * sum(life.is_ready for life in self._lives.values())
        self._counted_at = now
        for event in events:
            self._note(event, now)
        if now - self._reviewed_at >= _REVIEW_SECONDS:
            hung = {lost.worker: lost for lost in self._review(now)}
            events = [*(event for event in events if event.worker not in hung), *hung.values()]
        return events

    def call(self, worker: str, *arguments: object) -> None:
        self._lives[worker].heard_at = time.monotonic()
        self._pool.call(worker, "advance", *arguments)

    def release(self, worker: str) -> None:
        self._lives.pop(worker, None)
        self._pool.release(worker)

    def has_worked(self, worker: str) -> bool:
        return worker in self._have_worked

    def may_try_a_suspect(self, worker: str) -> bool:
        """After a strike, another shard comes first, since either the place or the suspect may be at fault."""
        return self._strikes[self._pool.places[worker]] % 2 == 0

    def judge(self, lost: Lost, *, among_rows: bool, on_trial: bool) -> None:
        """It was decoding if it died `among_rows`. Raises if the run can't go on."""
        place = lost.place
        self._metrics.count_failure("node" if lost.with_its_node else "storage" if lost.error else "worker")
        if lost.error:
            # It ends the run, unless it may be this node's own: a missing mount, say.
            others = {own.node for own in self._pool.places.values()} - {place and place.node}
            if not place or not others or lost.cause in self._refusals:
                raise lost.error
            self._confirm()
            self._refusals.add(lost.cause)
            self._retire(Place(place.node, ""), lost.error)
            return
        log.warning(f"Lost {lost.worker}: {lost.cause}.")
        place = place or _NOWHERE
        if among_rows and self.has_worked(lost.worker):
            self._strikes[place] *= not on_trial
        elif not lost.with_its_node:
            self._strikes[place] += 1
            failure = RedraftError(f"The workers keep failing. The last cause: {lost.cause}.")
            if not self._have_worked and self._strikes.total() >= _MOST_STRIKES * min(3, self._room):
                raise failure
            if self._strikes[place] >= _MOST_STRIKES and place != _NOWHERE:
                self._retire(place, failure)

    def _retire(self, place: Place, reason: RedraftError) -> None:
        log.warning(f"Retired {place.slot or 'all workers'} of node {place.node[:8]}. {reason}")
        self._pool.retire(place)
        self._wait = (
            time.monotonic(),
            self._demand.wait_seconds if self._demand.scales else _OTHER_PLACE_SECONDS,
            reason,
        )

    def _scale(self, busy: int, waiting_shards: int) -> None:
        workers = self._pool.workers
        for _ in range(min(self._room, busy + waiting_shards) - len(workers)):
            self._pool.add_worker()
        for worker in [] if waiting_shards else workers:
            if worker not in self._lives or not self._lives[worker].is_ready:  # it would find nothing to do
                self.release(worker)

    def _note(self, event: Event, now: float) -> None:
        if isinstance(event, Lost):
            self._lives.pop(event.worker, None)
            return
        life = self._lives[event.worker]
        if self._is_adaptive:
            took = now - life.placed_at if isinstance(event, Ready) else _SLOWDOWN * event.value.longest_step_seconds
            self._stall_seconds = max(self._stall_seconds, took)
        if isinstance(event, Answer):
            report: Report = event.value
            place = self._pool.places[event.worker]
            self._have_worked |= {event.worker} if report.output_tokens else set()
            self._strikes[place] *= not report.receipts
        life.is_ready, life.heard_at = True, now
        if isinstance(event, Ready) or event.value.has_progressed or not event.value.rows_done:  # or it had no shard
            life.progressed_at = now

    def _review(self, now: float) -> list[Lost]:
        self._reviewed_at, self._room = now, self._demand.workers()
        since, seconds, failure = self._wait
        if not self._pool.places and now - since > seconds:
            raise failure
        if self._pool.places and now - since > _OTHER_PLACE_SECONDS:
            seconds = self._demand.replacement_seconds
            self._wait = now, seconds, self._demand.unmet(seconds)
        return [self._end_hung(worker, now) for worker, life in list(self._lives.items()) if self._hangs(life, now)]

    def _hangs(self, life: _Life, now: float) -> bool:
        if not life.is_ready:
            return now - life.placed_at > _LOADING_SECONDS
        # One that answers without progress waits for a read or a write.
        return max(now - life.heard_at, (now - life.progressed_at) / 2) > self._stall_seconds

    def _end_hung(self, worker: str, now: float) -> Lost:
        place, seconds = self._pool.places[worker], now - self._lives[worker].progressed_at
        was_answering = now - self._lives[worker].heard_at <= self._stall_seconds
        if self._is_adaptive and (was_answering or not self._have_worked):  # it may only take longer than is known
            self._stall_seconds *= 2
        self.release(worker)
        return Lost(worker, f"it made no progress for {seconds:.0f} s", place)
