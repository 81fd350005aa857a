"""A shard's rows, read by the worker that decodes them."""

import socket
from collections.abc import Generator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from ..config.fields import MOST_ROW_BYTES, Unusable, normalize_name
from ..errors import RedraftError, wrap_errors
from ..output.manifest import EarlierStep, FileRange, PlannedFile
from ..storage.files import Location, locate, stamp_of
from ..storage.parquet import NotParquet, RangeReader, Ranges, read_footer
from ..storage.retries import with_retries
from ..storage.schemas import conform, values_at
from ..storage.sources import FAULT, FAULT_COLUMNS, digest_of, read_batches, value_faults

_READ_ATTEMPTS = 3


class _FileState(NamedTuple):
    """What any write to a file changes."""

    size: int
    stamp: str
    created: Any  # a local file's ctime, which a writer can't set back as it can the stamp


def _changed(file: PlannedFile) -> RedraftError:
    return RedraftError(f"{file.url} has changed since the run was planned. Run the job again: see input.on_changed.")


@dataclass(frozen=True)
class ShardRows:
    kept: pa.Table
    fields: list[dict[str, Any]]  # a value may be Unusable
    sources: list[tuple[str, int]]  # file name and row


class ShardReader:
    """Keeps its last file open, since the next shard mostly lies further on in it.

    A file that isn't parquet is read from its staged copy or, where there is none, from its start.
    """

    def __init__(self, kept: pa.Schema, fields: Sequence[str], *, retries: bool = False) -> None:
        """With `retries`, it waits out an outage of storage."""
        self._kept = kept
        self._fields = fields
        self._retries = retries
        # A dotted field may be a column itself, or lie within any column that its name starts with.
        starts = (".".join(name.split(".")[:end]) for name in fields for end in range(1, name.count(".") + 2))
        self._columns = list(dict.fromkeys([*kept.names, *starts, *FAULT_COLUMNS]))
        self._open: tuple[str, Ranges] | None = None
        self._opened_as: _FileState | None = None  # of the open file, if that is parquet input
        self._missing: set[str] = set()  # staged copies

    def read(self, ranges: Sequence[FileRange]) -> ShardRows:
        return with_retries("read the input", lambda: self._try(ranges)) if self._retries else self._try(ranges)

    def _try(self, ranges: Sequence[FileRange]) -> ShardRows:
        try:
            return self._read(ranges)
        except RedraftError:
            self._open = self._opened_as = None  # it may stand anywhere
            raise

    def _read(self, ranges: Sequence[FileRange]) -> ShardRows:
        kept, fields, sources = [], [], []
        largest = 0
        for file, start, stop in ranges:
            with wrap_errors(RedraftError, f"read rows {start} to {stop} of {file.url}"):
                for batch in self._batches(file, start, stop):
                    for name, value in file.partitions.items():
                        batch = batch.append_column(name, pa.repeat(pa.scalar(value, pa.string()), len(batch)))
                    if file.step:
                        fields += self._fields_after(file.step, batch)
                        batch = _renamed(batch, file.step)
                    else:
                        fields += self._fields_of(batch, has_faults=file.source is not None)
                    kept.append(conform(batch, self._kept))
                    largest = max(largest, batch.nbytes)
            sources += [(file.name, row) for row in range(start, stop)]
        if largest > MOST_ROW_BYTES:  # an open file keeps buffers as large as its largest value
            self._close()
            pa.default_memory_pool().release_unused()
        return ShardRows(pa.Table.from_batches(kept, self._kept), fields, sources)

    def _batches(self, file: PlannedFile, start: int, stop: int) -> list[pa.RecordBatch]:
        """A file may be rewritten in place while it is open, so rows count only if it is untouched after the read."""
        for _ in range(_READ_ATTEMPTS):
            try:
                reader, first = self._reader(file)
                batches = list(reader.read(first + start, first + stop))
            except Exception:
                if not self._was_touched(file):
                    raise
            else:
                if not self._was_touched(file):
                    return batches
            self._close()  # opening it again tells whether its content has changed
        raise _changed(file)

    def _was_touched(self, file: PlannedFile) -> bool:
        return self._opened_as is not None and self._opened_as != _state_of(file)

    def _fields_of(self, batch: pa.RecordBatch, *, has_faults: bool) -> list[dict[str, Any]]:
        columns = [values_at(batch, name) for name in self._fields]
        rows = [dict(zip(self._fields, values, strict=True)) for values in zip(*columns, strict=True)]
        if has_faults:
            for row, fault in zip(rows, batch[FAULT.name].to_pylist(), strict=True):
                if fault:
                    row.update(dict.fromkeys(row, Unusable(**fault)))
            for at, path, fault in value_faults(batch):
                rows[at].update({name: fault for name in self._fields if _holds(name, path)})
        return rows

    def _fields_after(self, step: EarlierStep, batch: pa.RecordBatch) -> list[dict[str, Any]]:
        """Of an earlier run's rows. A rewrite that failed or was cut off there is no text to work on."""
        named = _renamed(batch, step)
        if step.column in step.renamed:  # a prompt may still call it by its own name
            named = named.append_column(step.column, batch[step.column])
        rows = self._fields_of(named, has_faults=False)
        statuses, errors = (batch[f"{step.column}_{name}"].to_pylist() for name in ("status", "error"))
        for row, status, error in zip(rows, statuses, errors, strict=True):
            if status != "ok":
                # Not one of the statuses that `limits` count, since the earlier run has been judged for this row.
                skipped = Unusable("empty_input", f"skipped, since the earlier step left it {status}: {error}")
                row.update({name: skipped for name in step.rewrite_fields if name in row})
        return rows

    def _reader(self, file: PlannedFile) -> tuple[Ranges, int]:
        """The reader, and the row at which `file` starts in it."""
        if file.staged and file.staged.url not in self._missing:
            with suppress(FileNotFoundError):
                return self._opened(file.staged.url, None), file.staged.first
            self._missing.add(file.staged.url)
        return self._opened(file.url, file), 0

    def _opened(self, url: str, file: PlannedFile | None) -> Ranges:
        if self._open is None or self._open[0] != url:
            self._close()
            location = locate(url)
            if file and file.source:
                self._open = url, Ranges([0], lambda _: source_batches(file))
            else:
                if file:
                    self._opened_as = _require_unchanged(file, location)
                self._open = url, RangeReader(location, self._columns_after(file.step if file else None))
        return self._open[1]

    def _columns_after(self, step: EarlierStep | None) -> list[str]:
        """The columns to read, by their names in the file."""
        if step is None:
            return self._columns
        return [*self._columns, *step.renamed, f"{step.column}_status", f"{step.column}_error"]

    def _close(self) -> None:
        if self._open:
            self._open[1].close()
        self._open = self._opened_as = None


