"""Everything that can be settled, and refused, before Ray starts or a model loads."""

import logging
import re
import uuid
from dataclasses import dataclass
from datetime import date
from functools import cached_property

import pyarrow as pa

from ..cluster.placement import WorkerLayout
from ..config.job import Job
from ..config.remarks import remarks_on
from ..errors import JobError, listing
from ..input.columns import kept_schema, parse_prompts, require_exact_values
from ..input.discovery import InputFile, discover_input
from ..input.sharding import InputPlan, auto_shard_rows, cut_shards, match_input
from ..input.staging import with_packs
from ..output.folder import OutputFolder
from ..output.identity import decisive_settings, require_same_job, stored_commit
from ..output.manifest import Manifest, Settings, encode_schema
from ..output.pending import PendingWork, pending_work
from ..output.stats import ShardStats
from ..output.status import Inventory, take_inventory
from ..worker.config import ResolvedJob, fresh_setup, job_of_settings, stored_setup

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunPlan:
    setup: ResolvedJob
    folder: OutputFolder
    earlier: Manifest | None  # the run that the folder holds
    stored: Manifest | None  # that run, if it is resumed
    inventory: Inventory
    files: list[InputFile]
    kept: pa.Schema
    extension: InputPlan

    @property
    def job(self) -> Job:
        return self.setup.job

    @property
    def discards(self) -> bool:
        return self.earlier is not self.stored

    @property
    def finished(self) -> dict[int, ShardStats]:
        return self.inventory.finished

    @cached_property
    def tasks(self) -> dict[int, PendingWork]:
        """For the shards that are planned already."""
        return pending_work(self.extension.shards, self.extension.amendments, self.finished)

    @property
    def most_shards(self) -> int:
        """An upper bound on the shards to compute, known before their size is."""
        size = self.job.workers.shard_rows
        new = self.extension.rows if size == "auto" else -(-self.extension.rows // size)
        return len(self.tasks) + new if self.stored else max(1, new)

    def manifest(self, layout: WorkerLayout | None) -> Manifest:
        """The stored plan with the new rows added. `layout` may be None when there are none."""
        job, shards = self.job, self.extension.shards
        on_gpus = bool(layout and layout.gpus)
        if layout:
            size = job.workers.shard_rows
            size = auto_shard_rows(self.extension, layout.count, on_gpus=on_gpus) if size == "auto" else size
            shards += tuple(cut_shards(self.extension.spans, size))
        if self.stored:
            run_id, settings = self.stored.run_id, self.stored.settings
        else:
            dtype = (
                job.model.dtype if job.model.dtype != "auto" else self.setup.model.gpu_dtype if on_gpus else "float32"
            )
            run_id = uuid.uuid4().hex
            settings = (Settings(decisive=decisive_settings(job, self.setup.model.revision, dtype), date=date.today()),)
        needed = {
            span.file
            for spans in (self.extension.spans, *(task.spans for task in self.tasks.values()))
            for span in spans
        }
        return Manifest(
            run_id=run_id,
            job=job.model_dump(mode="json", exclude_unset=True),
            settings=settings,
            fields=tuple(self.setup.templates.fields),
            kept_columns=encode_schema(self.kept),
            files=with_packs(self.extension.files, needed, self.folder.staged),
            shards=shards or ((),),  # an input without rows still gets one part, so that readers find the schema
            amendments=self.extension.amendments,
        )

    def setup_for(self, manifest: Manifest, index: int) -> ResolvedJob:
        """For the run's settings of this index."""
        settings = manifest.settings[index]
        if not index:
            return self.setup.settled(settings)
        return stored_setup(job_of_settings(self.job, manifest, index), settings, self.files)


def prepare(job: Job, *, restart: bool) -> RunPlan:
    """Reads, and writes nothing."""
    for remark in remarks_on(job.speculation, job.cache):
        log.warning(remark)
    folder = OutputFolder(job.output.path)
    earlier = folder.read_manifest()
    stored = None if restart else earlier
    found = discover_input(job, stored.files if stored else ())
    if earlier is None:
        folder.require_unused()
    extension = match_input(job, stored, found)
    files = extension.current(found)
    templates = parse_prompts(job, files)
    kept = stored.kept if stored else kept_schema(job, files)
    require_exact_values(files, kept)
    setup = fresh_setup(job, templates, stored_commit(job, stored))
    if stored:
        require_same_job(job, setup.model.revision, stored.settings[0])
    inventory = take_inventory(folder, earlier) if earlier else Inventory({}, {}, [], is_tabled=False)
    _refuse_strays(folder, inventory.strays)
    inventory = inventory if stored else inventory._replace(finished={}, is_tabled=False)
    prepared = RunPlan(setup, folder, earlier, stored, inventory, files, kept, extension)
    extension.require_readable(span for task in prepared.tasks.values() for span in task.spans)
    return prepared


def _refuse_strays(folder: OutputFolder, strays: list[str]) -> None:
    if parts := [name for name in strays if re.match(r"part-\d.*\.parquet", name)]:
        raise JobError(
            f"{folder.url} holds {listing(parts, 5)}, which its run didn't plan, so readers would get foreign rows or "
            "some twice. Move that away."
        )
    if strays:
        log.warning(f"Readers of {folder.url} will take {listing(strays, 5)} for part of the output. Move that away.")
