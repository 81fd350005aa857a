"""Runs a job, or resumes it. The driver may die at any point: all that matters is in the output folder."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from ..cluster.layout import Layout, Seat, choose_layout
from ..cluster.start import Cluster, connect
from ..config.job import Job
from ..domain.spreading import spread_here
from ..errors import JobError, RedraftError
from ..storage.files import failing_as
from .caching import RunCache
from .manifest import Manifest
from .messages import Briefing, Progress
from .preparation import Preparation, prepare
from .staging import stage
from .statistics import ShardStats
from .summary import summarise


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
    prepared: Preparation,
    address: str | None,
    *,
    dry_run: bool,
    on_progress: Callable[[Progress], None] = lambda _: None,
) -> dict[str, Any]:
    started = time.monotonic()
    if not prepared.most_shards:
        manifest = prepared.manifest(None)
        if dry_run:
            return _preview(prepared, manifest, 0)
        return _conclude(prepared, manifest, RunCache(prepared, manifest, spread_here))
    with connect(address) as cluster:
        layout = choose_layout(
            prepared.job.workers, cluster.nodes(), prepared.model.weight_bytes_hint, prepared.most_shards
        )
        manifest = prepared.manifest(layout)
        if dry_run:
            return _preview(prepared, manifest, layout.count)
        return _compute(prepared, manifest, cluster, layout, started, on_progress)


def _compute(
    prepared: Preparation,
    manifest: Manifest,
    cluster: Cluster,
    layout: Layout,
    started: float,
    on_progress: Callable[[Progress], None],
) -> dict[str, Any]:
    # These import Ray, which must wait until `connect` has prepared its environment.
    from ..cluster.pool import Pool
    from ..cluster.tasks import spreading_over
    from .dispatch import Dispatcher

    folder, missing = prepared.folder, _missing(prepared, manifest)
    if not prepared.discards:
        _store_plan(prepared, manifest)
    job, cache = prepared.job, RunCache(prepared, manifest, spreading_over(cluster))
    learns = layout.count > 1 and job.cache.dynamic_mb > 0 and bool(job.speculation.chain())
    briefing = replace(prepared.briefing(manifest), static=cache.pin(), shares_tokens=learns or cache.contributes)
    with closing(Pool(layout, cluster.worker_environment, partial(_build_worker, briefing))) as pool:
        dispatcher = Dispatcher(pool, manifest, missing, min(layout.count, len(missing)))
        try:
            dispatcher.wait_for_first_worker(on_progress)
        except BaseException:
            # A job whose model never loaded leaves no plan behind to refuse its corrected self.
            if not prepared.stored and not prepared.discards:
                folder.discard()
            if not prepared.stored:
                cache.unpin()
            raise
        ready = time.monotonic()
        if prepared.discards:  # only now that the new job is known to work
            folder.discard()
            _store_plan(prepared, manifest)
        try:
            dispatcher.run(on_progress)
        except BaseException:
            with suppress(Exception):
                folder.write_statistics(manifest.run_id, [*prepared.finished.values(), *dispatcher.receipts])
            raise
    return _conclude(prepared, manifest, cache, dispatcher.receipts, ready - started, time.monotonic() - ready)


def _build_worker(briefing: Briefing, seat: Seat) -> Any:
    from .worker import Worker  # imports torch, which the driver never needs

    return Worker(briefing, seat)


def _store_plan(prepared: Preparation, manifest: Manifest) -> None:
    with failing_as(JobError, f"write to the output folder {prepared.folder.url}"):
        prepared.folder.mark_incomplete()
    prepared.folder.write_manifest(manifest, is_first=prepared.stored is None)
    stage(manifest.files, prepared.folder.staged)


def _missing(prepared: Preparation, manifest: Manifest) -> list[int]:
    return [shard for shard in range(len(manifest.shards)) if shard not in prepared.finished]


def _conclude(
    prepared: Preparation,
    manifest: Manifest,
    cache: RunCache,
    receipts: Sequence[ShardStats] = (),
    load_seconds: float = 0.0,
    generate_seconds: float = 0.0,
) -> dict[str, Any]:
    folder, shards = prepared.folder, [*prepared.finished.values(), *receipts]
    published = cache.conclude(shards)
    with failing_as(RedraftError, f"mark {folder.url} as complete, though every shard is stored"):
        if not folder.is_marked_complete() or not folder.has_statistics():
            folder.write_statistics(manifest.run_id, shards)
            folder.mark_complete()
    return {
        **summarise(folder, manifest, shards),
        "cache_version_published": published,
        "shards_computed": len(receipts),
        "output_tokens_computed": sum(stats["output_tokens"] for stats in receipts),
        "load_seconds": load_seconds,
        "generate_seconds": generate_seconds,
    }


def _preview(prepared: Preparation, manifest: Manifest, workers: int) -> dict[str, Any]:
    missing = _missing(prepared, manifest)
    return {
        **summarise(prepared.folder, manifest, prepared.finished.values()),
        "cache_version_published": None,
        "shards_computed": 0,
        "output_tokens_computed": 0,
        "load_seconds": 0.0,
        "generate_seconds": 0.0,
        "shards_to_compute": len(missing),
        "rows_to_compute": sum(map(manifest.shard_rows, missing)),
        "workers": min(workers, len(missing)),
    }
