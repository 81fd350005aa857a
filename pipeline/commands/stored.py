"""The job that a run has stored, and its input as it is today."""

from collections.abc import Mapping
from typing import Any

from ..config.job import Job, overridden
from ..input.discovery import InputFile, discover_input
from ..input.sharding import InputPlan, match_input
from ..output.folder import OutputFolder
from ..output.manifest import Manifest


def stored_job(folder: OutputFolder, manifest: Manifest, overrides: Mapping[str, Any]) -> Job:
    return Job(**overridden(manifest.job, {**overrides, "output.path": folder.url}))


def planned_input(job: Job, manifest: Manifest) -> tuple[InputPlan, list[InputFile]]:
    """The plan as it stands, without new rows; and its files that are as they were."""
    unchanged = {"on_new": "ignore", "on_changed": "keep", "limit": manifest.rows}
    job = job.model_copy(update={"input": job.input.model_copy(update=unchanged)})
    found = discover_input(job, manifest.files)
    extension = match_input(job, manifest, found)
    return extension, extension.current(found)
