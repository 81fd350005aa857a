"""Input files that aren't parquet, as streams of Arrow batches.

Such a file is read twice: `scan` infers its schema, and `read_batches` converts its rows to that schema.
"""

import codecs
import hashlib
import io
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import pyarrow as pa

from ..config.fields import Unusable
from .compression import decompressed
from .files import Location
from .formats import Dialect, Malformed
from .records import TEXT_COLUMN, Record, Row, read_records
from .schemas import storable_schema
from .shapes import MAX_KEYS, Shape, arrow_type, coerce, large_int_paths, widen

# Extra columns beside a file's own: why a row can't be used, and its `Row.mended`.
FAULT = pa.field("_redraft_fault", pa.struct([("status", pa.string()), ("cause", pa.string())]))
MENDED = pa.field("_redraft_mended", pa.list_(pa.string()))
DOCUMENT_SCHEMA = pa.schema([(TEXT_COLUMN, pa.string())])

BATCH_BYTES = 4 << 20
_BATCH_ROWS = 2048
_BLOCK_BYTES = 4 << 20  # s3fs would read 50 MB ahead, on each of the threads that scan files


class Scan(NamedTuple):
    rows: int
    characters: int
    schema: pa.Schema
    large: tuple[str, ...]  # the dotted paths with integers that a double would round
    digest: str  # of the whole file


def scan(file: Location, dialect: Dialect) -> Scan:
    """Read a whole file, to learn what a parquet footer would tell. Raises Malformed."""
    rows = characters = 0
    shapes: dict[str, Shape] = {}
    with _open_hashing(file) as stream:
        for record, size in _records(stream, dialect):
            rows += 1
            characters += size
            if isinstance(record, Row):
                for name, value in record.values.items():
                    shapes[name] = widen(shapes.get(name), value)
            if len(shapes) > MAX_KEYS:
                raise Malformed(f"it has over {MAX_KEYS} columns. Leave out those that the job doesn't need")
        digest = stream.digest()
    if dialect.format == "text":
        return Scan(rows, characters, DOCUMENT_SCHEMA, (), digest)
    if taken := shapes.keys() & {FAULT.name, MENDED.name}:
        raise Malformed(f"Redraft needs the column name '{min(taken)}' for itself. Rename the column")
    schema = pa.schema([(name, arrow_type(shape)) for name, shape in shapes.items()])
    return Scan(rows, characters, schema, tuple(large_int_paths(shapes)), digest)


def digest_of(file: Location) -> str:
    with _open_hashing(file) as stream:
        return stream.digest()


def staged_schema(schema: pa.Schema) -> pa.Schema:
    return pa.schema([*storable_schema(schema), FAULT, MENDED])


def read_batches(file: Location, dialect: Dialect, schema: pa.Schema) -> Generator[pa.RecordBatch]:
    """The file's rows, in the `staged_schema` of the `schema` that its scan found."""
    records: list[Record] = []
    batch_bytes = 0
    with _open_hashing(file) as stream:
        for record, size in _records(stream, dialect):
            records.append(record)
            batch_bytes += size
            if batch_bytes >= BATCH_BYTES or len(records) == _BATCH_ROWS:
                yield _batch(records, schema)
                records = []
                batch_bytes = 0
    if records:
        yield _batch(records, schema)


class _HashingReader(io.RawIOBase):
    """Hashes the bytes that are read through it."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._hash = hashlib.sha256()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read(len(buffer))
        self._hash.update(data)
        buffer[: len(data)] = data
        return len(data)

    def digest(self) -> str:
        """Of the whole stream, however much of it has been read."""
        while data := self._stream.read(1 << 20):
            self._hash.update(data)
        return self._hash.hexdigest()[:32]


@contextmanager
def _open_hashing(file: Location) -> Iterator[_HashingReader]:
    with file.fs.open(file.path, "rb", block_size=_BLOCK_BYTES) as stream:
        yield _HashingReader(stream)


def _records(raw: _HashingReader, dialect: Dialect) -> Iterator[tuple[Record, int]]:
    stream = decompressed(raw)
    start = stream.peek(4)
    encoding = dialect.encoding
    if start.startswith(b"PK\x03\x04"):
        raise Malformed("it is a zip archive or a workbook. Unpack it, or save the sheet as CSV")
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif start.startswith(codecs.BOM_UTF8):
        encoding = "utf-8-sig"
    return read_records(io.TextIOWrapper(stream, encoding, "surrogateescape", newline=""), dialect)


def _batch(records: Sequence[Record], schema: pa.Schema) -> pa.RecordBatch:
    values = [record.values if isinstance(record, Row) else {} for record in records]
    columns = []
    for field in storable_schema(schema):
        name = field.name
        kind = field.type
        columns.append(pa.array([coerce(row.get(name), kind) for row in values], kind))
    faults = pa.array([record if isinstance(record, Unusable) else None for record in records], FAULT.type)
    mended = pa.array([(isinstance(record, Row) and record.mended) or None for record in records], MENDED.type)
    return pa.RecordBatch.from_arrays([*columns, faults, mended], schema=staged_schema(schema))
