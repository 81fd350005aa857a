"""Looks at a job's input, and refuses what can't work. Parquet shows its footer; other formats are read through."""

import logging
import os
import re
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from threading import Semaphore

import pyarrow as pa
import pyarrow.parquet as pq

from ..config.fields import find_column, normalize_name
from ..config.job import Job
from ..config.sections import Format, Input
from ..errors import JobError, brief, counted, listing
from ..output.manifest import EarlierStep, PlannedFile, Source, encode_schema
from ..storage import hub
from ..storage.files import Location, is_within, locate, map_in_threads
from ..storage.formats import Dialect, Malformed, format_of
from ..storage.listing import Listed, list_files, partitions_of, would_list
from ..storage.parquet import NotParquet, is_all_null, read_footer
from ..storage.records import is_valid_unicode
from ..storage.schemas import field_paths
from ..storage.sources import scan
from .exclusion import excluding
from .kinds import choose_formats, is_about_the_data, optional_names
from .steps import with_earlier_steps

log = logging.getLogger(__name__)

_SMALL_BYTES = 1 << 20
_MOST_LARGE_SCANS = 8
_MOST_NOTICES = 10
_NAMES = {"parquet": "parquet", "jsonl": "JSON Lines", "csv": "CSV", "tsv": "TSV", "xlsx": "a workbook", "text": "text"}
_OTHER_SPREADSHEETS = (".xls", ".xlsb", ".ods", ".numbers")


@dataclass(frozen=True)
class InputFile:
    name: str
    url: str
    rows: int
    size: int
    stamp: str
    digest: str
    text_bytes: int
    schema: pa.Schema  # with its partitions
    partitions: dict[str, str | None]
    source: Source | None
    kept_bytes: tuple[tuple[int, int], ...]  # for each row group: its rows, and the bytes of its kept columns
    step: EarlierStep | None = None  # if it is a part of another run's output; `schema` has the names that it gives


def discover_input(job: Job, planned: Sequence[PlannedFile] = ()) -> list[InputFile]:
    """The job's files, in name order. A `planned` one that is as it was isn't read again."""
    listed = _list_input(job)
    inspector = _Inspector(job, planned, alone=len(listed) == 1)
    so_far = {key: file.format for file in planned for key in (file.name, file.url)}
    formats = choose_formats(job.input, listed, so_far, lambda: inspector.finds_parquet(listed))
    chosen = [(file, format) for file, format in zip(listed, formats, strict=True) if format]
    # Hive and Spark leave such files for tasks without rows.
    blank = {file.name for file, format in chosen if format == "parquet" and not file.size and file.name not in so_far}
    if len(blank) == len(chosen):  # then reading them gives the right message
        blank = set()
    chosen = [(file, format) for file, format in chosen if file.name not in blank]
    optional = optional_names(job.input, [file for file, _ in chosen], so_far)
    inspected = map_in_threads(lambda pair: inspector.inspect(*pair, is_optional=pair[0].name in optional), chosen)
    files = [found for found in inspected if found]
    read = {file.url for file in files}
    others = [file.name for file in listed if file.location.url not in read and file.name not in blank]
    fix = _fix_for(others)
    if not files:
        raise JobError(
            "There are no parquet, JSON Lines, CSV, TSV, .xlsx, .txt or .md files to read in "
            + listing(job.input.paths)
            + (" that input.exclude leaves in." if job.input.exclude else ".")
            + (f" It has {listing(others, 5)}. {fix}" if others else "")
        )
    empty = [file.name for file in files if file.source and not file.rows]
    if len(empty) == len(files):  # unlike parquet, they don't even tell their columns
        raise JobError(f"The input has no rows: there are none in {listing(empty, 5)}. Check what wrote it.")
    if empty := [*empty, *sorted(blank)]:
        log.warning(f"There are no rows in {counted(len(empty), 'file')} of the input: {listing(empty, 5)}.")
    if others := [name for name in others if not is_about_the_data(name)]:
        log.warning(f"Left out {counted(len(others), 'file')} of another kind: {listing(others, 5)}. {fix}")
    inspector.warn()
    _require_sheet_for_its_keys(job.input, files)
    return with_earlier_steps(job, files, planned)


def _fix_for(unread: Sequence[str]) -> str:
    if any(name.lower().endswith(_OTHER_SPREADSHEETS) for name in unread):
        return "To read a spreadsheet, save it as an Excel Workbook (.xlsx)."
    return "To read other files, name them in input.paths and their format in input.format."


def _require_sheet_for_its_keys(settings: Input, files: Sequence[InputFile]) -> None:
    key = "sheet" if settings.sheet else "header_row" if settings.header_row != "auto" else None
    if key and not any(file.source and file.source.dialect.layout for file in files):
        raise JobError(
            f"input.{key} is only for .xlsx files, but the job reads {listing((file.name for file in files), 3)}. "
            "Remove the key, or set input.format: xlsx."
        )


