"""A fair sample of a job's rows, the same on every call."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..config.fields import PromptTemplates
from ..config.job import Job
from ..errors import JobError, listing, suggest
from ..output.manifest import FileRange, PlannedFile
from ..storage.schemas import field_paths, holds_text
from .columns import parse_prompts
from .discovery import InputFile, discover_input
from .reader import read_fields
from .sharding import match_input

_MOST_PLACES = 64  # reaching a row may mean decoding its whole row group
_TEXT_BYTES = 16 << 20


@dataclass(frozen=True)
class Sample:
    templates: PromptTemplates
    rows: list[dict[str, Any]]
    sources: list[tuple[str, int]]  # file name and row
    answers: list[Any] | None
    total: int  # rows of the job


def take_sample(job: Job, count: int, expected: str | None = None, *, at_least: int | None = None) -> Sample:
    """`count` rows. Long ones may be as few as `at_least`. `expected` names a column of right answers."""
    files = discover_input(job)
    templates = parse_prompts(job, files)
    if expected is not None:
        _require_text_column(files, expected)
    planned = match_input(job, None, files)
    if not planned.new_rows:
        raise JobError(f"The input {listing(job.input.paths)} has no rows.")
    affordable = int(_TEXT_BYTES * planned.new_rows / max(1.0, planned.text_bytes))
    ranges = spread(planned.files, max(at_least or count, min(count, affordable)))
    fields = list(dict.fromkeys([*templates.fields, *([] if expected is None else [expected])]))
    read = read_fields(ranges, fields)
    answers = None if expected is None else [row[expected] for row in read.fields]
    return Sample(templates, read.fields, read.sources, answers, planned.new_rows)


def _require_text_column(files: Sequence[InputFile], name: str) -> None:
    for file in files:
        if not file.rows:
            continue
        paths = field_paths(file.schema)
        if name not in paths:
            raise JobError(
                f"--expected names '{name}', but the columns of {file.url} are: {listing(paths)}.{suggest(name, paths)}"
            )
        if not holds_text(paths[name][1]):
            raise JobError(f"--expected needs a column of text, but '{name}' holds {paths[name][1]}.")


def spread(files: Sequence[PlannedFile], count: int) -> list[FileRange]:
    """Short runs of rows, each at a random place in its own equal part of the input."""
    total = sum(file.planned_rows for file in files)
    count = min(count, total)
    places = min(count, _MOST_PLACES)
    chance = random.Random(0)
    ranges = []
    remaining = iter(files)
    file = next(remaining)
    first = 0  # the row at which `file` begins
    for place in range(places):
        low, high = count * place // places, count * (place + 1) // places
        start = low + chance.randint((total - count) * place // places, (total - count) * (place + 1) // places)
        stop = start + high - low
        while start < stop:
            while start >= first + file.planned_rows:
                first += file.planned_rows
                file = next(remaining)
            end = min(stop, first + file.planned_rows)
            ranges.append((file, start - first, end - first))
            start = end
    return ranges
