"""Unifies the Arrow schemas of files that differ, and reads the values of their columns."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ..config.fields import MOST_ROW_BYTES, find_column, normalize_name, oversized

_EMPTY_OBJECT = pa.struct([])  # the type of a JSON key that has only ever held {}

_FieldPath = tuple[tuple[str, ...], pa.DataType]  # the names that lead to a value, and its type


def common_type(first: pa.DataType, second: pa.DataType) -> pa.DataType | None:
    """A type that holds the values of both, if there is one."""
    if first == second:
        return first
    if any(map(pa.types.is_decimal, (first, second))) and any(map(pa.types.is_floating, (first, second))):
        return None  # Arrow would round the decimals
    for pair in (first, second), (_plain_type(storable(first)), _plain_type(storable(second))):
        try:
            return pa.unify_schemas([pa.schema([("x", kind)]) for kind in pair], promote_options="permissive")[0].type
        except pa.ArrowException:
            continue
    return None


def storable(kind: pa.DataType) -> pa.DataType:
    """Parquet has no struct without fields, so an object that never has a key is stored as the text `{}`."""
    if kind == _EMPTY_OBJECT:
        return pa.string()
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(storable(field.type)) for field in kind])
    if pa.types.is_list(kind):
        return pa.list_(kind.value_field.with_type(storable(kind.value_type)))
    return kind


def storable_schema(schema: pa.Schema) -> pa.Schema:
    return pa.schema([field.with_type(storable(field.type)) for field in schema])


def widen_dictionary_indexes(kind: pa.DataType) -> pa.DataType:
    """pandas writes narrow indexes for few categories, which overflow once files or row groups are combined."""
    if pa.types.is_dictionary(kind) and kind.index_type.bit_width < 32:
        return pa.dictionary(pa.int32(), kind.value_type, kind.ordered)
    fields = [kind.field(index) for index in range(kind.num_fields)]
    wider = [field.with_type(widen_dictionary_indexes(field.type)) for field in fields]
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
    return _plain_type(kind) in (pa.string(), pa.large_string())


def holds_text(kind: pa.DataType) -> bool:
    is_bytes = _plain_type(kind) in (pa.binary(), pa.large_binary()) or pa.types.is_fixed_size_binary(kind)
    return is_string(kind) or is_bytes or pa.types.is_null(kind)


def align_column_names(schema: pa.Schema, known: pa.Schema) -> pa.Schema:
    """Rename the columns that `known` has under another case or spacing, where their types are compatible."""
    names = schema.names
    missing = set(known.names).difference(names)
    if not missing:
        return schema
    for name in set(names).difference(known.names):
        known_name = find_column(name, missing)
        if known_name is None:
            continue
        alike = [other for other in names if normalize_name(other) == normalize_name(name)]
        if len(alike) == 1 and common_type(schema.field(name).type, known.field(known_name).type) is not None:
            names[names.index(name)] = known_name
    return schema if names == schema.names else pa.schema(zip(names, schema.types, strict=True))


def conform(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """`batch` with exactly the columns of `schema`; those that it lacks are null."""
    by_name = dict(zip(align_column_names(batch.schema, schema).names, batch.columns, strict=True))
    columns = [
        _cast(by_name[field.name], field.type) if field.name in by_name else pa.nulls(len(batch), field.type)
        for field in schema
    ]
    return pa.RecordBatch.from_arrays(columns, schema=schema)


def field_paths(schema: pa.Schema) -> dict[str, _FieldPath]:
    """Each column and each dotted path into a struct, with its steps and its type. A column's own name wins."""

    def below(steps: tuple[str, ...], kind: pa.DataType) -> Iterator[_FieldPath]:
        yield steps, kind
        if pa.types.is_struct(kind):
            for field in kind:
                yield from below((*steps, field.name), field.type)

    paths: dict[str, _FieldPath] = {field.name: ((field.name,), field.type) for field in schema}
    for field in schema:
        for steps, kind in below((field.name,), field.type):
            paths.setdefault(".".join(steps), (steps, kind))
    return paths


def values_at(batch: pa.RecordBatch, name: str) -> list[Any]:
    """The Python values of a column or dotted path. Text comes as bytes, so that one bad row can't fail the rest."""
    paths = field_paths(batch.schema)
    found = find_column(name, paths)
    if found is None:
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


def _plain_type(kind: pa.DataType) -> pa.DataType:
    """The plain type behind a dictionary, a JSON extension or a view."""
    if pa.types.is_dictionary(kind):
        return _plain_type(kind.value_type)
    if isinstance(kind, pa.JsonType):
        return _plain_type(kind.storage_type)
    return {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}.get(kind, kind)


def _cast(values: pa.Array, kind: pa.DataType) -> pa.Array:
    if values.type == kind:
        return values
    if values.null_count == len(values):
        return pa.nulls(len(values), kind)
    if pa.types.is_dictionary(values.type) and not pa.types.is_dictionary(kind):
        values = values.dictionary_decode()
    try:
        return values.cast(kind)
    except pa.ArrowNotImplementedError:
        return _cast_empty_objects(values, kind)


def _cast_empty_objects(values: pa.Array, kind: pa.DataType) -> pa.Array:
    """At any depth: to the text that is `storable`, or from that text to a struct that other files give keys."""
    is_null = values.is_null()
    if values.type == _EMPTY_OBJECT:
        return pc.if_else(is_null, None, "{}").cast(kind)
    if pa.types.is_struct(kind):
        own = dict(zip(values.type.names, values.flatten(), strict=True)) if pa.types.is_struct(values.type) else {}
        children = [_cast(own.get(field.name, pa.nulls(len(values))), field.type) for field in kind]
        return pa.StructArray.from_arrays(children, fields=list(kind), mask=is_null)
    if pa.types.is_list(values.type):
        lists = pa.concat_arrays([values])  # a slice's offsets can't be given a mask
        return pa.ListArray.from_arrays(lists.offsets, _cast(lists.values, kind.value_type), mask=is_null).cast(kind)
    return values.cast(kind)
