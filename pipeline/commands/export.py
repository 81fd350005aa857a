"""`redraft export`: a run's results as JSON Lines, CSV or a folder of documents. It holds one part at a time."""

import base64
import codecs
import csv
import json
import logging
import math
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from datetime import date, time, timedelta
from decimal import Decimal
from pathlib import PurePosixPath
from typing import IO, Any

import pyarrow as pa

from ..config.sections import Input
from ..errors import JobError, RedraftError, counted, known_names, listing, wrap_errors
from ..input.discovery import would_read
from ..input.edits import edited_files, url_now
from ..output.folder import OutputFolder, open_run
from ..output.manifest import Manifest, PlannedFile
from ..output.parts import sources_of
from ..output.pending import pending_work
from ..output.status import finished_statistics
from ..rewrite.completion import STATUSES
from ..storage.files import Location, is_within, locate, map_in_threads, spooled
from ..storage.formats import format_of, uncompressed
from ..storage.schemas import python_value

log = logging.getLogger(__name__)

_MAX_LISTED = 20  # rows of each kind that the result names
_UNSUPPORTED_SUFFIXES = (".json", ".tsv", ".parquet", ".xlsx", ".xls", ".zip", ".txt", ".md", ".html", ".docx", ".pdf")
# The start of a cell that a spreadsheet would run as a formula, unless the cell is a plain number.
_FORMULA = re.compile(r"[\t\r\n]|[\s\0\ufeff]*[-=+@\uff0d\uff1d\uff0b\uff20]")
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")
_IN_A_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


def export(
    output: str | os.PathLike[str],
    to: str | os.PathLike[str],
    *,
    format: str | None = None,
    status: Collection[str] = (),
    partial: bool = False,
    overwrite: bool = False,
    include_edited: bool = False,
) -> dict[str, Any]:
    """Write the run in `output` to `to`, and return what `redraft export --json` prints.

    `format` is jsonl, csv or files, and by default follows the name. `status` keeps only rows with those statuses.
    The rows of a source that has been edited since the run are left out, unless `include_edited`.
    """
    folder, manifest = open_run(output)
    target = locate(os.fspath(to))
    format = format or _format_for(os.fspath(to))
    wanted = known_names("status", status, STATUSES) or STATUSES
    if format not in ("jsonl", "csv", "files"):
        raise JobError(f"The format must be jsonl, csv or files; got '{format}'.")
    shards = finished_statistics(folder, manifest)
    with wrap_errors(JobError, f"export {folder.url} to {target.url}"):
        if len(shards) < len(manifest.shards) and not partial:
            raise JobError(
                f"The run in {output} has {len(shards):,} of its {counted(len(manifest.shards), 'shard')}. "
                "Finish it, or export what it has with --partial."
            )
        waiting = pending_work(manifest.shards, manifest.amendments, shards)
        if waiting and not partial:
            raise JobError(
                f"Rows in {counted(len(waiting), 'part')} of the run in {output} still await a retry. "
                "Run its job to finish that, or export them as they are with --partial."
            )
        names = document_names(manifest.files) if format == "files" else {}
        _require_free(target, format == "files", overwrite)
        _require_safe(target, [target.join(name) for name in names.values()] or [target], folder, manifest)
        _require_outside_input(target, names, folder, manifest)
        edited = [] if include_edited else edited_files(manifest, folder.root)
        if edited:
            _announce_edits(edited, manifest, target, names)

    column = manifest.settings[0].column
    row_filter = RowFilter(column, wanted, manifest.files, edited, needs_text=format == "files")
    parts = (row_filter.apply(folder.read_part(shard)) for shard in shards)
    with wrap_errors(RedraftError, f"write {target.url}"):
        if format == "files":
            write_documents(parts, column, manifest.files, names, target)
        else:
            write_table = write_csv if format == "csv" else write_json_lines
            with spooled(target) as spool:
                write_table(parts, spool)
    return {"to": target.url, "format": format, **row_filter.summary(), "complete": not waiting}


def _format_for(path: str) -> str:
    if path == "-" or path.lower().endswith(_UNSUPPORTED_SUFFIXES) or uncompressed(path) != path:
        raise JobError(f"Export writes a .jsonl file, a .csv file or a folder, not {path}. Rename it, or add --format.")
    format = format_of(path)
    return format if format in ("jsonl", "csv") else "files"


def _require_free(target: Location, is_folder: bool, overwrite: bool) -> None:
    if is_folder:
        if target.fs.isfile(target.path):
            raise JobError(f"{target.url} is a file. Choose another path.")
        if not overwrite and target.names():
            raise JobError(f"{target.url} holds files. Choose another, or add --overwrite.")
    else:
        if target.fs.isdir(target.path):
            raise JobError(f"{target.url} is a folder. Choose another path.")
        if not overwrite and target.fs.exists(target.path):
            raise JobError(f"{target.url} exists. Choose another, or add --overwrite.")


