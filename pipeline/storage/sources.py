"""Input files that aren't parquet, as streams of Arrow batches.

Such a file is read twice: `scan` infers its schema, and `read_batches` converts its rows to that schema.
"""

import hashlib
import io
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import pyarrow as pa

from ..config.fields import Unusable
from .compression import decompressed
from .delimited import DelimitedParser
from .files import Location
from .formats import Dialect, Malformed, encoding_of
from .json_types import MAX_KEYS, Shape, arrow_schema, coerce, large_int_paths, widen, widest_value
from .jsonl import JsonLinesParser
from .records import TEXT_COLUMN, Notice, Piece, Record, Row, read_document, read_table
from .schemas import conform, storable_schema

# Extra columns beside a file's own: why a row can't be used, its `Row.mended` and its `Row.faults`.
FAULT = pa.field("_redraft_fault", pa.struct([("status", pa.string()), ("cause", pa.string())]))
MENDED = pa.field("_redraft_mended", pa.list_(pa.string()))
_VALUE_FAULTS = pa.field("_redraft_value_faults", pa.list_(pa.struct([("path", pa.string()), ("cause", pa.string())])))
FAULT_COLUMNS = (FAULT.name, MENDED.name, _VALUE_FAULTS.name)
DOCUMENT_SCHEMA = pa.schema([(TEXT_COLUMN, pa.string())])

BATCH_BYTES = 4 << 20
_BATCH_RECORDS = 2048  # as Python objects
_BLOCK_BYTES = 4 << 20  # s3fs would read 50 MB ahead, on each of the threads that scan files


class Scan(NamedTuple):
    rows: int
    text_bytes: int
    schema: pa.Schema
    large: tuple[str, ...]  # the dotted paths with integers that a double would round
    digest: str  # of the whole file
    broken_rows: int
    first_broken: str  # its cause
    notices: tuple[str, ...]


def scan(file: Location, dialect: Dialect) -> Scan:
    """Read a whole file, to learn what a parquet footer would tell. Raises Malformed."""
    rows = text_bytes = broken_rows = 0
    first_broken = ""
    notices = []
    shapes: dict[str, Shape] = {}
    with _open_hashing(file) as stream:
        for piece, size in _pieces(stream, dialect, lambda: arrow_schema(shapes)):
            if isinstance(piece, Notice):
                notices.append(piece.text)
                continue
            rows += piece.num_rows if isinstance(piece, pa.RecordBatch) else 1
            text_bytes += size
            for name, value in _telling_values(piece).items():
                shapes[name] = widen(shapes.get(name), value)
            if len(shapes) > MAX_KEYS:
                raise Malformed(f"it has over {MAX_KEYS} columns. Leave out those that the job doesn't need")
            if isinstance(piece, Unusable) and piece.status == "invalid_input":
                broken_rows += 1
                first_broken = first_broken or piece.cause
        digest = stream.digest()
    if taken := shapes.keys() & FAULT_COLUMNS:
        raise Malformed(f"Redraft needs the column name '{min(taken)}' for itself. Rename the column")
    schema = DOCUMENT_SCHEMA if dialect.format == "text" else arrow_schema(shapes)
    large = tuple(large_int_paths(shapes))
    return Scan(rows, text_bytes, schema, large, digest, broken_rows, first_broken, tuple(notices))


def digest_of(file: Location) -> str:
    with _open_hashing(file) as stream:
        return stream.digest()


def digest_of_bytes(data: bytes) -> str:
    return _HashingReader(io.BytesIO(data)).digest()


def staged_schema(schema: pa.Schema) -> pa.Schema:
    return pa.schema([*storable_schema(schema), FAULT, MENDED, _VALUE_FAULTS])


def value_faults(batch: pa.RecordBatch) -> Iterator[tuple[int, str, Unusable]]:
    """The values of staged rows that no prompt may use, each with its row and its dotted path."""
    if MENDED.name in batch.schema.names:  # the copies that earlier releases staged may lack either column
        for row, paths in enumerate(batch[MENDED.name].to_pylist()):
            for path in paths or ():
                cause = f"'{path}' is not valid Unicode: it holds half of a surrogate pair"
                yield row, path, Unusable("invalid_input", cause)
    if _VALUE_FAULTS.name in batch.schema.names:
        for row, faults in enumerate(batch[_VALUE_FAULTS.name].to_pylist()):
            for fault in faults or ():
                yield row, fault["path"], Unusable("invalid_input", fault["cause"])


