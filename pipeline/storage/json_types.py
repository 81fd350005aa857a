"""The Arrow types of JSON values: inferring one that holds them all, and fitting each value to it."""

import json
from collections.abc import Iterator
from enum import Enum, auto
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

MAX_KEYS = 1000
MAX_EXACT_INT = 2**53  # a double rounds some of those beyond it
_MAX_DEPTH = 16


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


def widen(shape: Shape, value: Any, depth: int = 0) -> Shape:
    """The shape that also holds `value`. A dict is updated in place."""
    if value is None or shape is _Scalar.TEXT:
        return shape
    if isinstance(value, dict) and isinstance(shape, dict | None) and depth < _MAX_DEPTH:
        shape = shape or {}
        for key, inner in value.items():
            shape[key] = widen(shape.get(key), inner, depth + 1)
        return shape if len(shape) <= MAX_KEYS else _Scalar.TEXT
    if isinstance(value, list) and isinstance(shape, list | None) and depth < _MAX_DEPTH:
        items = shape[0] if shape else None
        for inner in value:
            items = widen(items, inner, depth + 1)
        return [items]
    scalar = _scalar_shape(value)
    if shape in (None, scalar) or (shape is _Scalar.INT and scalar in _WIDER_THAN_INT):
        return scalar
    return shape if scalar is _Scalar.INT and shape in _WIDER_THAN_INT else _Scalar.TEXT


def _scalar_shape(value: Any) -> _Scalar:
    if isinstance(value, bool):
        return _Scalar.BOOL
    if isinstance(value, int) and abs(value) < 2**63:
        return _Scalar.INT if abs(value) <= MAX_EXACT_INT else _Scalar.LARGE_INT
    return _Scalar.FLOAT if isinstance(value, float) else _Scalar.TEXT


def widest_value(values: pa.Array) -> Any:
    """A value that widens a shape as all of these would, which were read with that shape's type or as text."""
    if pa.types.is_struct(values.type):
        return dict(zip(values.type.names, map(widest_value, values.flatten()), strict=True))
    if pa.types.is_list(values.type):
        return [widest_value(pc.list_flatten(values))]
    if pa.types.is_integer(values.type):
        return max(abs(extreme or 0) for extreme in pc.min_max(values).as_py().values())
    return "" if pa.types.is_string(values.type) else None


def arrow_schema(shapes: dict[str, Shape]) -> pa.Schema:
    return pa.schema([(name, _arrow_type(shape)) for name, shape in shapes.items()])


def _arrow_type(shape: Shape) -> pa.DataType:
    if isinstance(shape, list):
        return pa.list_(_arrow_type(shape[0]))
    if isinstance(shape, dict):
        return pa.struct([(key, _arrow_type(inner)) for key, inner in shape.items()])
    return _TYPES[shape]


def large_int_paths(shapes: dict[str, Shape]) -> Iterator[str]:
    for name, shape in shapes.items():
        if shape is _Scalar.LARGE_INT:
            yield name
        elif isinstance(shape, dict):
            yield from (f"{name}.{path}" for path in large_int_paths(shape))


def coerce(value: Any, kind: pa.DataType) -> Any:
    """`value` as Arrow takes it for a type that was widened to hold it."""
    if value is None or isinstance(value, str):
        return value
    if pa.types.is_string(kind):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, dict):
        return {field.name: coerce(value.get(field.name), field.type) for field in kind}
    if isinstance(value, list):
        items = kind.value_type
        return [coerce(inner, items) for inner in value]
    return value
