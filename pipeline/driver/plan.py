"""Planning a run: everything that can be decided, or refused, before Ray starts or a model loads."""

import logging
import math
import re
import uuid
from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa

from ..cluster.placement import WorkerLayout
from ..config.job import Job
from ..config.lint import lint_redo, lint_rewrites, lint_speculation
from ..errors import JobError, listing
from ..input.applied import applied_among
from ..input.columns import kept_schema, parse_prompts, require_exact_values
from ..input.discovery import InputFile, discover_input
from ..input.sharding import InputPlan, auto_shards, cut_shards, match_input
from ..input.sizes import RowSizes, measure_rows
from ..input.staging import with_packs
from ..output.folder import OutputFolder
from ..output.identity import Settings, decisive_settings, require_same_job
from ..output.manifest import Manifest, encode_schema
from ..output.pending import PendingWork, pending_work
from ..output.status import Inventory, take_inventory
from ..storage.files import require_exclusive_writes
from ..worker.config import ResolvedJob, resolve_job, resolve_stored_job

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunPlan:
    resolved: ResolvedJob
    folder: OutputFolder
    earlier: Manifest | None  # the run that the folder holds
    resumed: Manifest | None  # that same run, unless --restart discards it
    inventory: Inventory  # of its parts
    files: list[InputFile]
    input: InputPlan
    kept: pa.Schema  # the input columns that go into the output

    @property
    def job(self) -> Job:
        return self.resolved.job

    @property
    def discards_earlier(self) -> bool:
        return self.earlier is not self.resumed

    @cached_property
    def pending(self) -> dict[int, PendingWork]:
        """Of the shards that an earlier call has cut."""
        return pending_work(self.input.shards, self.input.amendments, self.inventory.finished)

    @property
    def most_shards(self) -> int:
        """An upper bound on the shards to compute, known before their size is."""
        size = self.job.workers.shard_rows
        new = self.input.new_rows if size == "auto" else math.ceil(self.input.new_rows / size)
        return len(self.pending) + new if self.resumed else max(1, new)

    def manifest(self, layout: WorkerLayout | None, *, has_bfloat16: bool = True) -> Manifest:
        """The stored manifest, with the new rows cut into shards. `layout` may be None when there are none."""
        on_gpu = bool(layout and layout.gpus)
        dtype = self.resolved.model.dtype(on_gpu=on_gpu, has_bfloat16=has_bfloat16)
        shards = self.input.shards
        if layout:
            size = self.job.workers.shard_rows
            if size == "auto":
                sizes, rewrites = self.row_sizes(layout), len(self.job.rewrites)
                shards += tuple(auto_shards(self.input, layout.count, sizes, on_gpu=on_gpu, rewrites=rewrites))
            else:
                shards += tuple(cut_shards(self.input.new_spans, size))
        return Manifest(
            run_id=self.resumed.run_id if self.resumed else uuid.uuid4().hex,
            job=self.job.model_dump(mode="json", exclude_unset=True),
            settings=self._settings(dtype),
            fields=tuple(self.resolved.templates.fields),
            kept_columns=encode_schema(self.kept),
            files=with_packs(self.input.files, self._files_to_read, self.folder.staged),
            shards=shards or ((),),  # an input without rows still gets one part, so that readers find the schema
            amendments=self.input.amendments,
        )

    def resolve(self, manifest: Manifest, index: int) -> ResolvedJob:
        """The job for one of the manifest's settings: the first, or a retry's."""
        settings = manifest.settings[index]
        if index == 0:
            return self.resolved.as_stored(settings)
        return resolve_stored_job(settings.job_within(self.job), settings, self.files)

    def row_sizes(self, layout: WorkerLayout) -> RowSizes | None:
        """None for a lone worker, which has no other to end together with."""
        return self._row_sizes if layout.count > 1 else None

    @cached_property
    def _row_sizes(self) -> RowSizes:
        return measure_rows(self.input.files, self._files_to_read, self.files, self.resolved.templates.text_field)

    @property
    def _files_to_read(self) -> set[int]:
        pending_spans = [span for pending in self.pending.values() for span in pending.spans]
        return {span.file for span in (*self.input.new_spans, *pending_spans)}

    def _settings(self, dtype: str) -> tuple[Settings, ...]:
        model = self.resolved.model
        if self.resumed:
            return tuple(settings.with_fingerprint_of(model) for settings in self.resumed.settings)
        return (Settings(decisive=decisive_settings(self.job, model, dtype), date=self.resolved.today),)


def plan_run(job: Job, *, restart: bool = False) -> RunPlan:
    """Reads the input, the model's small files and the output folder. It writes nothing."""
    for warning in lint_job(job):
        log.warning(warning)
    require_exclusive_writes("output.path", job.output.path)
    if job.cache.url and not job.cache.read_only:
        require_exclusive_writes("cache.url", job.cache.url)
    folder = OutputFolder(job.output.path)
    earlier = folder.read_manifest()
    resumed = None if restart else earlier

    found = discover_input(job, resumed.files if resumed else ())
    if earlier is None:
        folder.require_unused()
    input_plan = match_input(job, resumed, found, applied_among(found, folder, resumed) if resumed else ())
    files = input_plan.current(found)
    templates = parse_prompts(job, files, is_stored=resumed is not None)
    kept = resumed.kept if resumed else kept_schema(job, files)
    require_exact_values(files, kept)

    resolved = resolve_job(job, templates, commit=resumed.commit_for(job) if resumed else None)
    if resumed:
        require_same_job(job, resolved.model, resumed.settings[0])

    inventory = take_inventory(folder, earlier) if earlier else Inventory({}, {}, [], has_stats_table=False)
    _refuse_strays(folder, inventory.strays)
    if not resumed:
        inventory = inventory._replace(finished={}, has_stats_table=False)
    plan = RunPlan(resolved, folder, earlier, resumed, inventory, files, input_plan, kept)
    input_plan.require_readable(span for pending in plan.pending.values() for span in pending.spans)
    return plan


def lint_job(job: Job) -> list[str]:
    """The warnings that need no look at the input."""
    about_rewrites = lint_rewrites(job.prompt, job.sampling, job.input.text_column)
    return [
        *lint_speculation(job.speculation, job.cache),
        *about_rewrites,
        *lint_redo(job.input, job.chunking, job.cache),
    ]


def _refuse_strays(folder: OutputFolder, strays: list[str]) -> None:
    if parts := [name for name in strays if re.match(r"part-\d.*\.parquet", name)]:
        raise JobError(
            f"{folder.url} holds {listing(parts, 5)}, which its run didn't plan, so readers would get foreign rows or "
            "some twice. Move that away."
        )
    if strays:
        log.warning(f"Readers of {folder.url} will take {listing(strays, 5)} for part of the output. Move that away.")
