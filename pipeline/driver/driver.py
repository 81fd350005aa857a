"""The steps that `run` and `retry` share: start workers, wait for one, dispatch, conclude."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from ..cluster.placement import ResourceRequest
from ..config.job import Job
from ..errors import Unfinished
from ..input.sizes import RowSizes
from ..output.folder import OutputFolder
from ..output.lease import Lease
from ..output.manifest import Manifest
from ..output.pending import PendingWork, pending_work
from ..output.status import Inventory, summarise
from ..storage.retries import with_retries
from ..worker.config import WorkerConfig
from ..worker.worker import Worker
from .backlog import Backlog
from .limits import RowLimits

if TYPE_CHECKING:
    from .dispatcher import Dispatcher


@dataclass(frozen=True)
class Progress:
    rows: int
    rows_done: int
    output_tokens: int  # from the workers that are running now
    seconds: float | None  # since the first of them was ready


ShowProgress = Callable[[Progress], None]


def show_nothing(progress: Progress) -> None:
    pass


def call_summary(
    shards: int = 0, output_tokens: int = 0, load_seconds: float = 0.0, generate_seconds: float = 0.0
) -> dict[str, Any]:
    """The keys of a run's summary that tell of one call, rather than of the whole run."""
    return {
        "cache_version_published": None,
        "shards_computed": shards,
        "output_tokens_computed": output_tokens,
        "load_seconds": load_seconds,
        "generate_seconds": generate_seconds,
    }


class WorkGroup(NamedTuple):
    """The pending work that one set of workers can do. A run has more than one only after a retry."""

    settings_index: int  # into the manifest's settings
    is_retry: bool
    work: dict[int, PendingWork]  # by shard


