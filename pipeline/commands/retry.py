"""`redraft retry`: some rows of a run once more, perhaps with other settings."""

import logging
import os
import time
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any

from ..checkpoints.served import pin_for_backend
from ..cluster.placement import request_resources
from ..cluster.start import connect
from ..config.job import Job
from ..documents.checks import FLAGS
from ..driver.cache_hooks import with_cache_version
from ..driver.driver import Driver, ShowProgress, show_nothing
from ..errors import JobError, known_names, listing
from ..input.applied import applied_at
from ..input.columns import parse_prompts
from ..input.sharding import InputPlan, match_stored_input
from ..output.folder import OutputFolder, open_run
from ..output.identity import Settings, decisive_settings
from ..output.lease import Lease
from ..output.manifest import Amendment, Manifest
from ..output.pending import Numbers, current, pending_work, rows_of, spans_of
from ..output.stats import ShardStats
from ..output.status import take_inventory
from ..rewrite.completion import CUT, FAILED, STATUSES
from ..storage.files import require_exclusive_writes
from ..storage.retries import with_retries
from ..worker.config import Loader, WorkerConfig, resolve_stored_job
from ..worker.loading import load_rewriter

log = logging.getLogger(__name__)

_SHAPE_THE_PARTS = (
    "input.text_column",
    "output.column",
    "output.keep_columns",
    "prompt.thinking",
    "editing.minimal",
    "sampling.n",
)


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
    return retry_rows(output, overrides or {}, statuses=statuses, flags=flags, address=address, dry_run=dry_run)


def retry_rows(
    output: str | os.PathLike[str],
    overrides: Mapping[str, Any],
    *,
    statuses: Sequence[str] = (),
    flags: Sequence[str] = (),
    address: str | None = None,
    dry_run: bool = False,
    show_progress: ShowProgress = show_nothing,
    load: Loader = load_rewriter,
) -> dict[str, Any]:
    """The chosen rows go into the manifest as an amendment, which the driver then works off as in any run."""
    started = time.monotonic()
    require_exclusive_writes("The output", os.fspath(output))
    statuses = known_names("status", statuses, STATUSES)
    flags = known_names("flag", flags, FLAGS)
    if not statuses and not flags:
        statuses = [*FAILED, *CUT]
    folder, earlier = open_run(output)
    job = earlier.settings[0].without_later_checks(earlier.stored_job(folder.url, overrides))
    inventory = take_inventory(folder, earlier)
    input_plan, files = match_stored_input(job, earlier)
    settings, index = _with_settings(job, earlier, overrides)
    if any(key.startswith(("prompt", "checks")) for key in overrides):
        parse_prompts(job, files, is_stored=index < len(earlier.settings))
    chosen = _select(folder, earlier, current(earlier, inventory.finished), input_plan, statuses, flags)
    counts = {"rows_retried": sum(len(own) for rows in chosen.values() for own in rows.values()), "settings": index}
    if dry_run:
        return {"output": folder.url, "dry_run": True, **counts}

    manifest = earlier.model_copy(update={"files": input_plan.files})
    if chosen:
        rows = {shard: spans_of(own) for shard, own in chosen.items()}
        rewrites = {shard: tuple(own.values()) for shard, own in chosen.items() if job.has_several_rewrites}
        amendments = (*earlier.amendments, Amendment(cause="retry", settings=index, rows=rows, rewrites=rewrites))
        manifest = manifest.model_copy(update={"settings": settings, "amendments": amendments})
    work = pending_work(manifest.shards, manifest.amendments, inventory.finished)
    input_plan.require_readable(span for pending in work.values() if pending.amends for span in pending.spans)
    # An earlier retry that was cut off is finished too, with the job that it had.
    run_job = earlier.stored_job(folder.url, {}).model_copy(update={"workers": job.workers})
    jobs = [job if at == index else own.job_within(run_job) for at, own in enumerate(settings)]

    with folder.leased() as lease:
        folder.require_manifest(earlier)
        driver = Driver(
            job, folder, manifest, inventory, lease, started=started, show_progress=show_progress, only_amendments=True
        )
        try:
            while group := driver.next_work_group():
                at = group.settings_index
                resolved = with_cache_version(resolve_stored_job(jobs[at], settings[at], files))
                config = WorkerConfig(resolved, load, manifest.run_id, at, manifest.kept, lease)
                with connect(address) as cluster:
                    request = request_resources(cluster, resolved.workers, resolved.weight_bytes, len(group.work))
                    with driver.start_workers(group, request, config) as dispatcher:
                        driver.wait_for_worker(dispatcher)  # settings that don't work mustn't reach the manifest
                        with_retries(f"write to {folder.url}", partial(_store_manifest, folder, manifest, lease))
                        driver.dispatch(dispatcher)
        except BaseException as error:
            driver.abort(error)
            raise
        return driver.conclude(**counts)


