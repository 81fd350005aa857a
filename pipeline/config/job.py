"""The job type, and the part of it that an engine needs."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from pydantic import Field, PrivateAttr, ValidationInfo, field_validator

from ..errors import JobError
from .backend import Backend, unsupported_settings
from .job_file import JobFile, read_job_file, resolve_paths, with_overrides
from .sections import (
    NO_CHECKS,
    PROMPT_FILES,
    Cache,
    Checks,
    Chunking,
    Editing,
    Input,
    Limits,
    Model,
    Output,
    OutputText,
    Prompt,
    Sampling,
    Section,
    Workers,
)
from .speculation import Speculation
from .validation import InvalidKeys, with_line_numbers, without_empty_sections, wrap_validation_errors

NOWHERE = "memory://nowhere"  # the path of an input or output that a command doesn't use
_MINIMAL_PIECE_TOKENS = 256
_PARAGRAPH_TOKENS = 512
_REPLACES = (*PROMPT_FILES.items(), ("user", "variants"), ("user_file", "variants"), ("variants", "user"))
_PLACEHOLDERS: dict[str, dict[str, Any]] = {
    "input": {"paths": [NOWHERE]},
    "output": {"path": NOWHERE},
    "prompt": {"user": "{text}"},
}


# The sections that don't concern files.
class EngineSettings(Section):
    model: Model
    prompt: Prompt
    sampling: Sampling = Sampling()
    speculation: Speculation = Speculation()
    cache: Cache = Cache()
    editing: Editing = Editing()
    chunking: Chunking = Field(Chunking(), validate_default=True)
    checks: Checks = Field(Checks(), validate_default=True)
    output: OutputText = OutputText()
    workers: Workers = Workers()

    def __init__(self, /, **sections: Any) -> None:
        with wrap_validation_errors():
            super().__init__(**resolve_paths(without_empty_sections(sections), Path.cwd()))
        if key := self.sampling.shape_key:
            try:
                self._require_enforceable_shape(key)
            except JobError as error:
                raise InvalidKeys({key: str(error)}) from None

    @property
    def has_several_rewrites(self) -> bool:
        """Whether the output says which variant and sample each row is."""
        return bool(self.prompt.variants) or self.sampling.n > 1

    @property
    def rewrites(self) -> list[tuple[str, int]]:
        """The variant's name and the sample's number of each rewrite that a row gets, in the output's order."""
        return [(name, sample) for name in self.prompt.users for sample in range(self.sampling.n)]

    @property
    def reuses(self) -> bool:
        """Whether a request may take the result of an equal one."""
        return self.cache.reuse and not self.sampling.temperature

    @field_validator("chunking")
    @classmethod
    def _implied_piece_size(cls, chunking: Chunking, info: ValidationInfo) -> Chunking:
        """Minimal edits split too, since a small model loses its way in a long text."""
        if info.data.get("editing", Editing()).minimal and "max_tokens" not in chunking.model_fields_set:
            return chunking.model_copy(update={"max_tokens": _MINIMAL_PIECE_TOKENS})
        if chunking.by == "paragraph" and not chunking.max_tokens:
            return chunking.model_copy(update={"max_tokens": _PARAGRAPH_TOKENS})
        return chunking

    @field_validator("checks")
    @classmethod
    def _implied_checks(cls, checks: Checks, info: ValidationInfo) -> Checks:
        """The default checks expect a rewrite of the source, so they would flag nearly every answer in a shape."""
        if not info.data.get("sampling", Sampling()).shape_key:
            return checks
        unset = NO_CHECKS.model_fields_set - checks.model_fields_set
        return checks.model_copy(update={key: getattr(NO_CHECKS, key) for key in unset})

    def _require_enforceable_shape(self, key: str) -> None:
        conflicts = {
            "editing.minimal, whose output is the edited source": self.editing.minimal,
            "chunking, since joined pieces would lose the shape": self.chunking.max_tokens,
            "sampling.stop, which would cut an answer short of its shape": self.sampling.stop,
            "checks.on_flag: keep_source, since the source lacks the shape": self.checks.on_flag == "keep_source",
        }
        for conflict, is_set in conflicts.items():
            if is_set:
                raise JobError(f"{key} doesn't work with {conflict}. Remove one.")
        shape = self.sampling.shape()
        if shape and self.prompt.prefill:
            shape.require_start(self.prompt.prefill)


@dataclass(frozen=True)
class _Origin:
    """Where a job was read from, for messages. It takes no part in comparing jobs."""

    file: str = field(default="", compare=False)
    relative_inputs: Collection[str] = field(default=(), compare=False)


class Job(EngineSettings):
    """A validated job. Each argument is a section of the job file, as a mapping. Raises JobError."""

    input: Input
    output: Output = Field()
    backend: Backend = Backend()
    limits: Limits = Limits()
    _origin: _Origin = PrivateAttr(_Origin())

    def __init__(self, /, **sections: Any) -> None:
        super().__init__(**sections)
        if messages := unsupported_settings(self):
            raise InvalidKeys(messages)

    @classmethod
    def load(cls, path: str | os.PathLike[str] | None = None, overrides: Mapping[str, Any] | None = None) -> Self:
        """Read a job file, then apply `overrides`, such as `{"sampling.seed": 1}`."""
        return cls._load(path, overrides or {}, ())

    def file_anchoring(self, input_path: str) -> str | None:
        """The job file, if this entry of `input.paths` was typed there as a relative path."""
        return self._origin.file if input_path in self._origin.relative_inputs else None

    @classmethod
    def _load(
        cls, path: str | os.PathLike[str] | None, overrides: Mapping[str, Any], optional: Collection[str]
    ) -> Self:
        file = JobFile({}, {}, frozenset()) if path is None else read_job_file(Path(path).expanduser())
        # An error in an overridden key is not the fault of its line in the file.
        lines = {
            key: line
            for key, line in file.lines.items()
            if key not in overrides and key.partition(".")[0] not in overrides
        }
        with with_line_numbers(path, lines):
            values = resolve_paths(overridden(file.values, overrides), Path.cwd())
            for name in optional:
                section = values.get(name) or {}
                if isinstance(section, Mapping) and not section.get("variants"):
                    values[name] = {**_PLACEHOLDERS[name], **section}
            job = cls(**values)
        if "input.paths" in lines:
            job._origin = _Origin(str(path), file.relative_inputs)
        return job


def load_job(
    path: str | os.PathLike[str] | None, overrides: Mapping[str, Any] | None, optional: Collection[str] = ()
) -> Job:
    """`optional` names the sections that a command doesn't use, whose required keys may be left out."""
    return Job._load(path, overrides or {}, optional)


def overridden(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Like `with_overrides`, but a prompt that is given in one way replaces one that was given in another."""
    replaced = {f"prompt.{old}": None for new, old in _REPLACES if overrides.get(f"prompt.{new}")}
    return with_overrides(values, {**replaced, **overrides})