def would_read(settings: Input, so_far: Format, path: Location, files: Sequence[Location]) -> list[Location]:
    """Which of these new CSV, JSON Lines or text files a run on the format `so_far` would take for input.

    `path` stands for one of `settings.paths`.
    """
    if settings.on_new == "ignore":
        return []
    listed = excluding(settings.exclude, would_list(path, files, partial(_is_document, settings)))
    formats = choose_formats(settings, listed, {file.name: so_far for file in listed}, has_parquet=lambda: False)
    return [file.location for file, format in zip(listed, formats, strict=True) if format not in (None, "parquet")]


class _Inspector:
    def __init__(self, job: Job, planned: Sequence[PlannedFile], *, alone: bool) -> None:
        self._settings = settings = job.input
        self._keep_columns = job.output.keep_columns
        self._alone = alone
        self._typed = set(settings.paths)
        self._planned = {file.url: file for file in planned}
        self._schemas: dict[bytes, pa.Schema] = {}  # one object for each distinct schema
        # A scan may hold a row of many megabytes, and gains nothing from more threads than cores.
        self._large_scans = Semaphore(min(os.cpu_count() or 1, _MOST_LARGE_SCANS))
        self._broken: dict[str, tuple[int, str]] = {}  # by file name: how many rows are, and the first one's cause
        self._notices: list[tuple[str, str]] = []  # each with its file's name

    def warn(self) -> None:
        """Of what the scans have met."""
        if broken := self._broken:
            total = counted(sum(rows for rows, _ in broken.values()), "row is", "rows are")
            log.warning(
                f"{total} broken in {listing(sorted(broken), 5)}, and will be invalid_input. "
                f"In {min(broken)}, {broken[min(broken)][1]}."
            )
        for name, notice in sorted(self._notices)[:_MOST_NOTICES]:
            log.warning(f"In {name}, {notice}.")
        if unshown := self._notices[_MOST_NOTICES:]:
            log.warning(f"{counted(len(unshown), 'more such warning is', 'more such warnings are')} not shown.")

    def finds_parquet(self, listed: Sequence[Listed]) -> bool:
        """Outside the typed files. Hive's have no suffix, so any that a name doesn't explain may be parquet."""
        formats = [(file, format_of(file.name)) for file in listed if file.location.url not in self._typed]
        if any(format == "parquet" for _, format in formats):
            return True
        unexplained = [file for file, format in formats if not format]
        return any(map_in_threads(lambda file: self.inspect(file, None), unexplained))

    def inspect(self, file: Listed, format: Format | None, *, is_optional: bool = False) -> InputFile | None:
        """None for a file that only might have been parquet and isn't, or `is_optional` and holds no documents."""
        url = file.location.url
        known = self._planned.get(url)
        is_typed = url in self._typed or (file.named and self._alone)
        expected = format is not None and (is_typed or format_of(file.name) == "parquet")
        try:
            if format in (None, "parquet") or (is_typed and not (known and known.source)):
                with nullcontext() if expected and format == "parquet" else suppress(NotParquet):
                    found = self._from_footer(file)
                    is_copy = not expected and ".parquet." in file.name.rpartition("/")[2]  # unfinished, or a backup
                    return None if is_copy else found
            if format is None or format == "parquet":
                return None
            if not is_optional:
                return self._from_scan(file, format)
            with suppress(Malformed):
                found = self._from_scan(file, format)
                return found if find_column(self._settings.text_column, field_paths(found.schema)) else None
            return None
        except Exception as error:  # each storage driver has its own
            raise _unreadable(file, format or "parquet", error) from error

    def _from_footer(self, file: Listed) -> InputFile:
        metadata, digest = read_footer(file.location, file.size)
        schema = metadata.schema.to_arrow_schema().remove_metadata()
        text = find_column(self._settings.text_column, schema.names)
        for at, field in enumerate(schema):
            # pandas takes a column of nothing but missing values for numbers.
            if field.name == text and pa.types.is_floating(field.type) and is_all_null(metadata, field.name):
                schema = schema.set(at, field.with_type(pa.null()))
        text_bytes = _column_bytes(metadata, self._settings.text_column)
        found = self._found(file, metadata.num_rows, digest, text_bytes, schema)
        return replace(found, kept_bytes=_kept_bytes(metadata, self._keep_columns))

    def _from_scan(self, file: Listed, format: Format) -> InputFile:
        known = self._planned.get(file.location.url)
        dialect = Dialect.of(self._settings, format)
        stored = known.source if known and known.source and known.source.dialect == dialect else None
        if known and stored and file.stamp and (known.size, known.stamp) == (file.size, file.stamp):
            return self._found(file, known.rows, known.digest, stored.text_bytes, stored.schema, stored)
        with self._large_scans if file.size > _SMALL_BYTES else nullcontext():
            found = scan(file.location, dialect)
        if found.broken_rows:
            self._broken[file.name] = found.broken_rows, found.first_broken
        self._notices += [(file.name, notice) for notice in found.notices]
        columns = "" if format == "text" else sys.intern(encode_schema(found.schema))
        source = Source(dialect, columns, found.text_bytes, found.large)
        if known and stored and known.digest == found.digest:  # its types stay those that its release inferred
            source = stored
        return self._found(file, found.rows, found.digest, source.text_bytes, source.schema, source)

    def _found(
        self, file: Listed, rows: int, digest: str, text_bytes: int, schema: pa.Schema, source: Source | None = None
    ) -> InputFile:
        url = file.location.url
        if not is_valid_unicode(url):
            raise JobError("its name is not valid UTF-8. Rename it")
        own = set(map(normalize_name, schema.names))  # a column in the file wins
        partitions = {
            name: value for name, value in partitions_of(file.name).items() if normalize_name(name) not in own
        }
        schema = pa.schema([*schema, *((name, pa.string()) for name in partitions)])
        schema = self._schemas.setdefault(schema.serialize().to_pybytes(), schema)
        kept_bytes = ((rows, text_bytes),)  # a scan counts whole rows
        return InputFile(
            file.name, url, rows, file.size, file.stamp, digest, text_bytes, schema, partitions, source, kept_bytes
        )


