"""The input's columns: which the prompt uses, and which the output keeps."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa

from ..config.fields import PromptTemplates, find_column
from ..config.job import Job
from ..config.lint import lint_fields
from ..errors import JobError, listing, suggest, wrap_errors
from ..output.parts import result_fields
from ..storage.files import locate
from ..storage.parquet import extremes, read_footer
from ..storage.schemas import (
    align_column_names,
    common_type,
    field_paths,
    holds_text,
    is_string,
    storable,
    widen_dictionary_indexes,
)
from .discovery import InputFile

log = logging.getLogger(__name__)


def parse_prompts(job: Job, files: Sequence[InputFile], *, is_stored: bool = False) -> PromptTemplates:
    """The job's prompts, once every file is known to have their fields. `is_stored` is as in `lint_fields`."""
    # A file whose only rows are over the limit shows no columns, and those rows need none.
    distinct = _one_for_each_schema([file for file in files if file.schema.names] or files)
    paths = list(map(_fields_in, distinct))
    column = next((file.step.text_field for file in distinct if file.step), job.input.text_column)
    names: dict[str, None] = {}
    for file, own in zip(distinct, paths, strict=True):
        found = find_column(column, own) if own else column
        if found is None:
            header = file.source.dialect.header_advice if file.source else ""
            texts = [name for name, (_, kind) in own.items() if is_string(kind)]
            hint = suggest(column, own) or (f" Did you mean '{texts[0]}'?" if len(texts) == 1 else "")
            raise JobError(
                f"{file.url} has no column '{column}'.{hint}\n"
                f"Its columns are: {listing(own)}. Name the documents' column in input.text_column.{header}"
            )
        if own and not holds_text(own[found][1]):
            raise JobError(
                f"The column '{found}' of {file.url} holds {own[found][1]}, not text.\n"
                f"Its columns are: {listing(own)}. Name the documents' column in input.text_column."
            )
        # However a file spells the documents' column, it is one field.
        names |= dict.fromkeys(column if name == found else name for name in own or [column])
    for warning in lint_fields(job.prompt, job.checks, names, is_stored=is_stored):
        log.warning(warning)
    templates = PromptTemplates.parse(job.prompt.system, job.prompt.users_by_key, names, column)
    are_files = all(file.source and file.source.dialect.format == "text" for file in distinct)
    templates = replace(templates, checked=job.checks.fields(names), texts_are_files=are_files)
    for file, own in zip(distinct, paths, strict=True):
        for name in templates.fields:
            if own and find_column(name, own) is None:
                raise JobError(f"The job uses the field {{{name}}}, but {file.url} has no such column.")
    return templates


def _fields_in(file: InputFile) -> dict[str, tuple[tuple[str, ...], pa.DataType]]:
    """As `field_paths`. An earlier step's rewrite is a field under its own name too, whatever its column is called."""
    paths = field_paths(file.schema)
    return paths | {file.step.column: paths[file.step.name_of(file.step.column)]} if file.step else paths


def kept_schema(job: Job, files: Sequence[InputFile]) -> pa.Schema:
    """The input columns that go into the output, each with a type that holds every file's values."""
    distinct = _one_for_each_schema(files)
    known = _first_spellings(distinct)
    names = known.names if job.output.keep_columns == "all" else _chosen(job.output.keep_columns, known.names)
    types: dict[str, pa.DataType] = {}
    wanted = set(names)
    for file in distinct:
        for field in align_column_names(file.schema, known):
            if field.name not in wanted:
                continue
            merged = common_type(types.get(field.name, field.type), field.type)
            if merged is None:
                raise JobError(
                    f"The column '{field.name}' is {field.type} in {file.url}, but {types[field.name]} in earlier "
                    "files. Give it one type, or leave it out with output.keep_columns."
                )
            types[field.name] = merged
    # Spark and DuckDB ignore case in column names.
    results = result_fields(job.output.column, job.prompt.thinking, job.editing.minimal, job.has_several_rewrites)
    ours = {field.name.casefold() for field in results}
    if clashes := [name for name in names if name.casefold() in ours]:
        raise JobError(
            f"The input already has a column '{clashes[0]}', which the output needs for itself. "
            "Choose another output.column, or leave it out with output.keep_columns."
        )
    return pa.schema([(name, widen_dictionary_indexes(storable(types[name]))) for name in names])


