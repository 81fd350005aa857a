"""Arrow types for JSON values. Where no one type holds a column's values exactly, it holds their JSON text."""

import json
from collections.abc import Iterator
from enum import Enum, auto
from typing import Any

import pyarrow as pa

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
