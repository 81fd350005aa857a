"""The job type, and the part of it that an engine needs."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from pydantic import PrivateAttr

from .job_file import JobFile, read_job_file, resolved, with_overrides
from .sections import (
    PROMPT_FILES,
    Cache,
    Checks,
    Chunking,
    Input,
    Limits,
    Model,
    Output,
    Prompt,
    Sampling,
    Section,
    Workers,
)
from .speculation import Speculation
from .validation import naming_lines, refusing_invalid, without_empty_sections

NOWHERE = "memory://nowhere"
_STAND_INS: dict[str, dict[str, Any]] = {
    "input": {"paths": [NOWHERE]},
    "output": {"path": NOWHERE},
    "prompt": {"user": "{text}"},
}


class EngineSettings(Section):
    model: Model
    prompt: Prompt
    sampling: Sampling = Sampling()
    speculation: Speculation = Speculation()
    cache: Cache = Cache()
    chunking: Chunking = Chunking()
    checks: Checks = Checks()
    workers: Workers = Workers()

    def __init__(self, /, **sections: Any) -> None:
        with refusing_invalid():
            super().__init__(**resolved(without_empty_sections(sections), Path.cwd()))


@dataclass(frozen=True)
class _Origin:
    """For messages alone, so that jobs are equal wherever they came from."""

    file: str = field(default="", compare=False)
    relative_inputs: Collection[str] = field(default=(), compare=False)


class Job(EngineSettings):
    """A validated job. Each argument is a section of the job file, as a mapping. Raises JobError."""

    input: Input
    output: Output
    limits: Limits = Limits()
    _origin: _Origin = PrivateAttr(_Origin())

    @classmethod
    def load(cls, path: str | os.PathLike[str] | None = None, overrides: Mapping[str, Any] | None = None) -> Self:
        """Read a job file, then apply `overrides`, such as `{"sampling.seed": 1}`."""
        return cls._loaded(path, overrides or {}, ())

    def file_anchoring(self, input_path: str) -> str | None:
        """The job file, if this of `input.paths` was typed there as a relative path."""
        return self._origin.file if input_path in self._origin.relative_inputs else None

    @classmethod
    def _loaded(
        cls, path: str | os.PathLike[str] | None, overrides: Mapping[str, Any], optional: Collection[str]
    ) -> Self:
        file = JobFile({}, {}, frozenset()) if path is None else read_job_file(Path(path).expanduser())
        own = {key: line for key, line in file.lines.items() if not overrides.keys() & {key, key.partition(".")[0]}}
        with naming_lines(path, own):
            values = resolved(overridden(file.values, overrides), Path.cwd())
            for name in optional:
                if isinstance(section := values.get(name) or {}, Mapping):
                    values[name] = {**_STAND_INS[name], **section}
            job = cls(**values)
        if "input.paths" in own:
            job._origin = _Origin(str(path), file.relative_inputs)
        return job


def load_job(
    path: str | os.PathLike[str] | None, overrides: Mapping[str, Any] | None, optional: Collection[str] = ()
) -> Job:
    """`optional` names the sections that a command doesn't use, whose required keys may be left out."""
    return Job._loaded(path, overrides or {}, optional)


def overridden(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A prompt's file replaces the prompt."""
    replaced = {f"prompt.{target}": None for key, target in PROMPT_FILES.items() if overrides.get(f"prompt.{key}")}
    return with_overrides(values, {**replaced, **overrides})
