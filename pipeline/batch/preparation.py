"""Everything that can be settled, and refused, before Ray starts or a model loads."""

import uuid
from dataclasses import dataclass
from datetime import date

import pyarrow as pa

from ..cluster.layout import Layout
from ..config.fields import PromptTemplates
from ..config.job import Job
from .checkpoint import Pinned, pin
from .columns import kept_schema, parse_prompts, require_exact_values
from .folder import OutputFolder
from .identity import checks_of, decisive_settings, require_same_job, stored_commit
from .manifest import Manifest, Settings, encode_schema
from .messages import Briefing
from .plan import Extension, auto_shard_rows, cut_shards, match_input
from .staging import with_packs
from .statistics import ShardStats
from .survey import survey_input


@dataclass(frozen=True)
class Preparation:
    job: Job
    folder: OutputFolder
    stored: Manifest | None  # the run that is resumed
    discards: bool  # whether the folder holds a run that is to be discarded
    finished: dict[int, ShardStats]
    templates: PromptTemplates
    kept: pa.Schema
    model: Pinned
    extension: Extension

    @property
    def most_shards(self) -> int:
        """An upper bound on the shards to compute, known before their size is."""
        size = self.job.workers.shard_rows
        new = self.extension.rows if size == "auto" else -(-self.extension.rows // size)
        return len(self.stored.shards) - len(self.finished) + new if self.stored else max(1, new)

    def manifest(self, layout: Layout | None) -> Manifest:
        """The stored plan with the new rows added. `layout` may be None when there are none."""
        job, shards = self.job, self.stored.shards if self.stored else ()
        on_gpus = bool(layout and layout.gpus)
        if layout:
            size = job.workers.shard_rows
            size = auto_shard_rows(self.extension, layout.count, on_gpus=on_gpus) if size == "auto" else size
            shards += tuple(cut_shards(self.extension.spans, size))
        if self.stored:
            run_id, settings = self.stored.run_id, self.stored.settings
        else:
            dtype = job.model.dtype if job.model.dtype != "auto" else self.model.gpu_dtype if on_gpus else "float32"
            run_id = uuid.uuid4().hex
            settings = (Settings(decisive=decisive_settings(job, self.model.revision, dtype), date=date.today()),)
        needed = {span.file for shard, spans in enumerate(shards) if shard not in self.finished for span in spans}
        return Manifest(
            run_id=run_id,
            job=job.model_dump(mode="json", exclude_unset=True),
            settings=settings,
            fields=tuple(self.templates.fields),
            kept_columns=encode_schema(self.kept),
            files=with_packs(self.extension.files, needed, self.folder.staged),
            shards=shards or ((),),  # an input without rows still gets one part, so that readers find the schema
        )

    def briefing(self, manifest: Manifest) -> Briefing:
        settings = manifest.settings[0]
        model = self.job.model.model_copy(update={"dtype": settings.decisive["model.dtype"]})
        job = self.job.model_copy(update={"model": model, "checks": checks_of(self.job, settings)})
        return Briefing(job, self.model.revision, settings.date, manifest.run_id, self.templates, self.kept)


def prepare(job: Job, *, restart: bool) -> Preparation:
    """Reads, and writes nothing."""
    folder = OutputFolder(job.output.path)
    earlier = folder.read_manifest()
    stored = None if restart else earlier
    files = survey_input(job, stored.files if stored else ())
    if earlier is None:
        folder.require_unused()
    extension = match_input(job, stored, files)
    planned = {file.url for file in extension.files}
    files = [file for file in files if file.url in planned]
    templates = parse_prompts(job, files)
    kept = stored.kept if stored else kept_schema(job, files)
    require_exact_values(files, kept)
    model = pin(job.model, stored_commit(job, stored))
    if stored:
        require_same_job(job, model.revision, stored.settings[0])
    finished = folder.read_statistics(stored) if stored else {}
    return Preparation(
        job, folder, stored, restart and earlier is not None, finished, templates, kept, model, extension
    )
