"""What makes two jobs the same job: the settings that decide the output. Speed settings may differ."""

import json
from datetime import date
from functools import cache
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, field_serializer, model_validator

from ..checkpoints.resolve import PinnedModel, is_folder
from ..config.job import Job, load_job
from ..config.sections import ONLY_PROMPT, Editing
from ..errors import JobError


def decisive_settings(job: Job, model: PinnedModel, dtype: str) -> dict[str, Any]:
    """By dotted key. A run that was stored before a key was added here reads as in `_earlier_defaults`."""
    free_editing = Editing(keep_bias=job.editing.bias, match_edges=job.editing.match_edges)
    sections = {
        "prompt": job.prompt,
        "sampling": job.sampling,
        "chunking": job.chunking if job.chunking.max_tokens else _earlier_defaults().chunking,
        "editing": job.editing if job.editing.minimal else free_editing,
        "checks": job.checks,
    }
    return {
        "input.text_column": job.input.text_column,
        "input.on_too_long": job.input.on_too_long,
        "output.column": job.output.column,
        "output.extract": job.output.extract,
        "output.keep_columns": job.output.model_dump(mode="json")["keep_columns"],
        # A folder is known by its files, so that it may move.
        "model.name": None if is_folder(job.model.name) else job.model.name,
        "model.revision": model.revision,
        "model.dtype": dtype,
        "model.quantize": job.model.quantize,
        "model.max_context": job.model.max_context,
        "backend.name": job.backend.name,
        "backend.model": model.served and (model.served.fingerprint or model.served.name),
        "backend.args": job.backend.decisive_args,
        **{
            f"{name}.{key}": value
            for name, section in sections.items()
            for key, value in section.model_dump(mode="json").items()
        },
    }


@cache
def _earlier_defaults() -> Job:
    """The defaults, without what has changed the text or the flags since the first runs were stored."""
    earlier = {
        "checks": False,
        "editing.match_edges": False,
        "chunking.markdown": False,
        "chunking.pass_through": ["code_fences", "front_matter"],
    }
    return load_job(None, {"model.name": "any", **earlier}, optional=["input", "output", "prompt"])


@cache
def _before_the_key_existed() -> dict[str, Any]:
    """Keys without a default are always stored."""
    job = _earlier_defaults()
    return decisive_settings(job, PinnedModel(job.model, revision=""), dtype="")


class Settings(BaseModel):
    """What a row was made with. It is stored in the manifest."""

    model_config = ConfigDict(frozen=True)

    decisive: dict[str, Any]  # from `decisive_settings`; it always has every key
    predates: tuple[str, ...] = Field(default=(), exclude=True)  # the keys that didn't exist yet when the run began
    date: date  # what a chat template is told that today is
    job: dict[str, Any] | None = None  # of a retry; the first settings have the manifest's

    @model_validator(mode="before")
    @classmethod
    def _fill_in_later_keys(cls, values: Any) -> Any:
        if not isinstance(values, dict) or not isinstance(stored := values.get("decisive"), dict):
            return values  # for validation to refuse
        missing = {key: value for key, value in _before_the_key_existed().items() if key not in stored}
        return values | {"decisive": stored | missing, "predates": tuple(missing)}

    @field_serializer("decisive")
    def _leave_out_later_keys(self, decisive: dict[str, Any]) -> dict[str, Any]:
        """So that the manifest goes on showing which keys the run predates."""
        return {key: value for key, value in decisive.items() if key not in self.predates}

    @property
    def revision(self) -> str:
        return self.decisive["model.revision"]

    @property
    def column(self) -> str:
        return self.decisive["output.column"]

    @property
    def has_several_rewrites(self) -> bool:
        """This and `rewrites` mirror `EngineSettings`, for a run whose job isn't at hand."""
        return bool(self.decisive["prompt.variants"]) or self.decisive["sampling.n"] > 1

    @property
    def rewrites(self) -> list[tuple[str, int]]:
        names = self.decisive["prompt.variants"] or [ONLY_PROMPT]
        return [(name, sample) for name in names for sample in range(self.decisive["sampling.n"])]

    def dtype_for(self, model: PinnedModel) -> str:
        """In this run, `auto` keeps the meaning that it had at the start, whatever devices there are now."""
        stored = self.decisive["model.dtype"]
        if model.served or stored == "auto":  # a server, now or then, decides for itself
            return model.settings.dtype
        if model.settings.dtype == "auto" and model.has_revision(self.revision):
            return stored
        return model.dtype(on_gpu=stored != "float32", has_bfloat16=stored != "float16")

    def with_fingerprint_of(self, model: PinnedModel) -> Self:
        """If an earlier release has stored this very model, with today's fingerprint in place of the coarser one."""
        if not model.has_revision(self.revision):
            return self
        return self.model_copy(update={"decisive": self.decisive | {"model.revision": model.revision}})

    def job_within(self, job: Job) -> Job:
        """The job that these settings stand for, with the paths, the workers and the limits of the run's `job`."""
        if self.job is None:
            return job
        own = Job(**self.job)
        input = job.input.model_copy(update={"on_too_long": own.input.on_too_long})
        shared = {"input": input, "output": job.output, "workers": job.workers, "limits": job.limits}
        return own.model_copy(update=shared)

    def without_later_checks(self, job: Job) -> Job:
        """A run goes on without the defaults that came after it began, so that its text and flags mean one thing."""
        later = set(self.predates)
        if "chunking.markdown" in later:  # the parser brought more kinds of block
            later.add("chunking.pass_through")
        sections = {}
        for name in "chunking", "editing", "checks":
            section, earlier = getattr(job, name), getattr(_earlier_defaults(), name)
            unset = {key: value for key, value in earlier if key not in section.model_fields_set}
            sections[name] = section.model_copy(update={key: unset[key] for key in unset if f"{name}.{key}" in later})
        return job.model_copy(update=sections)


def require_same_job(job: Job, model: PinnedModel, stored: Settings) -> None:
    """Refuse to resume a run with a job that would write other output."""
    before = stored.with_fingerprint_of(model).decisive
    now = decisive_settings(stored.without_later_checks(job), model, stored.dtype_for(model))
    changes = [
        f"  {key}: was {_short(before.get(key))}, now {_short(now.get(key))}"
        for key in before | now
        if _comparable(key, before.get(key)) != _comparable(key, now.get(key))
    ]
    if changes:
        raise JobError(
            f"{job.output.path} holds the results of another job. These settings differ:\n" + "\n".join(changes) + "\n"
            "Choose another output folder, or discard the earlier results with --restart."
        )


def _comparable(key: str, value: Any) -> Any:
    """In these two mappings, the order decides the output too."""
    return json.dumps(value) if key in ("prompt.variants", "sampling.json_schema") else value


def _short(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 200 else f"{text[:197]}..."
