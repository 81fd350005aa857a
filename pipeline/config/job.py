"""The job type, and the part of it that an engine needs."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Self

from .documents import Checks, Chunking
from .reading import read_job_file, with_absolute_paths, with_overrides
from .sections import Cache, Input, Limits, Model, Output, Prompt, Sampling, Workers
from .speculation import Speculation
from .validation import refusing_invalid, without_empty_sections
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
            super().__init__(**with_absolute_paths(without_empty_sections(sections), Path.cwd()))


class Job(EngineSettings):
    """A validated job. Each argument is a section of the job file, as a mapping. Raises JobError."""

    input: Input
    output: Output
    limits: Limits = Limits()

    @classmethod
    def load(cls, path: str | os.PathLike[str] | None = None, overrides: Mapping[str, Any] | None = None) -> Self:
        """Read a job file, then apply `overrides`, such as `{"sampling.seed": 1}`."""
        return cls(**_values(path, overrides))


def load_job(
    path: str | os.PathLike[str] | None, overrides: Mapping[str, Any] | None, optional: Collection[str] = ()
) -> Job:
    """`optional` names the sections that a command doesn't use, whose required keys may be left out."""
    values = _values(path, overrides)
    for name in optional:
        if isinstance(section := values.get(name) or {}, Mapping):
            values[name] = {**_STAND_INS[name], **section}
    return Job(**values)


def _values(path: str | os.PathLike[str] | None, overrides: Mapping[str, Any] | None) -> dict[str, Any]:
    return with_overrides({} if path is None else read_job_file(Path(path).expanduser()), overrides or {})