class Driver:
    """One call's work on a run. It may die at any point, since all that matters is in the output folder."""

    def __init__(
        self,
        job: Job,
        folder: OutputFolder,
        manifest: Manifest,
        inventory: Inventory,
        lease: Lease,
        *,
        started: float,
        show_progress: ShowProgress = show_nothing,
        only_amendments: bool = False,
    ) -> None:
        """`started` is when the call began. With `only_amendments`, parts that are missing stay missing."""
        self._job = job
        self._folder = folder
        self._manifest = manifest
        self._rows = manifest.rows
        self._rewrites_per_row = len(manifest.rewrites)
        self._lease = lease
        self._started = started
        self._show_progress = show_progress
        self._only_amendments = only_amendments
        self._has_stats_table = inventory.has_stats_table
        self.finished = dict(inventory.finished)
        self._computed: set[int] = set()
        self._output_tokens = 0
        self._earlier_worker_seconds = 0.0
        self._first_ready_at: float | None = None
        self._generate_seconds = 0.0

    @property
    def has_had_worker(self) -> bool:
        return self._first_ready_at is not None

    def next_work_group(self) -> WorkGroup | None:
        work = pending_work(self._manifest.shards, self._manifest.amendments, self.finished)
        if self._only_amendments:
            work = {shard: pending for shard, pending in work.items() if pending.amends}
        if not work:
            return None
        first = min((own.settings, own.is_retry) for own in work.values())
        return WorkGroup(*first, {shard: own for shard, own in work.items() if (own.settings, own.is_retry) == first})

    @contextmanager
    def start_workers(
        self, group: WorkGroup, request: ResourceRequest, config: WorkerConfig, sizes: RowSizes | None = None
    ) -> Iterator["Dispatcher"]:
        """The workers end with the block. Without `sizes`, shards are dealt in order."""
        # These import Ray, which must wait until `connect` has prepared its environment.
        from ..cluster.pool import Pool
        from .dispatcher import Dispatcher

        standing = (stats for shard, stats in self.finished.items() if shard not in group.work)
        self._limits = RowLimits(self._job.limits, self._rows, standing)
        self._may_stop_early = not self._only_amendments and group.settings_index == 0
        stall_seconds = self._job.workers.stall_seconds
        backlog = Backlog(
            {shard: pending.rows for shard, pending in group.work.items()},
            {shard: sizes.total(pending.spans) for shard, pending in group.work.items()} if sizes else None,
        )
        with closing(Pool(request.layout, request.cluster.worker_environment, partial(Worker, config))) as pool:
            dispatcher = Dispatcher(pool, request, self._manifest, group.work, backlog, self._lease, stall_seconds)
            yield dispatcher
            self._earlier_worker_seconds += dispatcher.supervisor.worker_seconds

    def wait_for_worker(self, dispatcher: "Dispatcher") -> None:
        """Until one has loaded its model, which shows that the job can work. No shard is dealt yet."""
        while not dispatcher.has_had_worker:
            self._show(dispatcher, seconds=None)
            self._enforce_limits(dispatcher)
            dispatcher.poll()
        self._first_ready_at = self._first_ready_at or time.monotonic()

    def dispatch(self, dispatcher: "Dispatcher") -> None:
        """Until every shard of the group is stored. Raises Unfinished at one of the job's limits."""
        assert self._first_ready_at is not None
        backlog = dispatcher.backlog
        began = time.monotonic()
        while not backlog.is_done:
            self._enforce_limits(dispatcher)
            receipts = dispatcher.poll()
            for stats, new_tokens in receipts:
                self.finished[stats.shard] = stats
                self._computed.add(stats.shard)
                self._output_tokens += new_tokens
                self._limits.add(stats, is_random=stats.shard in backlog.shuffled)
            if receipts and self._limits.look_bad:
                backlog.shuffle()  # to learn whether the rest of the input is as bad
            self._generate_seconds = time.monotonic() - self._first_ready_at
            self._show(dispatcher, seconds=time.monotonic() - began)

    def conclude(self, **more: Any) -> dict[str, Any]:
        """Mark the folder as complete, if it is and keeps its limits. Returns the summary, with `more` in it."""
        manifest = self._manifest
        problem = RowLimits(self._job.limits, self._rows, self.finished.values()).breach()
        if not problem and pending_work(manifest.shards, manifest.amendments, self.finished):
            problem = "The run still lacks shards. Run its job to finish it."
        action = f"conclude the run in {self._folder.url}, though its parts are stored"
        summary = with_retries(action, partial(self._mark, is_complete=not problem)) | more
        if problem:
            raise Unfinished(problem, summary)
        return summary

    def abort(self, error: BaseException) -> None:
        """Instead of `conclude`, after an error: bring `stats.parquet` up to date, if that can be done."""
        # The footers hold the same, so Ctrl-C needn't wait for a remote store that may be down.
        if self._computed and (isinstance(error, Exception) or self._folder.root.is_local):
            with suppress(Exception):
                self._lease.confirm()
                self._folder.write_stats_table(self._manifest.run_id, self.finished.values())

    def _mark(self, *, is_complete: bool) -> dict[str, Any]:
        folder = self._folder
        self._lease.confirm()
        if self._computed or not self._has_stats_table:
            folder.write_stats_table(self._manifest.run_id, self.finished.values())
        if not is_complete:
            folder.mark_incomplete()
        elif not folder.is_marked_complete():
            folder.mark_complete()
        return self._summary()

    def _enforce_limits(self, dispatcher: "Dispatcher") -> None:
        if self._may_stop_early and (breach := self._limits.foreseen_breach()):
            raise Unfinished(f"Stopped early. {breach}", self._summary())
        hours = self._job.limits.max_worker_hours
        if hours and self._earlier_worker_seconds + dispatcher.supervisor.worker_seconds > 3600 * hours:
            raise Unfinished(
                f"Stopped at limits.max_worker_hours ({hours:g}). Finished shards are kept; "
                "the same command goes on from there, with as many hours again.",
                self._summary(),
            )

    def _show(self, dispatcher: "Dispatcher", seconds: float | None) -> None:
        rows_done = self._rows - self._rewrites_per_row * dispatcher.backlog.rows_left
        self._show_progress(Progress(self._rows, rows_done, dispatcher.output_tokens, seconds))

    def _summary(self) -> dict[str, Any]:
        load_seconds = self._first_ready_at - self._started if self._first_ready_at else 0.0
        call = call_summary(len(self._computed), self._output_tokens, load_seconds, self._generate_seconds)
        return summarise(self._folder, self._manifest, self.finished) | call
