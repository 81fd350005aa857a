"""What makes two jobs the same job: the settings that decide the output. Speed settings may differ."""

from typing import Any

from ..checkpoints.resolve import is_folder
from ..config.documents import NO_CHECKS, Checks, Chunking
from ..config.job import Job
from ..errors import JobError
from .manifest import Manifest, Settings


def decisive_settings(job: Job, revision: str, dtype: str) -> dict[str, Any]:
    values = job.model_dump(mode="json")
    return {
        "input.text_column": job.input.text_column,
        "input.on_too_long": job.input.on_too_long,
        "output.column": job.output.column,
        "output.keep_columns": values["output"]["keep_columns"],
        # A folder is known by its files, so that it may move.
        "model.name": None if is_folder(job.model.name) else job.model.name,
        "model.revision": revision,
        "model.dtype": dtype,
        "model.quantize": job.model.quantize,
        "model.max_context": job.model.max_context,
        **{f"{section}.{key}": value for section in ("prompt", "sampling") for key, value in values[section].items()},
        **_document_settings(job.chunking, job.checks),
    }


def checks_of(job: Job, stored: Settings) -> Checks:
    """A run that began before there were checks goes on without the default ones, so that its flags mean one thing."""
    if any(key.startswith("checks.") for key in stored.decisive):
        return job.checks
    return NO_CHECKS.model_copy(update=job.checks.model_dump(exclude_unset=True))


def stored_commit(job: Job, stored: Manifest | None) -> str | None:
    """A resumed run keeps its commit, even when the hub's branch has moved on, unless it now asks for another."""
    if stored is None or job.model.revision not in (None, stored.job["model"].get("revision")):
        return None
    decisive = stored.settings[0].decisive
    return decisive["model.revision"] if decisive["model.name"] == job.model.name else None


def in_full(stored: Settings) -> dict[str, Any]:
    """With the keys that a run from an earlier release lacks."""
    return _document_settings(Chunking(), NO_CHECKS) | stored.decisive


def require_same_job(job: Job, revision: str, stored: Settings) -> None:
    dtype = stored.decisive["model.dtype"] if job.model.dtype == "auto" else job.model.dtype
    now = decisive_settings(job.model_copy(update={"checks": checks_of(job, stored)}), revision, dtype)
    before = in_full(stored)
    changes = [
        f"  {key}: was {_short(value)}, now {_short(now[key])}" for key, value in before.items() if now[key] != value
    ]
    if changes:
        raise JobError(
            f"{job.output.path} holds the results of another job. These settings differ:\n" + "\n".join(changes) + "\n"
            "Choose another output folder, or discard the earlier results with --restart."
        )


def _document_settings(chunking: Chunking, checks: Checks) -> dict[str, Any]:
    sections = {"chunking": chunking if chunking.max_tokens else Chunking(), "checks": checks}
    return {
        f"{name}.{key}": value
        for name, section in sections.items()
        for key, value in section.model_dump(mode="json").items()
    }


def _short(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 200 else f"{text[:197]}..."
