"""A run's rows as JSON Lines or CSV."""

import base64
import codecs
import csv
import io
import json
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc

from ...storage.schemas import is_string, python_value

# The start of a cell that a spreadsheet would run as a formula, unless the cell is a plain number.
_FORMULA = re.compile(r"[\t\r\n]|[\s\0\ufeff]*[-=+@\uff0d\uff1d\uff0b\uff20]")
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")
_IN_A_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_ENCODER = json.JSONEncoder(ensure_ascii=False, check_circular=False)


def write_json_lines(parts: Iterable[pa.Table], schema: pa.Schema, file: IO[bytes]) -> None:
    names = schema.names
    for columns in _plain_columns(parts):
        lines = [_ENCODER.encode(dict(zip(names, row, strict=True))) for row in zip(*columns, strict=True)]
        file.write(_without_rare_breaks("\n".join([*lines, ""])).encode())


def write_csv(parts: Iterable[pa.Table], schema: pa.Schema, file: IO[bytes], *, escape_formulas: bool) -> int:
    """A struct becomes one column for each field. Returns how many cells were escaped."""
    escaped = 0

    def cell(value: Any) -> Any:
        nonlocal escaped
        if not isinstance(value, str):
            return _without_rare_breaks(_ENCODER.encode(value)) if isinstance(value, list | dict | bool) else value
        if escape_formulas and _FORMULA.match(value) and not _NUMBER.fullmatch(value):
            escaped += 1
            return f"'{value}"
        return value

    def write(rows: Iterable[Iterable[Any]]) -> None:
        csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC).writerows(rows)
        file.write(text.getvalue().encode())

    flat = csv_schema(schema)
    is_number = [pa.types.is_integer(kind) or pa.types.is_floating(kind) for kind in flat.types]
    file.write(codecs.BOM_UTF8)  # it tells a spreadsheet that this is UTF-8
    write([map(cell, flat.names)])
    for columns in _plain_columns(part.flatten() for part in parts):
        cells = (values if as_is else map(cell, values) for values, as_is in zip(columns, is_number, strict=True))
        write(zip(*cells, strict=True))
    return escaped


def csv_schema(schema: pa.Schema) -> pa.Schema:
    return schema.empty_table().flatten().schema


def _plain_columns(parts: Iterable[pa.Table]) -> Iterator[list[list[Any]]]:
    """A few rows at a time, as columns of values in the types that JSON has."""
    for batch in (batch for part in parts for batch in part.to_batches(256)):
        yield [_plain_values(column) for column in batch.columns]


def _plain_values(column: pa.Array) -> list[Any]:
    if _is_plain(column):
        with suppress(ValueError):  # text that isn't UTF-8
            return column.to_pylist()
    return [_plain(value) for value in _values(column)]


def _is_plain(column: pa.Array) -> bool:
    """Whether `_plain` would change no value. Most columns are so, and asking for each value takes most of the time."""
    kind = column.type
    if pa.types.is_struct(kind):
        return all(map(_is_plain, column.flatten()))
    if pa.types.is_list(kind):
        return _is_plain(column.flatten())
    if pa.types.is_float64(kind):
        return pc.all(pc.is_finite(column), min_count=0).as_py()
    return is_string(kind) or pa.types.is_integer(kind) or pa.types.is_boolean(kind)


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


def _without_rare_breaks(json_text: str) -> str:
    """Some readers take these characters for line breaks."""
    for character in "\x85\u2028\u2029":
        json_text = json_text.replace(character, f"\\u{ord(character):04x}")
    return json_text