def _require_safe(target: Location, places: Collection[Location], folder: OutputFolder, manifest: Manifest) -> None:
    """Refuse to write outside the target, into the output folder or over the input. Links are resolved first."""
    output = locate(folder.url)
    urls = {url for file in manifest.files for url in (file.url, url_now(file.url, manifest, output))}
    sources = {url if "://" in url else os.path.realpath(url) for url in urls}
    for place in places:
        if not is_within(place, target):
            raise JobError(f"A link leads {place.url} out of {target.url}. Remove it, or choose another folder.")
        if is_within(place, output):
            raise JobError(f"{place.url} lies in the output folder, whose readers would trip over it. Choose another.")
        real_path = os.path.realpath(place.path) if place.is_local else place.url
        if real_path in sources:
            raise JobError(f"{place.url} is part of the run's input, which is never replaced. Choose another path.")


def _require_outside_input(
    target: Location, names: Mapping[str, str], folder: OutputFolder, manifest: Manifest
) -> None:
    """Refuse to write what the job's next run would rewrite again. `names` is empty unless the target is a folder."""
    settings = Input(**manifest.job["input"])
    typed = set(settings.paths) & {file.url for file in manifest.files}
    format = next((file.format for file in manifest.files if file.url not in typed), None)
    if format is None or format == "parquet":  # such a run reads nothing that an export writes
        return
    places = [_place_of(target, names, file, 0) for file in manifest.files if file.name in names] or [target]
    for url in settings.paths:
        # Another store may be out of this machine's reach.
        if url in typed or ("://" in url and url.split("/")[:3] != target.url.split("/")[:3]):
            continue
        path = locate(url_now(url, manifest, folder.root))
        if read := would_read(settings, format, path, places):
            raise JobError(
                f"{read[0].url} would lie in the input {path.url}, and the next run would rewrite it as a new file. "
                "Choose a path outside the input."
            )


def _announce_edits(edited: Sequence[str], manifest: Manifest, target: Location, names: Mapping[str, str]) -> None:
    fix = "Run the job with --set input.on_changed=redo, or add --include-edited to export the old rewrites."
    if not names and len(edited) == sum(1 for file in manifest.files if file.planned_rows):
        raise JobError(f"No row is left to export, since the input has been edited: {listing(edited)}. {fix}")
    log.warning(f"Left out the rewrites of sources that have been edited since the run: {listing(edited)}. {fix}")
    if older := [names[name] for name in edited if names and target.join(names[name]).exists()]:
        log.warning(
            f"{target.url} still has an older {listing(older)}, which would undo that edit. Don't copy it back."
        )


class RowFilter:
    """Keeps the rows with a wanted status and an unedited source, and counts what it keeps and drops."""

    def __init__(
        self,
        column: str,
        wanted: Collection[str],
        files: Sequence[PlannedFile],
        edited: Iterable[str],
        *,
        needs_text: bool,
    ) -> None:
        self._edited = set(edited)
        self._column = column
        self._wanted = wanted
        self._needs_text = needs_text
        self._documents = {file.name for file in files if file.format == "text"}
        self._statuses: Counter[str] = Counter()
        self._flags: Counter[str] = Counter()
        # The rows that need a look, by kind: how many there are, and the first few.
        self._counts: Counter[str] = Counter()
        self._listed: dict[str, list[dict[str, Any]]] = {"left_out": [], "edited": [], "flagged": [], "not_ok": []}

    def apply(self, part: pa.Table) -> pa.Table:
        sources = sources_of(part, self._column)
        statuses = part[f"{self._column}_status"].to_pylist()
        flags_by_row = part[f"{self._column}_flags"].to_pylist()
        has_text = part[self._column].is_valid().to_pylist()
        slices = []  # Arrow can't filter its view types, but it can slice them
        start = 0
        for row, (source, status, flags) in enumerate(zip(sources, statuses, flags_by_row, strict=True)):
            is_edited = source[0] in self._edited
            if is_edited or status not in self._wanted or (self._needs_text and not has_text[row]):
                self._note("edited" if is_edited else "left_out", source, status, flags)
                if row > start:
                    slices.append(part[start:row])
                start = row + 1
                continue
            self._statuses[status] += 1
            if status != "ok":
                self._note("not_ok", source, status, flags)
            if flags:
                self._flags.update(flags)
                self._note("flagged", source, status, flags)
        return pa.concat_tables([*slices, part[start:]])

    def summary(self) -> dict[str, Any]:
        return {
            "rows": self._statuses.total(),
            "rows_by_status": dict(self._statuses),
            "rows_flagged": self._counts["flagged"],
            "rows_by_flag": dict(self._flags.most_common()),
            "rows_left_out": self._counts["left_out"] + self._counts["edited"],
            "rows_edited": self._counts["edited"],
            "edited_sources": sorted(self._edited),
            **{f"first_{kind}": rows for kind, rows in self._listed.items()},
        }

    def _note(self, kind: str, source: tuple[str, int], status: str, flags: list[str] | None) -> None:
        self._counts[kind] += 1
        if self._counts[kind] <= _MAX_LISTED:
            file, row = source
            place = {"file": file, "row": None if file in self._documents else row}
            self._listed[kind].append({**place, "status": status, "flags": flags or []})