def _store_manifest(folder: OutputFolder, manifest: Manifest, lease: Lease) -> None:
    lease.confirm()
    folder.mark_incomplete()
    folder.write_manifest(manifest)


def _with_settings(job: Job, manifest: Manifest, overrides: Mapping[str, Any]) -> tuple[tuple[Settings, ...], int]:
    """The run's settings with the job's among them, and the index of those."""
    first = manifest.settings[0]
    model = pin_for_backend(job, manifest.commit_for(job))
    decisive = decisive_settings(job, model, first.dtype_for(model))
    fixed = ["output.path"] if "output.path" in overrides else []
    fixed += [key for key in _SHAPE_THE_PARTS if decisive[key] != first.decisive[key]]
    if list(job.prompt.variants or ()) != list(first.decisive["prompt.variants"] or ()):
        fixed.append("the names of prompt.variants")
    if fixed:
        raise JobError(f"A retry can't change {listing(fixed)}, since all parts have one place and one schema.")
    for at, settings in enumerate(manifest.settings):
        if settings.with_fingerprint_of(model).decisive == decisive:
            return manifest.settings, at
    values = job.model_dump(mode="json", exclude_unset=True)
    new = Settings(decisive=decisive, date=first.date, job=values | {"checks": job.checks.model_dump(mode="json")})
    return (*manifest.settings, new), len(manifest.settings)


def _select(
    folder: OutputFolder,
    manifest: Manifest,
    finished: Mapping[int, ShardStats],
    input_plan: InputPlan,
    statuses: Collection[str],
    flags: Collection[str],
) -> dict[int, dict[tuple[int, int], Numbers]]:
    """By shard and input row, the rewrites with any of these statuses or flags whose input can still be read.

    A document that has taken its rewrite keeps it. Beside another one, it would count as edited.
    """
    applied = applied_at({at: input_plan.files[at].url for at in input_plan.frozen}, folder, manifest)
    column = manifest.settings[0].column
    selected = {}
    matching = set()  # files
    for shard, stats in sorted(finished.items()):
        may_have_flag = any(stats.rows_by_flag is None or flag in stats.rows_by_flag for flag in flags)
        if not may_have_flag and not stats.rows_with(statuses):
            continue
        part = with_retries(f"read shard {shard}", partial(folder.read_part, shard))
        results = zip(part[f"{column}_status"].to_pylist(), part[f"{column}_flags"].to_pylist(), strict=True)
        places = product(rows_of(manifest.shards[shard]), range(len(manifest.rewrites)))
        chosen: dict[tuple[int, int], Numbers] = {}
        for ((file, row), number), (status, own_flags) in zip(places, results, strict=False):
            if status in statuses or any(flag in flags for flag in own_flags):
                matching.add(file)
                if input_plan.is_readable(file) and file not in applied:
                    chosen[file, row] = (*chosen.get((file, row), ()), number)
        if chosen:
            selected[shard] = chosen
    unreadable = {file for file in matching - applied if not input_plan.is_readable(file)}
    for files, cause in (unreadable, "has changed or vanished"), (matching & applied, "already holds its rewrite"):
        if files:
            names = listing((manifest.files[file].url for file in sorted(files)), 5)
            log.warning(f"Left the rows of {names} as they are, since that input {cause}.")
    return selected
