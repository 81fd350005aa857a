"""Runs a job, or resumes it. The driver may die at any point: all that matters is in the output folder."""

import logging
import os
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from ..cluster.demand import ResourceRequest, request_resources
from ..cluster.spreading import spread_here
from ..cluster.start import Cluster, connect
from ..config.job import Job
from ..input.staging import stage
from ..output.lease import Lease
from ..output.manifest import Manifest
from ..output.pending import pending_work
from ..output.status import summarise
from ..storage.retrying import with_retries
from ..worker.config import ResolvedJob
from ..worker.messages import Progress
from .cache_hooks import RunCache
from .computing import IDLE_CALL, Computation
from .plan import RunPlan, prepare

log = logging.getLogger(__name__)


def run(
    job: Job | str | os.PathLike[str], *, address: str | None = None, dry_run: bool = False, restart: bool = False
) -> dict[str, Any]:
    """Run or resume a job or job file, and return what `redraft run --json` prints.

    `restart` discards the job's earlier results without asking. Raises JobError if the job is refused before any
    work, and RedraftError if it can't finish.
    """
    prepared = prepare(job if isinstance(job, Job) else Job.load(job), restart=restart)
    return execute(prepared, address, dry_run=dry_run)


def execute(
    prepared: RunPlan,
    address: str | None,
    *,
    dry_run: bool,
    on_progress: Callable[[Progress], None] = lambda _: None,
) -> dict[str, Any]:
    started = time.monotonic()
    if dry_run:
        return _dry_run(prepared, address)
    with prepared.folder.leased() as lease:
        prepared.folder.require_manifest(prepared.earlier)
        if not prepared.most_shards:
            if (manifest := prepared.manifest(None)) != prepared.stored:  # verify and retry go by the stored job
                with_retries(f"write to {prepared.folder.url}", partial(prepared.folder.write_manifest, manifest))
            computation = Computation(prepared.job, prepared.folder, manifest, prepared.finished, lease)
            return _conclude(prepared, computation, RunCache(prepared, manifest, spread_here))
        with connect(address) as cluster:
            return _compute(prepared, _demand(prepared, cluster, waits=True), lease, started, on_progress)


def store_plan(prepared: RunPlan, manifest: Manifest, lease: Lease) -> None:
    folder, unsound = prepared.folder, prepared.inventory.unsound

    def store() -> None:
        lease.confirm()
        if prepared.discards and prepared.earlier:
            folder.damage.set_aside(unsound)
            folder.discard(prepared.earlier)
        folder.mark_incomplete()
        folder.write_manifest(manifest)
        folder.damage.set_aside(unsound)
        stage(manifest.files, folder.staged)

    for error in unsound.values():
        log.warning(f"{error}. Making it again; the file goes to _redraft/set-aside.")
    with_retries(f"write to the output folder {folder.url}", store)


def _demand(prepared: RunPlan, cluster: Cluster, *, waits: bool) -> ResourceRequest:
    return request_resources(
        cluster, prepared.job.workers, prepared.setup.weight_bytes_hint, prepared.most_shards, waits=waits
    )


def _compute(
    prepared: RunPlan, demand: ResourceRequest, lease: Lease, started: float, on_progress: Callable[[Progress], None]
) -> dict[str, Any]:
    from ..cluster.executor import spreading_over  # imports Ray, which must wait for `connect`

    job, manifest = prepared.job, prepared.manifest(demand.layout)
    if not prepared.discards:
        store_plan(prepared, manifest, lease)
    cache, has_begun = RunCache(prepared, manifest, spreading_over(demand.cluster)), False
    static = cache.pin()
    learns = demand.workers() > 1 and job.cache.dynamic_mb > 0 and bool(job.speculation.chain())

    def setup_for(settings: int) -> ResolvedJob:
        setup = prepared.setup_for(manifest, settings)
        return replace(setup, static=static) if setup.model == prepared.setup.model else setup

    def begin() -> None:
        nonlocal has_begun
        has_begun = True
        if prepared.discards:  # only now that the new job is known to work
            store_plan(prepared, manifest, lease)

    computation = Computation(job, prepared.folder, manifest, prepared.finished, lease)
    options: dict[str, Any] = {"shares_tokens": learns or cache.wants_tokens, "on_progress": on_progress}
    try:
        computation.compute(demand, setup_for, started, on_first_worker=begin, **options)
    except BaseException:
        if not has_begun and not prepared.stored:
            cache.unpin()
            # A job whose model never loaded leaves no plan behind to refuse its corrected self.
            if not prepared.discards and _holds(lease):
                prepared.folder.discard(manifest)
        raise
    return _conclude(prepared, computation, cache)


def _holds(lease: Lease) -> bool:
    try:
        lease.confirm()
    except Exception:  # of storage too, and then nothing can be removed
        return False
    return True


def _conclude(prepared: RunPlan, computation: Computation, cache: RunCache) -> dict[str, Any]:
    computation.call["cache_version_published"] = cache.conclude(list(computation.finished.values()))
    return computation.conclude(is_tabled=prepared.inventory.is_tabled)


def _dry_run(prepared: RunPlan, address: str | None) -> dict[str, Any]:
    layout, workers = None, 0
    if prepared.most_shards:
        with connect(address) as cluster:
            demand = _demand(prepared, cluster, waits=False)
            layout, workers = demand.layout, demand.workers()
    manifest = prepared.manifest(layout)
    tasks = pending_work(manifest.shards, manifest.amendments, prepared.finished)
    return {
        **summarise(prepared.folder, manifest, prepared.finished),
        **IDLE_CALL,
        "shards_to_compute": len(tasks),
        "rows_to_compute": sum(task.rows for task in tasks.values()),
        "workers": min(workers, len(tasks)),
    }
