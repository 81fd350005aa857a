"""Input files that aren't parquet, as streams of Arrow batches."""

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

MOST_KEYS = 1000
_DEEPEST = 16


class _Plain(Enum):
    SWITCH = auto()
    WHOLE = auto()
    LARGE = auto()  # a whole number that a double would round
    REAL = auto()
    TEXT = auto()


_TYPES = {
    None: pa.null(),
    _Plain.SWITCH: pa.bool_(),
    _Plain.WHOLE: pa.int64(),
    _Plain.LARGE: pa.int64(),
    _Plain.REAL: pa.float64(),
    _Plain.TEXT: pa.string(),
}
_HOLD_WHOLE = (_Plain.LARGE, _Plain.REAL)

# None until a value is seen. A list holds its items' shape, and a dict one for each key.
Shape = _Plain | list["Shape"] | dict[str, "Shape"] | None


def widen(shape: Shape, value: Any, depth: int = 0) -> Shape:
    """The shape that also holds `value`. It may be `shape` itself, changed."""
    if value is None or shape is _Plain.TEXT:
        return shape
    if isinstance(value, dict) and isinstance(shape, dict | None) and depth < _DEEPEST:
        shape = shape or {}
        for key, inner in value.items():
            shape[key] = widen(shape.get(key), inner, depth + 1)
        return shape if len(shape) <= MOST_KEYS else _Plain.TEXT
    if isinstance(value, list) and isinstance(shape, list | None) and depth < _DEEPEST:
        items = shape[0] if shape else None
        for inner in value:
            items = widen(items, inner, depth + 1)
        return [items]
    own = _plain_shape(value)
    if shape in (None, own) or (shape is _Plain.WHOLE and own in _HOLD_WHOLE):
        return own
    return shape if own is _Plain.WHOLE and shape in _HOLD_WHOLE else _Plain.TEXT


def arrow_type(shape: Shape) -> pa.DataType:
    if isinstance(shape, list):
        return pa.list_(arrow_type(shape[0]))
    if isinstance(shape, dict):  # parquet has no struct without fields
        return pa.struct([(key, arrow_type(inner)) for key, inner in shape.items()]) if shape else pa.string()
    return _TYPES[shape]


def large_paths(shapes: dict[str, Shape]) -> Iterator[str]:
    for name, shape in shapes.items():
        if shape is _Plain.LARGE:
            yield name
        elif isinstance(shape, dict):
            yield from (f"{name}.{path}" for path in large_paths(shape))


def fit(value: Any, kind: pa.DataType) -> Any:
    """`value` as Arrow takes it for a type that was widened to hold it."""
    if value is None or isinstance(value, str):
        return value
    if pa.types.is_string(kind):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, dict):
        return {field.name: fit(value.get(field.name), field.type) for field in kind}
    if isinstance(value, list):
        items = kind.value_type
        return [fit(inner, items) for inner in value]
    return value


def _plain_shape(value: Any) -> _Plain:
    if isinstance(value, bool):
        return _Plain.SWITCH
    if isinstance(value, int) and abs(value) < 2**63:
        return _Plain.WHOLE if abs(value) <= 2**53 else _Plain.LARGE
    return _Plain.REAL if isinstance(value, float) else _Plain.TEXT


# Goes with a file's own columns, and says why a row can't be used.
FAULT = pa.field("_redraft_fault", pa.struct([("status", pa.string()), ("cause", pa.string())]))
DOCUMENT_SCHEMA = pa.schema([(TEXT_COLUMN, pa.string())])
BATCH_BYTES = 4 << 20
_BATCH_ROWS = 2048
_BLOCK_BYTES = 4 << 20  # s3fs would read 50 MB ahead, on each of the survey's threads

_UNPACKERS: dict[tuple[bytes, ...], Callable[[Any], Any]] = {
    (b"\x1f\x8b",): gzip.open,
    tuple(b"BZh%d%s" % (level, start) for level in range(1, 10) for start in (b"1AY&SY", b"\x17rE8P")): bz2.open,
    (b"\xfd7zXZ\x00",): lzma.open,
    (b"\x28\xb5\x2f\xfd",): lambda stream: io.BufferedReader(pa.CompressedInputStream(stream, "zstd")),
    (b"\x04\x22\x4d\x18",): lambda stream: io.BufferedReader(pa.CompressedInputStream(stream, "lz4")),
}


class Scan(NamedTuple):
    rows: int
    characters: int
    schema: pa.Schema
    large: tuple[str, ...]
    digest: str  # of the whole file


def scan(file: Location, dialect: Dialect) -> Scan:
    """Read a file through, for what a parquet footer would tell. Raises Malformed."""
    rows = characters = 0
    shapes: dict[str, Shape] = {}
    with _opened(file) as stream:
        for record, size in _records(stream, dialect):
            rows, characters = rows + 1, characters + size
            for name, value in record.items() if isinstance(record, dict) else ():
                shapes[name] = widen(shapes.get(name), value)
            if len(shapes) > MOST_KEYS:
                raise Malformed(f"it has over {MOST_KEYS} columns. Leave out those that the job doesn't need")
        digest = stream.digest()
    if dialect.format == "text":
        return Scan(rows, characters, DOCUMENT_SCHEMA, (), digest)
    if FAULT.name in shapes:
        raise Malformed(f"Redraft needs the column name '{FAULT.name}' for itself. Rename the column")
    schema = pa.schema([(name, arrow_type(shape)) for name, shape in shapes.items()])
    return Scan(rows, characters, schema, tuple(large_paths(shapes)), digest)


def digest_of(file: Location) -> str:
    with _opened(file) as stream:
        return stream.digest()


def read_batches(file: Location, dialect: Dialect, schema: pa.Schema) -> Generator[pa.RecordBatch]:
    """The file's rows, with the `schema` that its scan found and the FAULT column."""
    records: list[Record] = []
    held = 0
    with _opened(file) as stream:
        for record, size in _records(stream, dialect):
            records.append(record)
            held += size
            if held >= BATCH_BYTES or len(records) == _BATCH_ROWS:
                yield _batch(records, schema)
                records, held = [], 0
    if records:
        yield _batch(records, schema)


class _Hashing(io.RawIOBase):
    def __init__(self, stream: Any) -> None:
        self._stream, self._hash = stream, hashlib.sha256()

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
def _opened(file: Location) -> Iterator[_Hashing]:
    with file.fs.open(file.path, "rb", block_size=_BLOCK_BYTES) as stream:
        yield _Hashing(stream)


def _records(raw: _Hashing, dialect: Dialect) -> Iterator[tuple[Record, int]]:
    stream: Any = io.BufferedReader(raw, 1 << 16)
    # By its first bytes rather than its name: a browser unpacks a download and keeps the name.
    start = stream.peek(16)
    stream = next((unpack(stream) for marks, unpack in _UNPACKERS.items() if start.startswith(marks)), stream)
    start, encoding = stream.peek(4), dialect.encoding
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
        name, kind = field.name, field.type
        values = [fit(record.get(name), kind) if isinstance(record, dict) else None for record in records]
        try:
            columns.append(pa.array(values, kind))
        except UnicodeError:  # JSON can spell half of a surrogate pair, which is no text
            for at, value in enumerate(values):
                try:
                    pa.array([value], kind)
                except UnicodeError as error:
                    values[at], faults[at] = None, Unusable("invalid_input", f"'{name}' is not valid Unicode: {error}")
            columns.append(pa.array(values, kind))
    return pa.RecordBatch.from_arrays([*columns, pa.array(faults, FAULT.type)], schema=schema.append(FAULT))
