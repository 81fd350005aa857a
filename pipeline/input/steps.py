"""Input that is another run's output: which column is the text, and what becomes of that run's own columns."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import count
from typing import TYPE_CHECKING

import pyarrow as pa

from ..config.fields import find_column, normalize_name
from ..config.job import Job
from ..errors import JobError
from ..output.folder import OutputFolder
from ..output.manifest import EarlierStep, Manifest, PlannedFile
from ..output.parts import stored_result_fields
from ..storage.records import TEXT_COLUMN
from ..storage.schemas import field_paths

if TYPE_CHECKING:
    from .discovery import InputFile

log = logging.getLogger(__name__)

_PART = re.compile(r"(.*)/part-(\d{8})\.parquet", re.DOTALL)


def place_in_run(url: str) -> tuple[str, int] | None:
    """The folder and the shard of a file that is named as a part is."""
    match = _PART.fullmatch(url)
    return (match[1], int(match[2])) if match else None


def with_earlier_steps(job: Job, files: Sequence["InputFile"], planned: Sequence[PlannedFile]) -> list["InputFile"]:
    """The files, with each part of a run as this job reads it. A run that has `planned` files goes on as it began."""
    stored = {file.step.column: file.step for file in planned if file.step}
    if planned and not stored:
        return list(files)

    @cache
    def step_in(url: str) -> EarlierStep | None:
        folder = OutputFolder(url)
        if (manifest := _manifest_in(folder)) is None:
            return None
        if not folder.is_marked_complete():
            log.warning(
                f"The run in {url} isn't complete, so this job reads only what it has so far. "
                "Once it is, run this job again for the rest."
            )
        return stored.get(manifest.settings[0].column) if planned else _plan_step(job, manifest, url)

    known = {file.url: file.step for file in planned}
    schemas: dict[tuple[int, int], pa.Schema] = {}  # files go on sharing one object for each distinct schema

    def as_read(file: "InputFile") -> "InputFile":
        place = place_in_run(file.url)
        step = (step_in(place[0]) or known.get(file.url)) if place else None
        if step is None or f"{step.column}_status" not in file.schema.names:
            return file
        if (key := (id(file.schema), id(step))) not in schemas:
            schemas[key] = pa.schema([field.with_name(step.name_of(field.name)) for field in file.schema])
        # The footer was searched for a text column that only exists once it is renamed.
        return replace(file, step=step, schema=schemas[key], text_bytes=file.text_bytes or file.size)

    return list(map(as_read, files))


def _manifest_in(folder: OutputFolder) -> Manifest | None:
    try:
        return folder.read_manifest()
    except JobError as error:
        log.warning(f"The parts in {folder.url} are read as plain parquet, not as an earlier step. {error}")
        return None


def _plan_step(job: Job, earlier: Manifest, url: str) -> EarlierStep:
    """A job that couldn't run on the columns as they are named carries on from the earlier rewrite."""
    column, text = earlier.settings[0].column, job.input.text_column
    results = [field.name for field in stored_result_fields(earlier.settings[0])]
    names = [*earlier.kept.names, *results]
    source = find_column(text, [*field_paths(earlier.kept), *results])
    is_named = source == column or _prompt_uses(job, column)
    keeps_results = job.output.keep_columns == "all" or any(
        find_column(own, results) for own in job.output.keep_columns
    )
    clashes = keeps_results and job.output.column.casefold() == column.casefold()
    means_the_documents = source == column or find_column(text, {TEXT_COLUMN, earlier.fields[0]})
    if not means_the_documents or (source and not clashes):
        if "text_column" not in job.input.model_fields_set:
            log.warning(
                f"The column '{text}' is what the run in {url} read. To work on what it wrote, set "
                f"input.text_column: {column}, with {{{column}}} in the prompt."
            )
        return EarlierStep(column, {}, text, (column,) if is_named else ())

    prefix = _free_prefix(names)
    renamed = {name: prefix + name.removeprefix(column) for name in results} if clashes else {}
    if is_named:
        return EarlierStep(column, renamed, column, (column,))
    if source in names:
        renamed[source] = f"{prefix}_{TEXT_COLUMN}"
    return EarlierStep(column, renamed | {column: text}, text, (text, column))


def _prompt_uses(job: Job, column: str) -> bool:
    prompts = [job.prompt.system or "", *job.prompt.users.values()]
    fields = (name for prompt in prompts for name in re.findall(r"\{([^{}]*)\}", prompt.replace("{{", "")))
    return normalize_name(column) in map(normalize_name, fields)


def _free_prefix(columns: Sequence[str]) -> str:
    """step1, or step2 where an earlier job has used that, and so on."""
    taken = {normalize_name(name).partition("_")[0] for name in columns}
    return next(prefix for number in count(1) if (prefix := f"step{number}") not in taken)
