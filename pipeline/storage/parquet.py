"""Parquet footers, ranges of rows, and whole files as bytes."""

import bisect
import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from .files import Location

TAIL_BYTES = 1 << 16
_MAGIC = b"PAR1"
_BATCH_ROWS = 256


class NotParquet(Exception):
    pass


class Footer(NamedTuple):
    metadata: Any  # pq.FileMetaData
    digest: str  # of the file's last TAIL_BYTES, or of a longer footer


def read_footer(file: Location, size: int) -> Footer:
    tail = file.read_range(max(0, size - TAIL_BYTES), size) if size else b""
    if len(tail) < 12 or not tail.endswith(_MAGIC):
        raise NotParquet("it doesn't end as a parquet file does, so it is of another format or cut short")
    length = int.from_bytes(tail[-8:-4], "little") + 8
    if len(tail) < length <= size:
        tail = file.read_range(size - length, size)
    try:
        return Footer(pq.read_metadata(pa.BufferReader(tail)), hashlib.sha256(tail).hexdigest()[:32])
    except (pa.ArrowException, OSError) as error:
        raise NotParquet(f"its footer is damaged ({error})") from error


def extremes(metadata: Any, field: pa.Field) -> pa.Array:
    """A plain column's least and greatest value in each row group, where the footer has them."""
    columns = [at for at in range(metadata.num_columns) if metadata.schema.column(at).path == field.name]
    found = [
        metadata.row_group(group).column(at).statistics for group in range(metadata.num_row_groups) for at in columns
    ]
    return pa.array([value for own in found if own and own.has_min_max for value in (own.min, own.max)], field.type)


def to_bytes(table: pa.Table, footer: Callable[[], dict[bytes, bytes]]) -> bytes:
    """`footer` is asked once the rows are encoded. Its entries stay out of the schema, so all parts share one."""
    sink = pa.BufferOutputStream()
    # Version 1 pages are the ones that every reader knows.
    with pq.ParquetWriter(sink, table.schema, compression="zstd", data_page_version="1.0") as writer:
        writer.write_table(table)
        writer.add_key_value_metadata(footer())
    return sink.getvalue().to_pybytes()


class RangeReader:
    """Reads ranges of one file's rows. Parquet can't seek within a row group, so ascending ranges go on where the
    last one ended."""

    def __init__(self, file: Location, columns: Sequence[str]) -> None:
        self._stream = file.fs.open(file.path, "rb")
        self._file = pq.ParquetFile(self._stream, pre_buffer=False, buffer_size=1 << 20)
        self._columns = [name for name in columns if name in self._file.schema_arrow.names]
        metadata = self._file.metadata
        self._group_starts = [0]
        for group in range(metadata.num_row_groups):
            self._group_starts.append(self._group_starts[-1] + metadata.row_group(group).num_rows)
        self._batches: Iterator[pa.RecordBatch] | None = None
        self._batch: pa.RecordBatch | None = None  # what is left of the last batch
        self._position = 0  # of its first row

    def read(self, start: int, stop: int) -> list[pa.RecordBatch]:
        group = bisect.bisect_right(self._group_starts, start) - 1
        if self._batches is None or not self._group_starts[group] <= self._position <= start:
            groups = range(group, len(self._group_starts) - 1)
            self._batches = (
                batch
                for at in groups
                for batch in self._file.iter_batches(_BATCH_ROWS, [at], self._columns, use_threads=False)
            )
            self._batch, self._position = None, self._group_starts[group]
        pieces = []
        while self._position < stop:
            if not self._batch:
                self._batch = next(self._batches, None)
                if self._batch is None:
                    raise OSError(f"it ends after {self._position} rows")
            count = min(len(self._batch), (start if self._position < start else stop) - self._position)
            if self._position >= start:
                pieces.append(self._batch.slice(0, count))
            self._batch, self._position = self._batch.slice(count), self._position + count
        return pieces

    def close(self) -> None:
        self._stream.close()
