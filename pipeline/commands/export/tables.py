"""A run's rows as JSON Lines or CSV."""

import base64
import codecs
import csv
import json
import math
import re
from collections.abc import Iterable, Iterator
from datetime import date, time, timedelta
from decimal import Decimal
from typing import IO, Any

import pyarrow as pa

from ...storage.schemas import python_value

# The start of a cell that a spreadsheet would run as a formula, unless the cell is a plain number.
_FORMULA = re.compile(r"[\t\r\n]|[\s\0\ufeff]*[-=+@\uff0d\uff1d\uff0b\uff20]")
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")
_IN_A_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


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
