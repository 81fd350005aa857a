"""`redraft run`: run a job, or resume it."""

import logging
import os
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from ..cluster.executor import map_here, map_on
from ..cluster.forkserver import ForkServer
from ..cluster.placement import ResourceRequest, request_resources
from ..cluster.start import Cluster, connect, preload
from ..config.job import Job
from ..input.staging import stage_in_tasks, stage_input
from ..output.lease import Lease
from ..output.manifest import Manifest
from ..output.pending import pending_work
from ..output.status import summarise
from ..storage.retries import with_retries
from ..worker.config import Loader, WorkerConfig
from ..worker.imports import worker_modules
from ..worker.loading import load_rewriter
from .cache_hooks import RunCache, reuse_salt
from .driver import Driver, ShowProgress, call_summary, show_nothing
from .plan import RunPlan, plan_run

log = logging.getLogger(__name__)


def run(
    job: Job | str | os.PathLike[str], *, address: str | None = None, dry_run: bool = False, restart: bool = False
) -> dict[str, Any]:
    """Run or resume a job or job file, and return what `redraft run --json` prints.

    `restart` discards the job's earlier results without asking. Raises JobError if the job is refused before any
    work, and RedraftError if it can't finish.
    """
    job = job if isinstance(job, Job) else Job.load(job)
    if dry_run:
        return describe_plan(plan_run(job, restart=restart), address)
    with preload(worker_modules(job), address) as forkserver:
        return execute(plan_run(job, restart=restart), address, forkserver=forkserver)


def execute(
    plan: RunPlan,
    address: str | None = None,
    *,
    show_progress: ShowProgress = show_nothing,
    load: Loader = load_rewriter,
    forkserver: ForkServer | None = None,
) -> dict[str, Any]:
    """Carry out a plan, on workers that get their backend from `load`."""
    started = time.monotonic()
    with plan.folder.leased() as lease:
        plan.folder.require_manifest(plan.earlier)
        if not plan.most_shards:
            return _conclude_without_workers(plan, lease, started)
        with connect(address, forkserver) as cluster:
            request = _request_resources(plan, cluster)
            return _run_on_workers(plan, request, lease, load, started, show_progress)


def _run_on_workers(
    plan: RunPlan, request: ResourceRequest, lease: Lease, load: Loader, started: float, show_progress: ShowProgress
) -> dict[str, Any]:
    job = plan.job
    manifest = plan.manifest(request.layout, has_bfloat16=request.cluster.has_bfloat16())
    # Tasks must run now, since the workers may take every core.
    packs = stage_in_tasks(
        manifest.files, plan.folder.staged, lease, map_on(request.cluster), anew=plan.discards_earlier
    )
    # Stored now, the input is staged before any GPU waits for it. With --restart, storing the plan deletes the old
    # results, so it waits until a worker has loaded.
    if not plan.discards_earlier:
        store_plan(plan, manifest, lease)
    cache = RunCache(plan, manifest.run_id, map_on(request.cluster))
    cache_version = cache.pin()
    has_dynamic_cache = job.cache.dynamic_mb > 0 and bool(job.speculation.chain()) and not job.backend.is_server
    workers_learn = has_dynamic_cache and request.workers() > 1
    shares_tokens = workers_learn or cache.wants_tokens

    driver = Driver(job, plan.folder, manifest, plan.inventory, lease, started=started, show_progress=show_progress)
    try:
        while group := driver.next_work_group():
            resolved = plan.resolve(manifest, group.settings_index)
            if resolved.model.revision == plan.resolved.model.revision:  # a retry may have used another model
                resolved = replace(resolved, cache_version=cache_version)
            config = WorkerConfig(
                resolved,
                load,
                manifest.run_id,
                group.settings_index,
                manifest.kept,
                lease,
                shares_tokens,
                reuse_salt=None if group.is_retry else reuse_salt(job, manifest.settings[0].decisive),
                shares_results=job.reuses and (cache.wants_results or request.workers() > 1),
            )
            with driver.start_workers(group, request, config, plan.row_sizes(request.layout)) as dispatcher:
                driver.wait_for_worker(dispatcher)
                if plan.discards_earlier:  # a new run goes round this loop only once
                    store_plan(plan, manifest, lease, new_packs=packs)
                driver.dispatch(dispatcher)
    except BaseException as error:
        driver.abort(error)
        if not driver.has_had_worker and not plan.resumed:
            cache.unpin()
            _withdraw_plan(plan, manifest, lease)
        raise
    published = cache.conclude(driver.finished.values())
    return driver.conclude(cache_version_published=published)


def _conclude_without_workers(plan: RunPlan, lease: Lease, started: float) -> dict[str, Any]:
    """Every part is there. An earlier call may have been cut off just before its end."""
    manifest = plan.manifest(None)
    if manifest != plan.resumed:  # verify and retry go by the stored job
        with_retries(f"write to {plan.folder.url}", partial(plan.folder.write_manifest, manifest))
    cache = RunCache(plan, manifest.run_id, map_here)
    driver = Driver(plan.job, plan.folder, manifest, plan.inventory, lease, started=started)
    published = cache.conclude(driver.finished.values())
    return driver.conclude(cache_version_published=published)


def store_plan(plan: RunPlan, manifest: Manifest, lease: Lease, new_packs: Collection[str] = ()) -> None:
    """Write the manifest and stage the input. With --restart, this is what deletes the earlier results."""
    folder, unsound = plan.folder, plan.inventory.unsound

    def store() -> None:
        lease.confirm()
        if plan.discards_earlier and plan.earlier:
            folder.damage.set_aside(unsound)  # they may be the user's own files, which `discard` would delete
            folder.discard(plan.earlier, kept_packs=new_packs)
        folder.mark_incomplete()
        folder.write_manifest(manifest)
        folder.damage.set_aside(unsound)
        stage_input(manifest.files, folder.staged)

    for error in unsound.values():
        log.warning(f"{error}. Making it again; the file goes to _redraft/set-aside.")
    with_retries(f"write to the output folder {folder.url}", store)


def _withdraw_plan(plan: RunPlan, manifest: Manifest, lease: Lease) -> None:
    """A new job whose model never loaded leaves no manifest behind, which would refuse its corrected version."""
    if not plan.discards_earlier:
        with suppress(Exception):  # the lease is lost or storage is down, and the error at hand says more
            lease.confirm()
            plan.folder.discard(manifest)


def describe_plan(plan: RunPlan, address: str | None) -> dict[str, Any]:
    """What a dry run prints. It writes nothing."""
    layout = None
    workers = 0
    if plan.most_shards:
        with connect(address) as cluster:
            request = _request_resources(plan, cluster, waits=False)
            layout = request.layout
            workers = request.workers()
    manifest = plan.manifest(layout)
    work = pending_work(manifest.shards, manifest.amendments, plan.inventory.finished)
    return {
        **summarise(plan.folder, manifest, plan.inventory.finished),
        **call_summary(),
        "shards_to_compute": len(work),
        "rows_to_compute": sum(pending.output_rows(len(manifest.rewrites)) for pending in work.values()),
        "workers": min(workers, len(work)),
    }


def _request_resources(plan: RunPlan, cluster: Cluster, *, waits: bool = True) -> ResourceRequest:
    resolved = plan.resolved
    return request_resources(cluster, resolved.workers, resolved.weight_bytes, plan.most_shards, waits=waits)
