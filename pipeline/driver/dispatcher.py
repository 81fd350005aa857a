"""Hands shards to the workers that ask for them, until each is published."""

import logging
import random
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping

from ..cluster.metrics import Metrics
from ..cluster.pool import Answer, Lost, Ready, Slot
from ..errors import RedraftError
from ..output.manifest import Manifest
from ..output.pending import PendingWork
from ..output.stats import STATUSES, ShardStats
from ..worker.messages import Progress, ShardTask, WorkerStatus
from .bisect import Bisection, Group
from .cache_hooks import TokenExchange
from .supervisor import WorkerSupervisor

log = logging.getLogger(__name__)


class Backlog:
    """`rows` has the rows to compute of each shard."""

    def __init__(self, rows: Mapping[int, int]) -> None:
        self._rows = rows
        self._queue, self._suspects = deque(sorted(rows)), deque[int]()
        self._waiting_rows = sum(rows.values())
        self.held: dict[str, dict[int, int]] = {}  # by ready worker: the rows left in each of its shards
        self.cases: dict[int, Bisection] = {}
        self.attempts: Counter[int] = Counter()
        self.drawn: set[int] = set()  # the shards that were dealt in random order

    @property
    def waiting(self) -> int:
        return len(self._queue) + len(self._suspects)

    @property
    def has_only_suspects(self) -> bool:
        return not self._queue

    @property
    def is_done(self) -> bool:
        return not self.waiting and not any(self.held.values())

    @property
    def rows_left(self) -> int:
        return self._waiting_rows + sum(sum(held.values()) for held in self.held.values())

    def note_done(self, worker: str, rows_done: Mapping[int, int]) -> None:
        self.held[worker] = {shard: self._rows[shard] - done for shard, done in rows_done.items()}

    def deal(self, worker: str, wanted_rows: int, workers: int, *, suspects_first: bool) -> list[int]:
        """In order, but no more than a fair share of what is left: other workers may be loading."""
        held, dealt = self.held[worker], []
        if not held and self._suspects and (suspects_first or not self._queue):
            return [self._take(self._suspects, held)]
        if not self._queue or not wanted_rows or any(self.is_on_trial(shard) for shard in held):
            return []
        room = self.rows_left / workers - sum(held.values())
        is_busy = any(held.values())
        while self._queue and wanted_rows > 0:
            rows = self._rows[self._queue[0]]
            if is_busy and rows / 2 > room:
                break
            dealt.append(self._take(self._queue, held))
            wanted_rows, room, is_busy = wanted_rows - max(1, rows), room - rows, True
        return dealt

    def is_on_trial(self, shard: int) -> bool:
        return shard in self.cases and self.cases[shard].is_on_trial

    def case(self, shard: int) -> Bisection:
        return self.cases.setdefault(shard, Bisection(self._rows[shard]))

    def take_back(self, worker: str) -> None:
        for shard in sorted(self.held.pop(worker, ()), reverse=True):
            (self._suspects if self.is_on_trial(shard) else self._queue).appendleft(shard)
            self._waiting_rows += self._rows[shard]

    def shuffle(self) -> None:
        """Once, so that the shards from here on are a fair sample."""
        if not self.drawn:
            self.drawn = set(self._queue)
            self._queue = deque(random.Random(0).sample(sorted(self.drawn), len(self.drawn)))

    def _take(self, queue: deque[int], held: dict[int, int]) -> int:
        shard = queue.popleft()
        held[shard] = self._rows[shard]
        self._waiting_rows -= self._rows[shard]
        self.attempts[shard] += 1
        return shard


_MOST_PLACES_OF_DEATH = 3  # of one shard, outside any of its rows