def _first_spellings(files: Sequence[InputFile]) -> pa.Schema:
    """Every column, as the first file that has it spells it."""
    known = pa.schema([])
    for file in files:
        if repeated := [name for name, count in Counter(file.schema.names).items() if count > 1]:
            raise JobError(f"{file.url} has two columns named '{repeated[0]}'. Rename one.")
        seen = set(known.names)
        known = pa.schema(
            [*known, *(field for field in align_column_names(file.schema, known) if field.name not in seen)]
        )
    return known


def _chosen(wanted: Sequence[str], known: Sequence[str]) -> list[str]:
    names = []
    for name in wanted:
        if (found := find_column(name, known)) is None:
            raise JobError(
                f"output.keep_columns names '{name}', but the input's columns are: {listing(known)}."
                + (suggest(name, known) or " It takes a list, such as [id, text], or [] for none.")
            )
        names.append(found)
    return list(dict.fromkeys(names))


def require_fit(file: InputFile, kept: pa.Schema, *, keeps_all: bool) -> None:
    """Refuse a file that joins a run whose parts already have the columns `kept`."""
    for field in align_column_names(file.schema, kept):
        if field.name in kept.names:
            stored = kept.field(field.name).type
            if common_type(stored, field.type) == stored or (is_string(stored) and is_string(field.type)):
                continue
            problem = f"its column '{field.name}' is {field.type}, not {stored}"
        elif keeps_all and field.name not in file.partitions:
            problem = f"it has a new column '{field.name}'"
        else:
            continue
        raise JobError(
            f"The file {file.url} doesn't fit the output so far: {problem}. "
            "Run it into another folder, or leave it out with input.on_new: ignore or on_changed: keep."
        )


def require_exact_values(files: Sequence[InputFile], kept: pa.Schema) -> None:
    """A wider type can still lack some values, as a double lacks large ids. A file's extremes show them."""
    widened = {id(file.schema): _widened_fields(file, kept) for file in _one_for_each_schema(files)}
    for file in files:
        if not file.rows:
            continue
        for field, kind in widened[id(file.schema)]:
            with wrap_errors(JobError, f"read {file.url}"):
                values = _extremes(file, field)
            try:
                values.cast(kind)
            except pa.ArrowInvalid:
                raise JobError(
                    f"The column '{field.name}' is {kind} in other files, which can't hold its "
                    f"{field.type} values in {file.url}. Give it one type, or leave it out with output.keep_columns."
                ) from None


def _widened_fields(file: InputFile, kept: pa.Schema) -> list[tuple[pa.Field, pa.DataType]]:
    """The file's whole numbers and times that have another type in the output, each with that type."""
    in_output = {name: kind for name, (_, kind) in field_paths(kept).items()}
    aligned = field_paths(align_column_names(file.schema, kept)).items()
    widened = []
    for own_name, (name, (_, kind)) in zip(field_paths(file.schema), aligned, strict=False):
        if in_output.get(name, kind) != kind and (pa.types.is_integer(kind) or pa.types.is_temporal(kind)):
            widened.append((pa.field(own_name, kind), in_output[name]))
    return widened


def _extremes(file: InputFile, field: pa.Field) -> pa.Array:
    """A scan notes only whether a double would round a whole number, so one such number stands for them."""
    if file.source is None:
        return extremes(read_footer(locate(file.url), file.size).metadata, field)
    return pa.array([2**53 + 1 if field.name in file.source.large else 0], field.type)


def _one_for_each_schema(files: Sequence[InputFile]) -> list[InputFile]:
    """Files without rows have no say, unless all are empty."""
    return list({id(file.schema): file for file in [file for file in files if file.rows] or files}.values())
