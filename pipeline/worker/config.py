"""A job with all that it left open decided, and what a worker is told about its run."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from typing import TYPE_CHECKING, Self

import pyarrow as pa
from pydantic import SecretStr

from ..cache.versions import PinnedVersion
from ..checkpoints.drafters import pin_drafters
from ..checkpoints.native import require_native
from ..checkpoints.resolve import PinnedModel
from ..checkpoints.served import pin_for_backend, require_gguf_drafters
from ..cluster.placement import WorkerResources
from ..config.fields import PromptTemplates
from ..config.job import Job
from ..config.sections import Workers
from ..config.speculation import Speculation
from ..errors import JobError
from ..input.columns import parse_prompts
from ..input.discovery import InputFile
from ..output.identity import Settings
from ..output.lease import Lease

if TYPE_CHECKING:
    from ..rewrite.rewriter import Rewriter


@dataclass(frozen=True)
class ResolvedJob:
    """All that a process needs in order to load a job's backend. Every command that generates text makes one."""

    job: Job
    templates: PromptTemplates
    today: date  # for chat templates that state the date
    model: PinnedModel
    speculations: tuple[Speculation, ...]  # the job's own, or those that `redraft bench` compares
    drafters: Mapping[str, PinnedModel]  # their draft models and heads, by name
    cache_version: PinnedVersion | None = None  # of the domain's n-gram cache
    api_key: SecretStr | None = None  # an endpoint's, if the driver has it; it goes only to the workers

    @property
    def workers(self) -> Workers:
        """As they are asked of a cluster. One worker without a GPU can keep an endpoint busy."""
        workers = self.job.workers
        if self.job.backend.name != "endpoint":
            return workers
        return workers.model_copy(update={"gpus": 0, "count": 1 if workers.count == "auto" else workers.count})

    @property
    def weight_bytes(self) -> int:
        if self.job.backend.name == "endpoint":
            return 0
        return sum(model.weight_bytes for model in (self.model, *self.drafters.values()))

    def as_stored(self, settings: Settings) -> Self:
        """With the dtype, the date and the checks that a run has stored."""
        model = self.job.model.model_copy(update={"dtype": settings.decisive["model.dtype"]})
        job = settings.without_later_checks(self.job).model_copy(update={"model": model})
        drafters = {name: replace(own, settings=model.for_drafter(name)) for name, own in self.drafters.items()}
        return replace(self, job=job, model=replace(self.model, settings=model), drafters=drafters, today=settings.date)


def resolve_job(
    job: Job, templates: PromptTemplates, *, commit: str | None = None, speculations: Sequence[Speculation] = ()
) -> ResolvedJob:
    """Refuses a model that isn't there or doesn't fit. A hub model is taken at `commit`, if one is given."""
    model = pin_for_backend(job, commit)
    speculations = tuple(speculations or [job.speculation])
    if job.backend.is_server:
        require_gguf_drafters(job.speculation)
    else:
        require_native(model)
    drafters = pin_drafters(model, () if job.backend.is_server else speculations, job.cache)
    key = os.environ.get(job.backend.api_key_env or "")
    return ResolvedJob(
        job, templates, date.today(), model, speculations, drafters, api_key=SecretStr(key) if key else None
    )


def resolve_stored_job(job: Job, settings: Settings, files: Sequence[InputFile]) -> ResolvedJob:
    """For one of a run's `settings`, which `job` must stand for."""
    resolved = resolve_job(job, parse_prompts(job, files, is_stored=True), commit=settings.revision)
    if not resolved.model.has_revision(settings.revision):
        raise JobError(f"The model in {job.model.name} has changed since it wrote this run's rows. Restore it.")
    served = resolved.model.served
    if served and served.fingerprint not in (None, settings.decisive["backend.model"]):
        raise JobError(f"The model in {served.name} has changed since it wrote this run's rows. Restore it.")
    return resolved.as_stored(settings)


# Loads a job's backend on a worker's resources, or with None, on this process's own. See `loading.load_rewriter`.
Loader = Callable[[ResolvedJob, WorkerResources | None], "Rewriter"]


@dataclass(frozen=True)
class WorkerConfig:
    resolved: ResolvedJob
    load: Loader
    run_id: str
    settings_index: int  # into the manifest's settings; each row's output_source records it
    kept: pa.Schema  # the input columns that go into the output
    lease: Lease
    shares_tokens: bool = False  # whether a shard's tokens are stored, for other workers or for a cache
    reuse_salt: bytes | None = None  # from `salt_of`; None if every request is to be computed
    shares_results: bool = False  # whether its results are stored too, for the same readers