def read_batches(file: Location, dialect: Dialect, schema: pa.Schema) -> Generator[pa.RecordBatch]:
    """The file's rows, in the `staged_schema` of the `schema` that its scan found."""
    staged = staged_schema(schema)
    pieces: list[Piece] = []
    batch_bytes = 0
    with file.fs.open(file.path, "rb", block_size=_BLOCK_BYTES) as stream:
        for piece, size in _pieces(_Reader(stream), dialect, lambda: schema):
            if isinstance(piece, Notice):
                continue
            pieces.append(piece)
            batch_bytes += size
            if batch_bytes >= BATCH_BYTES or len(pieces) == _BATCH_RECORDS:
                yield _batch(pieces, staged)
                pieces = []
                batch_bytes = 0
    if pieces:
        yield _batch(pieces, staged)


class _Reader(io.RawIOBase):
    """Any driver's file, as the standard library's streams need it."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


class _HashingReader(_Reader):
    """Hashes the bytes that are read through it."""

    def __init__(self, stream: Any) -> None:
        super().__init__(stream)
        self._hash = hashlib.sha256()

    def readinto(self, buffer: Any) -> int:
        size = super().readinto(buffer)
        self._hash.update(buffer[:size])
        return size

    def digest(self) -> str:
        """Of the whole stream, however much of it has been read."""
        while data := self._stream.read(1 << 20):
            self._hash.update(data)
        return self._hash.hexdigest()[:32]


@contextmanager
def _open_hashing(file: Location) -> Iterator[_HashingReader]:
    with file.fs.open(file.path, "rb", block_size=_BLOCK_BYTES) as stream:
        yield _HashingReader(stream)


def _pieces(raw: _Reader, dialect: Dialect, schema: Callable[[], pa.Schema]) -> Iterator[tuple[Piece | Notice, int]]:
    """Blocks of rows and single records, each with its approximate size. `schema` gives the types known so far."""
    stream, _ = decompressed(raw)
    if dialect.layout:
        from .xlsx.table import read_sheet  # openpyxl is slow to import

        yield from read_sheet(stream.read(), dialect.layout)
        return
    start = stream.peek()
    if start.startswith(b"PK\x03\x04"):
        raise Malformed("it is a zip archive or a workbook. Unpack it, or set input.format: xlsx")
    mark, encoding = encoding_of(start, dialect.encoding)
    stream.read(len(mark))
    text = io.TextIOWrapper(stream, encoding, "surrogateescape", newline="")

    def read_utf8(size: int) -> bytes:
        """Bytes that couldn't be decoded stay invalid, so that their line can be named."""
        return stream.read(size) if encoding == "utf-8" else text.read(size).encode(errors="surrogatepass")

    if dialect.format == "text":
        yield read_document(text)
    elif dialect.format == "jsonl":
        yield from read_table(read_utf8, encoding, partial(JsonLinesParser, schema=schema))
    else:
        yield from read_table(read_utf8, encoding, partial(DelimitedParser, dialect=dialect, encoding=encoding))


def _telling_values(piece: Piece) -> dict[str, Any]:
    """For each column, a value that needs as wide a type as all of this piece's."""
    if isinstance(piece, pa.RecordBatch):
        columns = zip(piece.column_names, piece.columns, strict=True) if piece.num_rows else ()
        return {name: widest_value(column) for name, column in columns}
    return piece.values if isinstance(piece, Row) else {}


def _batch(pieces: Sequence[Piece], staged: pa.Schema) -> pa.RecordBatch:
    batches = []
    for are_blocks, alike in groupby(pieces, lambda piece: isinstance(piece, pa.RecordBatch)):
        if are_blocks:
            batches += [conform(block, staged) for block in alike]
        else:
            batches.append(_batch_of_records(list(alike), staged))
    return pa.concat_batches(batches)


def _batch_of_records(records: Sequence[Record], staged: pa.Schema) -> pa.RecordBatch:
    values = [record.values if isinstance(record, Row) else {} for record in records]
    columns = []
    for name, kind in zip(staged.names[: -len(FAULT_COLUMNS)], staged.types, strict=False):
        columns.append(pa.array([coerce(row.get(name), kind) for row in values], kind))
    faults = pa.array([record if isinstance(record, Unusable) else None for record in records], FAULT.type)
    mended = pa.array([(isinstance(record, Row) and record.mended) or None for record in records], MENDED.type)
    of_values = pa.array([(isinstance(own, Row) and own.faults) or None for own in records], _VALUE_FAULTS.type)
    return pa.RecordBatch.from_arrays([*columns, faults, mended, of_values], schema=staged)
