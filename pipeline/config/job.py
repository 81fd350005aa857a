"""The job type, and the part of it that an engine needs."""

import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from .documents import Checks, Chunking
from .reading import read_job_file, resolved, with_overrides
from .sections import PROMPT_FILES, Cache, Input, Limits, Model, Output, Prompt, Sampling, Workers
from .speculation import Speculation
from .validation import naming_lines, refusing_invalid, without_empty_sections
from .values import Section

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


class Job(EngineSettings):
    """A validated job. Each argument is a section of the job file, as a mapping. Raises JobError."""

    input: Input
    output: Output
    limits: Limits = Limits()

    @classmethod
    def load(cls, path: str | os.PathLike[str] | None = None, overrides: Mapping[str, Any] | None = None) -> Self:
        """Read a job file, then apply `overrides`, such as `{"sampling.seed": 1}`."""
        with _values(path, overrides) as values:
            return cls(**values)


def load_job(
    path: str | os.PathLike[str] | None, overrides: Mapping[str, Any] | None, optional: Collection[str] = ()
) -> Job:
    """`optional` names the sections that a command doesn't use, whose required keys may be left out."""
    with _values(path, overrides) as values:
        for name in optional:
            if isinstance(section := values.get(name) or {}, Mapping):
                values[name] = {**_STAND_INS[name], **section}
        return Job(**values)


def overridden(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A prompt's file replaces the prompt."""
    replaced = {f"prompt.{target}": None for key, target in PROMPT_FILES.items() if overrides.get(f"prompt.{key}")}
    return with_overrides(values, {**replaced, **overrides})


@contextmanager
def _values(path: str | os.PathLike[str] | None, overrides: Mapping[str, Any] | None) -> Iterator[dict[str, Any]]:
    """The job's values. A refusal within the block names the line of each key that came from the file."""
    values, lines = ({}, {}) if path is None else read_job_file(Path(path).expanduser())
    overrides = overrides or {}
    own = {key: line for key, line in lines.items() if not overrides.keys() & {key, key.partition(".")[0]}}
    with naming_lines(path, own):
        yield resolved(overridden(values, overrides), Path.cwd())
