"""One schema for files whose own differ, and the values of their columns."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ..config.fields import MOST_ROW_BYTES, folded, matching, oversized


def common_type(first: pa.DataType, second: pa.DataType) -> pa.DataType | None:
    """A type that holds the values of both, if there is one."""
    if first == second:
        return first
    if any(map(pa.types.is_decimal, (first, second))) and any(map(pa.types.is_floating, (first, second))):
        return None  # Arrow would round the decimals
    for pair in (first, second), (_plain(first), _plain(second)):
        try:
            return pa.unify_schemas([pa.schema([("x", kind)]) for kind in pair], promote_options="permissive")[0].type
        except pa.ArrowException:
            continue
    return None


def with_room(kind: pa.DataType) -> pa.DataType:
    """pandas gives few categories a narrow index, which can't number those of several files or row groups."""
    if pa.types.is_dictionary(kind) and kind.index_type.bit_width < 32:
        return pa.dictionary(pa.int32(), kind.value_type, kind.ordered)
    fields = [kind.field(at) for at in range(kind.num_fields)]
    wider = [field.with_type(with_room(field.type)) for field in fields]
    if wider == fields:
        return kind
    if pa.types.is_struct(kind):
        return pa.struct(wider)
    if pa.types.is_map(kind):
        return pa.map_(*wider[0].type)
    if pa.types.is_large_list(kind):
        return pa.large_list(wider[0])
    return pa.list_(wider[0], kind.list_size if pa.types.is_fixed_size_list(kind) else -1)


def is_string(kind: pa.DataType) -> bool:
    return _plain(kind) in (pa.string(), pa.large_string())


def holds_text(kind: pa.DataType) -> bool:
    is_bytes = _plain(kind) in (pa.binary(), pa.large_binary()) or pa.types.is_fixed_size_binary(kind)
    return is_string(kind) or is_bytes or pa.types.is_null(kind)


def respelled(own: pa.Schema, known: pa.Schema) -> pa.Schema:
    """`own` with the spelling of each column that `known` has under another case or spacing, if its type agrees."""
    names = own.names
    lacking = set(known.names).difference(names)
    for name in set(names).difference(known.names) if lacking else ():
        other = matching(name, lacking)
        is_mutual = other is not None and sum(folded(rival) == folded(name) for rival in names) == 1
        if is_mutual and common_type(own.field(name).type, known.field(other).type) is not None:
            names[names.index(name)] = other
    return own if names == own.names else pa.schema(zip(names, own.types, strict=True))


def conform(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """`batch` with exactly the columns of `schema`; those that it lacks are null."""
    own = dict(zip(respelled(batch.schema, schema).names, batch.columns, strict=True))
    columns = [
        _cast(own[field.name], field.type) if field.name in own else pa.nulls(len(batch), field.type)
        for field in schema
    ]
    return pa.RecordBatch.from_arrays(columns, schema=schema)


def field_paths(schema: pa.Schema) -> dict[str, tuple[tuple[str, ...], pa.DataType]]:
    """Each column and each dotted path into a struct, with its steps and its type. A column's own name wins."""

    def below(steps: tuple[str, ...], kind: pa.DataType) -> Iterator[tuple[tuple[str, ...], pa.DataType]]:
        yield steps, kind
        for field in kind if pa.types.is_struct(kind) else ():
            yield from below((*steps, field.name), field.type)

    paths = {field.name: next(below((field.name,), field.type)) for field in schema}
    for field in schema:
        for steps, kind in below((field.name,), field.type):
            paths.setdefault(".".join(steps), (steps, kind))
    return paths


def values_at(batch: pa.RecordBatch, name: str) -> list[Any]:
    """The Python values of a column or dotted path. Text comes as bytes, so that one bad row can't fail the rest."""
    paths = field_paths(batch.schema)
    if (found := matching(name, paths)) is None:
        return [None] * len(batch)
    (column, *steps), kind = paths[found]
    values = pc.struct_field(batch[column], steps) if steps else batch[column]
    if holds_text(kind):
        texts = _cast(values, pa.large_binary())
        return [  # by index, since even a scalar is a copy of its text
            oversized(f"'{name}'") if (size or 0) > MOST_ROW_BYTES else texts[row].as_py()
            for row, size in enumerate(pc.binary_length(texts).to_pylist())
        ]
    return [python_value(scalar) for scalar in values]


def python_value(scalar: pa.Scalar) -> Any:
    try:
        return scalar.as_py()
    except UnicodeDecodeError as error:  # text inside a list or struct
        return error.object
    except (ValueError, OverflowError):  # a time that Python can't hold
        return scalar.cast(pa.string()).as_py()


def _plain(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_dictionary(kind):
        return _plain(kind.value_type)
    if isinstance(kind, pa.JsonType):
        return _plain(kind.storage_type)
    return {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}.get(kind, kind)


def _cast(values: pa.Array, kind: pa.DataType) -> pa.Array:
    if values.type == kind:
        return values
    if values.null_count == len(values):
        return pa.nulls(len(values), kind)
    is_decoded = pa.types.is_dictionary(values.type) and not pa.types.is_dictionary(kind)
    return (values.dictionary_decode() if is_decoded else values).cast(kind)