def _unreadable(file: Listed, format: Format, error: Exception) -> JobError:
    url = file.location.url
    if refusal := hub.refusal(error):
        return JobError(f"Can't read {url}: {refusal}.")
    if format == "parquet" and file.name.lower().endswith(_OTHER_SPREADSHEETS):
        return JobError(f"Can't read {url}. {_fix_for([file.name])}")
    fix = "" if format_of(file.name) else " If it is of another format, name that in input.format."
    return JobError(f"Can't read {url} as {_NAMES[format]}: {brief(error)}.{fix}")


def _list_input(job: Job) -> list[Listed]:
    output = locate(job.output.path)
    if job.cache.url and is_within(locate(job.cache.url), output):
        raise JobError(f"cache.url lies in the output folder {job.output.path}. Give the cache a folder of its own.")
    by_url: dict[str, Listed] = {}
    for path in job.input.paths:
        if is_within(locate(path), output):
            raise JobError(f"The input {path} lies in the output folder. Give the output a folder of its own.")
        try:
            files = list_files(path, partial(_is_document, job.input))
        except FileNotFoundError as error:
            raise JobError(
                f"The input {error.filename or path} doesn't exist, and matches no file.{_why(job, path)}"
            ) from error
        except JobError:
            raise
        except Exception as error:  # each storage driver has its own
            raise JobError(f"Can't list the input {path}: {brief(error)}") from error
        for file in excluding(job.input.exclude, files):
            if not is_within(file.location, output):
                by_url.setdefault(file.location.url, file)
    files = [by_url[url] for url in sorted(by_url)]
    if max(Counter(file.name for file in files).values(), default=1) == 1:
        return files
    # Two folders hold the same name, so names start where the folders part.
    shared = _common_folder(min(by_url), max(by_url))
    return [file._replace(name=file.location.url.removeprefix(shared).lstrip("/")) for file in files]


def _is_document(settings: Input, name: str) -> bool:
    return settings.format == "text" or (settings.format == "auto" and format_of(name) == "text")


def _why(job: Job, missing: str) -> str:
    if variable := re.search(r"\$(\w+)", missing):
        return f" For an environment variable, write ${{{variable[1]}}}."
    if hub.is_on_hub(missing):
        return hub.why_missing(missing)
    if ", " in missing:
        return " Several paths need a list, [a, b], or an --input each."
    file = job.file_anchoring(missing)
    return f" A relative path in {file} starts at that file's folder, not at the working folder." if file else ""


def _common_folder(first: str, last: str) -> str:
    folder = first
    while folder and not last.startswith(f"{folder}/"):
        folder = folder.rpartition("/")[0]
    return folder


def _column_bytes(metadata: pq.FileMetaData, path: str) -> int:
    columns = [
        at
        for at in range(metadata.num_columns)
        if normalize_name(metadata.schema.column(at).path) == normalize_name(path)
    ]
    return sum(
        metadata.row_group(group).column(at).total_uncompressed_size
        for group in range(metadata.num_row_groups)
        for at in columns
    )


def _kept_bytes(metadata: pq.FileMetaData, kept: Sequence[str]) -> tuple[tuple[int, int], ...]:
    paths = [f"{normalize_name(metadata.schema.column(at).path)}." for at in range(metadata.num_columns)]
    starts = ("",) if kept == "all" else tuple(f"{normalize_name(name)}." for name in kept)
    columns = [at for at, path in enumerate(paths) if path.startswith(starts)]
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    return tuple((group.num_rows, sum(group.column(at).total_uncompressed_size for at in columns)) for group in groups)
