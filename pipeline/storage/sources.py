"""Input files that aren't parquet, as streams of Arrow batches.

Such a file is read twice: `scan` infers its schema, and `read_batches` converts its rows to that schema.
"""

import bz2
import codecs
import gzip
import hashlib
import io
import json
import lzma
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from typing import Any, NamedTuple

import pyarrow as pa

from ..config.fields import Unusable
from .files import Location
from .formats import Dialect, Malformed
from .records import TEXT_COLUMN, Record, read_records

# An extra column beside a file's own, which says why a row can't be used.
FAULT = pa.field("_redraft_fault", pa.struct([("status", pa.string()), ("cause", pa.string())]))
DOCUMENT_SCHEMA = pa.schema([(TEXT_COLUMN, pa.string())])

BATCH_BYTES = 4 << 20
_BATCH_ROWS = 2048
_BLOCK_BYTES = 4 << 20  # s3fs would read 50 MB ahead, on each of the threads that scan files
_MAX_KEYS = 1000
_MAX_DEPTH = 16

# By the magic bytes that a compressed file starts with.
_DECOMPRESSORS: dict[tuple[bytes, ...], Callable[[Any], Any]] = {
    (b"\x1f\x8b",): gzip.open,
    tuple(b"BZh%d%s" % (level, start) for level in range(1, 10) for start in (b"1AY&SY", b"\x17rE8P")): bz2.open,
    (b"\xfd7zXZ\x00",): lzma.open,
    (b"\x28\xb5\x2f\xfd",): lambda stream: io.BufferedReader(pa.CompressedInputStream(stream, "zstd")),
    (b"\x04\x22\x4d\x18",): lambda stream: io.BufferedReader(pa.CompressedInputStream(stream, "lz4")),
}


class _Scalar(Enum):
    BOOL = auto()
    INT = auto()
    LARGE_INT = auto()  # an integer that a double would round
    FLOAT = auto()
    TEXT = auto()


_TYPES = {
    None: pa.null(),
    _Scalar.BOOL: pa.bool_(),
    _Scalar.INT: pa.int64(),
    _Scalar.LARGE_INT: pa.int64(),
    _Scalar.FLOAT: pa.float64(),
    _Scalar.TEXT: pa.string(),
}
_WIDER_THAN_INT = (_Scalar.LARGE_INT, _Scalar.FLOAT)

# The type inferred so far. It is None until a value is seen. A list holds its items' shape, and a dict one per key.
Shape = _Scalar | list["Shape"] | dict[str, "Shape"] | None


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
            if isinstance(record, dict):
                for name, value in record.items():
                    shapes[name] = _widen(shapes.get(name), value)
            if len(shapes) > _MAX_KEYS:
                raise Malformed(f"it has over {_MAX_KEYS} columns. Leave out those that the job doesn't need")
        digest = stream.digest()
    if dialect.format == "text":
        return Scan(rows, characters, DOCUMENT_SCHEMA, (), digest)
    if FAULT.name in shapes:
        raise Malformed(f"Redraft needs the column name '{FAULT.name}' for itself. Rename the column")
    schema = pa.schema([(name, _arrow_type(shape)) for name, shape in shapes.items()])
    return Scan(rows, characters, schema, tuple(_large_int_paths(shapes)), digest)


def digest_of(file: Location) -> str:
    with _open_hashing(file) as stream:
        return stream.digest()


def read_batches(file: Location, dialect: Dialect, schema: pa.Schema) -> Generator[pa.RecordBatch]:
    """The file's rows, with the `schema` that its scan found and the FAULT column."""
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
    stream: Any = io.BufferedReader(raw, 1 << 16)
    # The name can't be trusted for the compression: a browser may decompress a download and keep its name.
    start = stream.peek(16)
    for magics, decompress in _DECOMPRESSORS.items():
        if start.startswith(magics):
            stream = decompress(stream)
            break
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
    faults = [record if isinstance(record, Unusable) else None for record in records]
    columns = []
    for field in schema:
        name = field.name
        kind = field.type
        values = [_coerce(record.get(name), kind) if isinstance(record, dict) else None for record in records]
        try:
            columns.append(pa.array(values, kind))
        except UnicodeError:  # JSON can spell half of a surrogate pair, which is no text
            for row, value in enumerate(values):
                try:
                    pa.array([value], kind)
                except UnicodeError as error:
                    values[row] = None
                    faults[row] = Unusable("invalid_input", f"'{name}' is not valid Unicode: {error}")
            columns.append(pa.array(values, kind))
    return pa.RecordBatch.from_arrays([*columns, pa.array(faults, FAULT.type)], schema=schema.append(FAULT))


def _widen(shape: Shape, value: Any, depth: int = 0) -> Shape:
    """The shape that also holds `value`. A dict is updated in place."""
    if value is None or shape is _Scalar.TEXT:
        return shape
    if isinstance(value, dict) and isinstance(shape, dict | None) and depth < _MAX_DEPTH:
        shape = shape or {}
        for key, inner in value.items():
            shape[key] = _widen(shape.get(key), inner, depth + 1)
        return shape if len(shape) <= _MAX_KEYS else _Scalar.TEXT
    if isinstance(value, list) and isinstance(shape, list | None) and depth < _MAX_DEPTH:
        items = shape[0] if shape else None
        for inner in value:
            items = _widen(items, inner, depth + 1)
        return [items]
    scalar = _scalar_shape(value)
    if shape in (None, scalar) or (shape is _Scalar.INT and scalar in _WIDER_THAN_INT):
        return scalar
    return shape if scalar is _Scalar.INT and shape in _WIDER_THAN_INT else _Scalar.TEXT


def _scalar_shape(value: Any) -> _Scalar:
    if isinstance(value, bool):
        return _Scalar.BOOL
    if isinstance(value, int) and abs(value) < 2**63:
        return _Scalar.INT if abs(value) <= 2**53 else _Scalar.LARGE_INT
    return _Scalar.FLOAT if isinstance(value, float) else _Scalar.TEXT


def _arrow_type(shape: Shape) -> pa.DataType:
    if isinstance(shape, list):
        return pa.list_(_arrow_type(shape[0]))
    if isinstance(shape, dict):  # parquet has no struct without fields
        return pa.struct([(key, _arrow_type(inner)) for key, inner in shape.items()]) if shape else pa.string()
    return _TYPES[shape]


def _large_int_paths(shapes: dict[str, Shape]) -> Iterator[str]:
    for name, shape in shapes.items():
        if shape is _Scalar.LARGE_INT:
            yield name
        elif isinstance(shape, dict):
            yield from (f"{name}.{path}" for path in _large_int_paths(shape))


def _coerce(value: Any, kind: pa.DataType) -> Any:
    """`value` as Arrow takes it for a type that was widened to hold it."""
    if value is None or isinstance(value, str):
        return value
    if pa.types.is_string(kind):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, dict):
        return {field.name: _coerce(value.get(field.name), field.type) for field in kind}
    if isinstance(value, list):
        items = kind.value_type
        return [_coerce(inner, items) for inner in value]
    return value
