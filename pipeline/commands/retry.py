"""`redraft retry`: some rows of a run once more, perhaps with other settings."""

import logging
import os
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ..checkpoints.resolve import pin
from ..cluster.demand import request_resources
from ..cluster.start import connect
from ..config.job import Job
from ..documents.checker import FLAGS
from ..driver.cache_hooks import chosen_version
from ..driver.computing import Computation
from ..errors import JobError, known_names, listing
from ..input.sharding import InputPlan
from ..output.folder import OutputFolder, open_run
from ..output.identity import checks_of, decisive_settings, in_full, stored_commit
from ..output.manifest import Amendment, Manifest, Settings, Span
from ..output.pending import count_rows, current, pending_work, rows_of, spans_of
from ..output.stats import STATUSES, ShardStats
from ..output.status import take_inventory
from ..storage.retrying import with_retries
from ..worker.config import ResolvedJob, job_of_settings, stored_setup
from ..worker.messages import Progress
from .stored import planned_input, stored_job

log = logging.getLogger(__name__)

_FAILED_OR_CUT = ("truncated", "looping", "too_long", "invalid_input", "error")
_SHAPING = ("input.text_column", "output.column", "output.keep_columns", "prompt.thinking")


def retry(
    output: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None = None,
    *,
    statuses: Sequence[str] = (),
    flags: Sequence[str] = (),
    address: str | None = None,
    dry_run: bool = False,
) -> dict[str, Any]:
    """Run the rows with any of these statuses or flags again, and return what `redraft retry --json` prints.

    The default is the rows that failed or were cut. `overrides` change the run's job, as in `Job.load`.
    """
    return retry_rows(output, overrides or {}, statuses, flags, address, dry_run, lambda _: None)


def retry_rows(
    output: str | os.PathLike[str], overrides: Mapping[str, Any], statuses: Sequence[str], flags: Sequence[str],
    address: str | None, dry_run: bool, on_progress: Callable[[Progress], None],
) -> dict[str, Any]:  # fmt: skip
    started = time.monotonic()
    statuses, flags = known_names("status", statuses, STATUSES), known_names("flag", flags, FLAGS)
    folder, earlier = open_run(output)
    job, inventory = stored_job(folder, earlier, overrides), take_inventory(folder, earlier)
    job = job.model_copy(update={"checks": checks_of(job, earlier.settings[0])})
    extension, files = planned_input(job, earlier)
    settings, index = _with_settings(job, earlier, overrides)
    wanted = statuses or (() if flags else _FAILED_OR_CUT)
    rows = _select(folder, earlier, current(earlier, inventory.finished), extension, wanted, flags)
    counts = {"rows_retried": sum(map(count_rows, rows.values())), "settings": index}
    if dry_run:
        return {"output": folder.url, "dry_run": True, **counts}
    amendments = (*earlier.amendments, Amendment(cause="retry", settings=index, rows=rows))
    changes = {"settings": settings, "amendments": amendments, "files": extension.files}
    manifest = earlier.model_copy(update=changes) if rows else earlier

    def setup_for(at: int) -> ResolvedJob:
        base = stored_job(folder, earlier, {}).model_copy(update={"workers": job.workers})
        setup = stored_setup(job if at == index else job_of_settings(base, manifest, at), settings[at], files)
        return replace(setup, static=chosen_version(setup.job, setup.model.revision))

    with folder.leased() as lease:
        folder.require_manifest(earlier)

        def record() -> None:  # only once the settings are known to work
            lease.confirm()
            folder.mark_incomplete()
            folder.write_manifest(manifest)

        computation = Computation(job, folder, manifest, inventory.finished, lease)
        tasks = [
            task
            for task in pending_work(manifest.shards, manifest.amendments, inventory.finished).values()
            if task.amends
        ]
        if tasks:
            weight_bytes = setup_for(tasks[0].settings).weight_bytes_hint
            with connect(address) as cluster:
                computation.compute(
                    request_resources(cluster, job.workers, weight_bytes, len(tasks)),
                    setup_for,
                    started,
                    only_amends=True,
                    on_first_worker=lambda: with_retries(f"write to {folder.url}", record),
                    on_progress=on_progress,
                )
        computation.call |= counts
        return computation.conclude(is_tabled=inventory.is_tabled)


def _with_settings(job: Job, manifest: Manifest, overrides: Mapping[str, Any]) -> tuple[tuple[Settings, ...], int]:
    """The run's settings, with the job's among them at the index."""
    first, model = manifest.settings[0], pin(job.model, stored_commit(job, manifest))
    dtype = first.decisive["model.dtype"] if job.model.dtype == "auto" else job.model.dtype
    if job.model.dtype == "auto" and model.revision != first.decisive["model.revision"] and dtype != "float32":
        dtype = model.gpu_dtype
    decisive = decisive_settings(job, model.revision, dtype)
    moved = ["output.path"] * ("output.path" in overrides)
    if fixed := moved + [key for key in _SHAPING if decisive[key] != first.decisive[key]]:
        raise JobError(f"A retry can't change {listing(fixed)}, since all parts have one place and one schema.")
    for at, settings in enumerate(manifest.settings):
        if in_full(settings) == decisive:
            return manifest.settings, at
    values = job.model_dump(mode="json", exclude_unset=True)
    new = Settings(decisive=decisive, date=first.date, job=values | {"checks": job.checks.model_dump(mode="json")})
    return (*manifest.settings, new), len(manifest.settings)


def _select(
    folder: OutputFolder, manifest: Manifest, finished: Mapping[int, ShardStats], extension: InputPlan,
    statuses: Collection[str], flags: Collection[str],
) -> dict[int, tuple[Span, ...]]:  # fmt: skip
    column, selected, unreadable = manifest.settings[0].decisive["output.column"], {}, set()
    for shard, stats in sorted(finished.items()):
        by_flag = stats.get("rows_by_flag")
        may_have_flag = flags and (by_flag is None or any(flag in by_flag for flag in flags))
        if not may_have_flag and not any(stats[f"rows_{status}"] for status in statuses):
            continue
        part = with_retries(f"read shard {shard}", partial(folder.read_part, shard))
        results = zip(part[f"{column}_status"].to_pylist(), part[f"{column}_flags"].to_pylist(), strict=True)
        chosen = [
            row
            for row, (status, own) in zip(rows_of(manifest.shards[shard]), results, strict=False)
            if status in statuses or any(flag in flags for flag in own)
        ]
        unreadable |= {file for file, _ in chosen if not extension.is_readable(file)}
        if spans := spans_of(row for row in chosen if extension.is_readable(row[0])):
            selected[shard] = spans
    if unreadable:
        names = listing((manifest.files[file].url for file in sorted(unreadable)), 5)
        log.warning(f"Left the rows of {names} as they are, since that input has changed or vanished.")
    return selected