class Dispatcher:
    def __init__(
        self, crew: WorkerSupervisor, manifest: Manifest, tasks: Mapping[int, PendingWork], metrics: Metrics
    ) -> None:
        self._crew, self._manifest, self._tasks, self._metrics = crew, manifest, tasks, metrics
        self.backlog = Backlog({shard: task.rows for shard, task in tasks.items()})
        self._rows, self._output_tokens = manifest.rows, 0
        self._gossip = TokenExchange()
        self._trying: dict[str, Group] = {}  # by worker: the rows that it has announced
        self._places_of_death: dict[int, set[Slot | None]] = defaultdict(set)
        self._warned: set[str] = set()
        self._first_ready_at: float | None = None

    def turns(self) -> Iterator[list[ShardStats]]:
        """The receipts of each turn, at least one a second. The first ready worker gets no shard in its own turn."""
        while not self.backlog.is_done:
            receipts = []
            for event in self._crew.events(len(self.backlog.held), self.backlog.waiting):
                match event:
                    case Ready(worker):
                        self._first_ready_at = self._first_ready_at or time.monotonic()
                        self.backlog.note_done(worker, {})
                        self._crew.call(worker, [], [])
                    case Answer(worker, report):
                        receipts += report.receipts
                        self._take_report(worker, report)
                    case Lost():
                        self._take_back(event)
            yield receipts

    def progress(self) -> Progress:
        seconds = None if self._first_ready_at is None else time.monotonic() - self._first_ready_at
        left = self.backlog.rows_left
        self._metrics.show_state(len(self._crew), left)
        return Progress(self._rows, self._rows - left, self._output_tokens, seconds)

    def _take_report(self, worker: str, report: WorkerStatus) -> None:
        self._gossip.note(worker, report)
        self._output_tokens += report.output_tokens
        self._trying[worker] = report.trying
        self.backlog.note_done(worker, report.rows_done)
        for stats in report.receipts:
            tokens = {kind: stats[f"{kind}_tokens"] for kind in ("prompt", "output", "drafted", "accepted")}
            self._metrics.count_stored({status: stats[f"rows_{status}"] for status in STATUSES}, tokens)
        for warning in report.warnings:
            if warning not in self._warned:
                self._warned.add(warning)
                log.warning(warning)
        suspects_first = self._crew.may_try_a_suspect(worker)
        dealt = self.backlog.deal(worker, report.wants_rows, len(self._crew), suspects_first=suspects_first)
        if self.backlog.held[worker]:
            self._crew.call(worker, list(map(self._order, dealt)), self._gossip.news_for(worker))
        else:
            self.backlog.take_back(worker)
            self._crew.release(worker)

    def _order(self, shard: int) -> ShardTask:
        task, files, case = self._tasks[shard], self._manifest.files, self.backlog.cases.get(shard)
        whole = tuple((files[file].name, start, stop) for file, start, stop in self._manifest.shards[shard])
        return ShardTask(
            shard,
            tuple((files[file], start, stop) for file, start, stop in task.spans),
            self.backlog.attempts[shard],
            amendments=task.amendments,
            whole=whole if task.amends else None,
            groups=case.groups() if case and case.is_on_trial else None,
            convicted=case.convicted if case else {},
        )

    def _take_back(self, lost: Lost) -> None:
        held, group = list(self.backlog.held.get(lost.worker, ())), self._trying.pop(lost.worker, ())
        is_unexplained = not held or (self.backlog.is_on_trial(held[0]) and not group)
        had_worked = self._crew.has_worked(lost.worker)
        for shard in [] if lost.error or lost.was_preempted else held:
            case = self.backlog.case(shard)
            if lost.with_its_node and case.excuses_lost_node():
                continue
            case.note_death(group, lost.cause, had_worked=had_worked, is_last=self.backlog.has_only_suspects)
            self._places_of_death[shard] |= {lost.place} if is_unexplained else set()
            if len(self._places_of_death[shard]) >= _MOST_PLACES_OF_DEATH:
                raise RedraftError(
                    f"Reading or writing shard {shard} kills every worker. The last cause: {lost.cause}."
                )
        self.backlog.take_back(lost.worker)
        self._crew.judge(lost, among_rows=not is_unexplained, on_trial=bool(group))
