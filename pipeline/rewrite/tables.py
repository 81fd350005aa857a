"""Tables and columns in the caller's memory, as the values that a job would read from a parquet file of them.

It imports none of pandas, Polars and Arrow. A caller who holds one of their objects has done so.
"""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ..config.fields import find_column
from ..errors import JobError, listing, suggest


class Table:
    """Only the columns that are asked for become Python values, since others may be as large as images."""

    def __init__(self, columns: Iterable[tuple[Any, Any]]) -> None:
        self._columns = [(str(name), column) for name, column in columns]
        self.names = [name for name, _ in self._columns]

    def has(self, field: str) -> bool:
        return self._split(field) is not None

    def values(self, field: str) -> list[Any]:
        """Of a column, or of a dotted path into one. Raises JobError."""
        found = self._split(field)
        if found is None:
            raise JobError(
                f"The table has no column '{field}'.{suggest(field, self.names)}\n"
                f"Its columns are: {listing(self.names)}. Rename one, or correct the prompt or `fields`."
            )
        name, steps = found
        columns = [column for own, column in self._columns if own == name]
        if len(columns) > 1:
            raise JobError(f"The table has two columns named '{name}'. Rename one.")
        values = column_values(columns[0])
        for step in steps:
            keys = dict.fromkeys(key for value in values if isinstance(value, Mapping) for key in map(str, value))
            key = find_column(step, keys)
            if key is None and any(value is not None for value in values):
                raise JobError(f"The table has no '{field}': its column '{name}' lacks '{step}'.{suggest(step, keys)}")
            values = [value.get(key) if isinstance(value, Mapping) else None for value in values]
        return values

    def _split(self, field: str) -> tuple[str, list[str]] | None:
        """The column, and the steps into it. A column's own name may hold dots."""
        steps = field.split(".")
        for end in range(len(steps), 0, -1):
            if (name := find_column(".".join(steps[:end]), self.names)) is not None:
                return name, steps[end:]
        return None


def as_table(data: Any) -> Table | None:
    """None for anything else, such as a list or one column."""
    if _is_a(data, "polars", "LazyFrame"):
        raise JobError("generate takes a table whose rows are there. Call collect() on the LazyFrame.")
    if _is_a(data, "pandas", "DataFrame"):
        levels = [(name, data.index.get_level_values(name)) for name in data.index.names if name not in (None, *data)]
        return Table([*data.items(), *levels])
    if _is_a(data, "polars", "DataFrame"):
        return Table(data.to_dict().items())
    if _is_a(data, "pyarrow", "Table", "RecordBatch"):
        return Table(zip(data.column_names, data.columns, strict=True))
    # Ray Data's batch. A mapping of lists might as well be one row, whose values are lists.
    if isinstance(data, Mapping) and data and all(isinstance(own, np.ndarray) and own.ndim for own in data.values()):
        if len({len(column) for column in data.values()}) > 1:
            raise JobError("The batch's arrays differ in length. Give each column one value for each row.")
        return Table(data.items())
    return None


def column_values(column: Any) -> list[Any]:
    """Python's own values, with None for those that are missing."""
    if _is_a(column, "polars", "Series"):
        column = column.to_arrow()
    return [_python_value(value) for value in column]


def is_column(data: Any) -> bool:
    return (
        _is_a(data, "pandas", "Series", "Index")
        or _is_a(data, "polars", "Series")
        or _is_a(data, "pyarrow", "Array", "ChunkedArray")
    )


def is_missing(value: Any) -> bool:
    if isinstance(value, float | np.floating | np.datetime64 | np.timedelta64):
        return bool(value != value)  # only NaN and NaT differ from themselves
    pandas = sys.modules.get("pandas")
    return value is None or (pandas is not None and (value is pandas.NA or value is pandas.NaT))


def _python_value(value: Any) -> Any:
    if isinstance(value, str | bytes):
        return value
    if _is_a(value, "pyarrow", "Scalar"):
        try:
            value = value.as_py()
        except UnicodeDecodeError as error:  # its row fails alone
            return error.object
        except (ValueError, OverflowError):  # a time that Python can't hold
            return value.cast("string").as_py()
        return None if is_missing(value) else value
    if is_missing(value):
        return None
    if isinstance(value, Mapping):
        return {key: _python_value(inner) for key, inner in value.items()}
    if isinstance(value, list | np.ndarray):
        return [_python_value(inner) for inner in value]
    if isinstance(value, np.datetime64 | np.timedelta64) and np.datetime_data(value.dtype)[0] == "ns":
        value = value.astype(f"{value.dtype.kind}8[us]")  # else `item` gives a bare number
    if _is_a(value, "pandas", "Timedelta") and value.unit != "ns":  # Arrow keeps pandas' type only for those
        return value.to_pytimedelta()
    return value.item() if isinstance(value, np.generic) else value


def _is_a(value: Any, library: str, *classes: str) -> bool:
    module = sys.modules.get(library)
    return module is not None and isinstance(value, tuple(getattr(module, name) for name in classes))