def document_names(files: Sequence[PlannedFile]) -> dict[str, str]:
    """Each input file's path within the target. For a table, that is a folder with a file for each row."""
    sources: dict[str, str] = {}
    for file in files:
        if not file.planned_rows:
            continue
        # A source's name may be a whole URL, and an object's key may hold `..`.
        steps = [step for step in re.sub(r"^\w+://", "", uncompressed(file.name)).split("/") if step]
        name = "/".join("_" * len(step) if step in (".", "..") else step for step in steps)
        if sources.setdefault(name, file.name) != file.name:
            raise JobError(f"{sources[name]} and {file.name} would both be written to {name}. Export as JSON Lines.")
    for name, source in sources.items():
        for parent in PurePosixPath(name).parents:
            if clash := sources.get(str(parent)):
                raise JobError(f"{source} would be written within {clash}. Export as JSON Lines.")
    return {source: name for name, source in sources.items()}


def _place_of(target: Location, names: Mapping[str, str], file: PlannedFile, row: int) -> Location:
    place = target.join(names[file.name])
    return place if file.format == "text" else place.join(f"{row:08}.txt")


def write_documents(
    parts: Iterable[pa.Table], column: str, files: Sequence[PlannedFile], names: Mapping[str, str], target: Location
) -> None:
    by_name = {file.name: file for file in files}

    def write(row: tuple[str, dict[str, Any]]) -> None:
        text, source = row
        _place_of(target, names, by_name[source["file"]], source["row"]).publish(text.encode())

    for part in parts:
        list(map_in_threads(write, zip(part[column].to_pylist(), part[f"{column}_source"].to_pylist(), strict=True)))


def write_json_lines(parts: Iterable[pa.Table], file: IO[bytes]) -> None:
    for part in parts:
        names = part.column_names
        for row in _rows(part):
            file.write(f"{_json(dict(zip(names, row, strict=True)))}\n".encode())


def write_csv(parts: Iterable[pa.Table], file: IO[bytes]) -> None:
    """A struct becomes one column for each field. The byte order mark tells a spreadsheet that this is UTF-8."""
    writer = csv.writer(codecs.getwriter("utf-8-sig")(file), quoting=csv.QUOTE_NONNUMERIC)
    for index, part in enumerate(parts):
        flat = part.flatten()
        if index == 0:
            writer.writerow(map(_cell, flat.column_names))
        writer.writerows(map(_cell, row) for row in _rows(flat))


def _rows(part: pa.Table) -> Iterator[tuple[Any, ...]]:
    for batch in part.to_batches(256):
        columns = [[_plain(value) for value in _values(column)] for column in batch.columns]
        yield from zip(*columns, strict=True)


def _values(column: pa.Array) -> list[Any]:
    try:
        return column.to_pylist()
    except (ValueError, OverflowError):
        return [_value(scalar) for scalar in column]


def _value(scalar: pa.Scalar) -> Any:
    """The slow path for a column with text that isn't UTF-8, or a time that Python can't hold. It spoils no other."""
    if not scalar.is_valid:
        return python_value(scalar)
    if isinstance(scalar, pa.StructScalar):
        return {name: _value(inner) for name, inner in scalar.items()}
    if isinstance(scalar, pa.ListScalar):
        return _values(scalar.values)
    if isinstance(scalar, pa.DurationScalar):
        return scalar.value / _IN_A_SECOND[scalar.type.unit]
    value = python_value(scalar)
    if isinstance(scalar, pa.TimestampScalar) and isinstance(value, str):
        return re.sub(r"(?<=\d) ", "T", value)  # as ISO 8601 has it
    return value


def _plain(value: Any) -> Any:
    """The value in a type that JSON has."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {name: _plain(inner) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(inner) for inner in value]
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeError:
            return f"base64:{base64.b64encode(value).decode()}"
    if isinstance(value, Decimal):
        return f"{value:f}"
    if isinstance(value, timedelta):
        return value.total_seconds()
    return value.isoformat() if isinstance(value, date | time) else str(value)


def _json(value: Any) -> str:
    # Some readers take these for line breaks.
    return re.sub("[\x85\u2028\u2029]", lambda match: f"\\u{ord(match[0]):04x}", json.dumps(value, ensure_ascii=False))


def _cell(value: Any) -> Any:
    if isinstance(value, list | dict | bool):
        return _json(value)
    if isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value):
        return f"'{value}"
    return value
