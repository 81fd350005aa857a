"""One call's work on a run: a pass of workers for each of the settings that its shards still need."""

import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from ..cluster.demand import ResourceRequest
from ..config.job import Job
from ..errors import Unfinished
from ..output.folder import OutputFolder
from ..output.lease import Lease, confirmed
from ..output.manifest import Manifest
from ..output.pending import PendingWork, pending_work
from ..output.stats import ShardStats, compact
from ..output.status import summarise
from ..storage.retrying import with_retries
from ..worker.config import ResolvedJob
from ..worker.messages import Progress, WorkerConfig
from ..worker.worker import Worker
from .limits import RowLimits

if TYPE_CHECKING:
    from .dispatcher import Dispatcher

IDLE_CALL = {
    "cache_version_published": None,
    "shards_computed": 0,
    "output_tokens_computed": 0,
    "load_seconds": 0.0,
    "generate_seconds": 0.0,
}


def make_decoder(*arguments: Any) -> Any:
    from ..worker.decoding import ModelDecoder  # imports torch, which the driver never needs

    return ModelDecoder(*arguments)


class Computation:
    """`finished` is kept up to date."""

    def __init__(
        self, job: Job, folder: OutputFolder, manifest: Manifest, finished: dict[int, ShardStats], lease: Lease
    ) -> None:
        self._job, self._folder, self._manifest, self._lease = job, folder, manifest, lease
        self.finished, self.call = finished, dict[str, Any](IDLE_CALL)
        self._computed: set[int] = set()
        self._worker_seconds = 0.0

    def compute(
        self, demand: ResourceRequest, setup_for: Callable[[int], ResolvedJob], started: float, *, shares_tokens: bool = False,
        only_amends: bool = False, on_first_worker: Callable[[], None], on_progress: Callable[[Progress], None],
    ) -> None:  # fmt: skip
        """`on_first_worker` comes once a model has loaded, before any shard is dealt. Raises Unfinished at a limit."""
        manifest, ready_at = self._manifest, None

        def show(progress: Progress) -> None:
            nonlocal ready_at
            if ready_at is None and progress.seconds is not None:
                on_first_worker()
                ready_at = time.monotonic()
            if ready_at is not None:
                self.call |= {"load_seconds": ready_at - started, "generate_seconds": time.monotonic() - ready_at}
            on_progress(progress)

        try:
            while tasks := self._next_pass(only_amends):
                settings = next(iter(tasks.values())).settings
                config = WorkerConfig(
                    setup_for(settings), manifest.run_id, manifest.kept, settings, self._lease, shares_tokens
                )
                self._run_pass(demand, config, tasks, show, may_stop_early=not only_amends and not settings)
        except BaseException as error:
            with suppress(Exception):  # the footers hold the same, so Ctrl-C needn't wait for a store that may be down
                if self._computed and (isinstance(error, Exception) or self._folder.root.is_local):
                    self._lease.confirm()
                    self._folder.write_table(manifest.run_id, self.finished.values())
            raise

    def conclude(self, *, is_tabled: bool) -> dict[str, Any]:
        """Mark the folder as complete if it is, and within its limits. Returns the summary."""
        folder, manifest = self._folder, self._manifest
        breach = RowLimits(self._job.limits, manifest.rows, self.finished.values()).breach()
        is_whole = not pending_work(manifest.shards, manifest.amendments, self.finished)

        def mark() -> dict[str, Any]:
            self._lease.confirm()
            if self._computed or not is_tabled:
                folder.write_table(manifest.run_id, self.finished.values())
            if breach or not is_whole:
                folder.mark_incomplete()
            elif not folder.is_marked_complete():
                folder.mark_complete()
            return self._summary()

        summary = with_retries(f"conclude the run in {folder.url}, though its parts are stored", mark)
        if breach or not is_whole:
            raise Unfinished(breach or "The run still lacks shards. Run its job to finish it.", summary)
        return summary

    def _summary(self) -> dict[str, Any]:
        return summarise(self._folder, self._manifest, self.finished) | self.call

    def _next_pass(self, only_amends: bool) -> dict[int, PendingWork]:
        tasks = pending_work(self._manifest.shards, self._manifest.amendments, self.finished)
        tasks = {shard: task for shard, task in tasks.items() if task.amends or not only_amends}
        first = min((task.settings for task in tasks.values()), default=0)
        return {shard: task for shard, task in tasks.items() if task.settings == first}

    def _run_pass(
        self, demand: ResourceRequest, config: WorkerConfig, tasks: Mapping[int, PendingWork], show: Callable[[Progress], None],
        *, may_stop_early: bool,
    ) -> None:  # fmt: skip
        # These import Ray, which must wait until `connect` has prepared its environment.
        from ..cluster.metrics import Metrics
        from ..cluster.pool import Pool
        from .dispatcher import Dispatcher
        from .supervisor import WorkerSupervisor

        standing = (stats for shard, stats in self.finished.items() if shard not in tasks)
        limits, metrics = RowLimits(self._job.limits, self._manifest.rows, standing), Metrics(config.run_id)
        build = partial(Worker, config, make_decoder)
        with closing(Pool(demand.layout, demand.cluster.worker_environment, build)) as pool:
            crew = WorkerSupervisor(
                pool, demand, self._job.workers.stall_seconds, metrics, partial(confirmed, self._lease)
            )
            dispatcher = Dispatcher(crew, self._manifest, tasks, metrics)
            for receipts in dispatcher.turns():
                self._take(receipts, dispatcher, limits)
                show(dispatcher.progress())
                if not dispatcher.backlog.is_done:
                    self._respect(limits.foreseen_breach() if may_stop_early else None, crew.worker_seconds)
            self._worker_seconds += crew.worker_seconds

    def _take(self, receipts: list[ShardStats], dispatcher: "Dispatcher", limits: RowLimits) -> None:
        for stats in receipts:
            self.call["output_tokens_computed"] += stats.pop("new_tokens", 0)
            self.finished[shard := stats["shard"]] = compact(stats)
            self._computed.add(shard)
            limits.add(stats, was_drawn=shard in dispatcher.backlog.drawn)
        self.call["shards_computed"] = len(self._computed)
        if receipts and limits.look_bad:
            dispatcher.backlog.shuffle()

    def _respect(self, breach: str | None, worker_seconds: float) -> None:
        hours = self._job.limits.max_worker_hours
        if breach:
            raise Unfinished(f"Stopped early. {breach}", self._summary())
        if hours and self._worker_seconds + worker_seconds > 3600 * hours:
            raise Unfinished(
                f"Stopped at limits.max_worker_hours ({hours:g}). Finished shards are kept; "
                "the same command goes on from there, with as many hours again.",
                self._summary(),
            )
