"""All that a process needs in order to load a job's model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date

from ..cache.versions import PinnedVersion
from ..checkpoints.drafters import Drafters, resolve_drafters
from ..checkpoints.resolve import PinnedCheckpoint, pin
from ..config.fields import PromptTemplates
from ..config.job import Job
from ..errors import JobError
from ..input.columns import parse_prompts
from ..input.discovery import InputFile
from ..output.identity import checks_of
from ..output.manifest import Manifest, Settings


@dataclass(frozen=True)
class ResolvedJob:
    job: Job
    model: PinnedCheckpoint
    today: date
    templates: PromptTemplates
    assistants: Drafters
    static: PinnedVersion | None = None

    @property
    def weight_bytes_hint(self) -> int:
        return self.model.weight_bytes_hint + self.assistants.weight_bytes_hint

    def settled(self, settings: Settings) -> "ResolvedJob":
        """With what the job left open as the run has stored it."""
        model = self.job.model.model_copy(update={"dtype": settings.decisive["model.dtype"]})
        job = self.job.model_copy(update={"model": model, "checks": checks_of(self.job, settings)})
        return replace(self, job=job, today=settings.date)


def job_of_settings(job: Job, manifest: Manifest, index: int) -> Job:
    """The job that made the rows with these settings, in the places and on the workers of `job`."""
    if (stored := manifest.settings[index].job) is None:
        return job
    own = Job(**stored)
    place = job.input.model_copy(update={"on_too_long": own.input.on_too_long})
    return own.model_copy(update={"input": place, "output": job.output, "workers": job.workers, "limits": job.limits})


def fresh_setup(job: Job, templates: PromptTemplates, commit: str | None = None) -> ResolvedJob:
    """Refuses a model that isn't there. A hub model is taken at `commit`, if one is given."""
    model = pin(job.model, commit)
    return ResolvedJob(job, model, date.today(), templates, resolve_drafters(job, [job.speculation], model))


def stored_setup(job: Job, settings: Settings, files: Sequence[InputFile]) -> ResolvedJob:
    """For a run's `settings`, which `job` must stand for."""
    revision = settings.decisive["model.revision"]
    setup = fresh_setup(job, parse_prompts(job, files), revision)
    if setup.model.revision != revision:
        raise JobError(f"The model in {job.model.name} has changed since it wrote this run's rows. Restore it.")
    return setup.settled(settings)