def _renamed(batch: pa.RecordBatch, step: EarlierStep) -> pa.RecordBatch:
    return batch.rename_columns([step.name_of(name) for name in batch.column_names])


def _holds(field: str, path: str) -> bool:
    """Whether the value at the dotted `path` is this field's, or a part of it."""
    return f"{normalize_name(path)}.".startswith(f"{normalize_name(field)}.")


def read_fields(ranges: Sequence[FileRange], fields: Sequence[str]) -> ShardRows:
    """Some rows' fields alone, without the columns that the output keeps."""
    return ShardReader(pa.schema([]), fields).read(ranges)


def source_batches(file: PlannedFile) -> Generator[pa.RecordBatch]:
    """The rows of a file that isn't parquet, from the file itself. It is checked after each read, as it may grow."""
    assert file.source
    location = locate(file.url)
    stamp = f"{file.size}:{file.stamp}"
    for batch in read_batches(location, file.source.dialect, file.source.schema):
        if (now := location.stamp()) != stamp:
            if digest_of(location) != file.digest:
                raise _changed(file)
            stamp = now
        yield batch


def _state_of(file: PlannedFile) -> _FileState:
    try:
        info = locate(file.url).info()
    except FileNotFoundError:
        raise RedraftError(
            f"{file.url} has changed since the run was planned: it is gone, or {socket.gethostname()} can't see it. "
            "Restore it, or run the job again: see input.on_changed."
        ) from None
    return _FileState(info["size"], stamp_of(info), info.get("created"))


def _require_unchanged(file: PlannedFile, location: Location) -> _FileState:
    """Returns the state in which this parquet file was found to be as planned."""
    state = _state_of(file)
    with suppress(NotParquet):  # it is being written
        if file.matches(state.size, state.stamp, read_footer(location, state.size).digest):
            return state
    raise _changed(file)
