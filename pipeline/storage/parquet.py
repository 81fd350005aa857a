"""Parquet files: reading a footer or a range of rows, and encoding a table in memory."""

import bisect
import hashlib
from collections.abc import Callable, Generator, Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from .. import heartbeat
from ..config.fields import MOST_ROW_BYTES, normalize_name
from ..errors import counted
from .files import Location
from .formats import Malformed
from .schemas import field_paths

TAIL_BYTES = 1 << 16
_MAGIC = b"PAR1"
_BATCH_ROWS = 256
_BATCH_BYTES = 16 << 20
_FEW_ROWS = 1024


class NotParquet(Exception):
    """A file has no readable parquet footer. The message says why."""


class Footer(NamedTuple):
    metadata: Any  # pq.FileMetaData
    digest: str  # of the file's last TAIL_BYTES, or of a longer footer


def read_footer(file: Location, size: int) -> Footer:
    if not size:
        raise NotParquet("it is empty, so it was cut short or never written")
    tail = file.read_range(max(0, size - TAIL_BYTES), size)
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
    columns = [index for index in range(metadata.num_columns) if metadata.schema.column(index).path == field.name]
    values = []
    for group in range(metadata.num_row_groups):
        for column in columns:
            statistics = metadata.row_group(group).column(column).statistics
            if statistics and statistics.has_min_max:
                values += [statistics.min, statistics.max]
    return pa.array(values, field.type)


def is_all_null(metadata: Any, name: str) -> bool:
    """Whether the footer shows that a plain column has no value."""
    columns = [index for index in range(metadata.num_columns) if metadata.schema.column(index).path == name]
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    statistics = [group.column(column).statistics for group in groups for column in columns]
    return sum(own.null_count for own in statistics if own and own.has_null_count) == metadata.num_rows


class Ranges:
    """Reads ranges of rows from a stream of batches that can only be opened at the rows in `starts`.

    `batches_from(index)` opens it at `starts[index]`. A later range goes on from the last one where that is nearer.
    """

    def __init__(self, starts: Sequence[int], batches_from: Callable[[int], Generator[pa.RecordBatch]]) -> None:
        self._starts = starts
        self._batches_from = batches_from
        self._batches: Generator[pa.RecordBatch] | None = None
        self._batch: pa.RecordBatch | None = None  # what is left of the last batch
        self._position = 0  # of its first row

    def read(self, start: int, stop: int) -> Iterator[pa.RecordBatch]:
        nearest = bisect.bisect_right(self._starts, start) - 1
        if self._batches is None or not self._starts[nearest] <= self._position <= start:
            self._batches = self._batches_from(nearest)
            self._batch = None
            self._position = self._starts[nearest]
        while self._position < stop:
            if not self._batch:
                self._batch = None  # an empty slice would hold the last batch's memory while the next is decoded
                self._batch = next(self._batches, None)
                if self._batch is None:
                    raise Malformed(f"it ends after {counted(self._position, 'row')}")
                heartbeat.beat()
            is_skipping = self._position < start
            end = start if is_skipping else stop
            count = min(len(self._batch), end - self._position)
            if not is_skipping:
                yield self._batch.slice(0, count)
            self._batch = self._batch.slice(count)
            self._position += count

    def close(self) -> None:
        if self._batches:
            self._batches.close()


class RangeReader(Ranges):
    """Reads ranges of one file's rows. Parquet can't seek within a row group."""

    def __init__(self, file: Location, columns: Sequence[str]) -> None:
        self._stream = file.fs.open(file.path, "rb")
        self._file = pq.ParquetFile(self._stream, pre_buffer=False, buffer_size=1 << 20)
        wanted = set(map(normalize_name, columns))
        self._columns = [name for name in self._file.schema_arrow.names if normalize_name(name) in wanted]
        self._groups = [self._file.metadata.row_group(index) for index in range(self._file.num_row_groups)]
        super().__init__([0, *accumulate(group.num_rows for group in self._groups)], self._from_group)

    def _from_group(self, first: int) -> Generator[pa.RecordBatch]:
        for index, group in enumerate(self._groups[first:], first):
            yield from self._file.iter_batches(_batch_rows(group), [index], self._columns, use_threads=False)

    def close(self) -> None:
        super().close()
        self._stream.close()


def _batch_rows(group: pq.RowGroupMetaData) -> int:
    """A footer gives no sizes of rows. A large group of few rows is read row by row, since several may be huge."""
    if group.total_byte_size > MOST_ROW_BYTES and group.num_rows <= _FEW_ROWS:
        return 1
    return min(_BATCH_ROWS, 1 + _BATCH_BYTES * group.num_rows // max(1, group.total_byte_size))


class ParquetBuffer:
    """A table encoded in memory. Its footer comes later, so that it can say how long encoding took."""

    def __init__(self, table: pa.Table) -> None:
        # Version 1 pages are the ones that every reader knows.
        options: dict[str, Any] = {"compression": "zstd", "data_page_version": "1.0", "write_page_checksum": True}
        if huge := {name for name in table.column_names if table[name].nbytes > MOST_ROW_BYTES}:
            # A dictionary and statistics would each make copies of a huge value.
            others = [path for path, (steps, _) in field_paths(table.schema).items() if steps[0] not in huge]
            options |= {"use_dictionary": others, "write_statistics": others}
        self._sink = pa.BufferOutputStream()
        self._writer = pq.ParquetWriter(self._sink, table.schema, **options)
        self._writer.write_table(table)

    def finish(self, footer: dict[bytes, bytes]) -> bytes:
        """The file's bytes. The entries of `footer` stay out of its schema, so that all parts share one."""
        self._writer.add_key_value_metadata(footer)
        self._writer.close()
        return self._sink.getvalue().to_pybytes()
