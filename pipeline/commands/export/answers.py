"""The fields of a run's JSON answers, as columns."""

import json
import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import pyarrow as pa

from ...config.fields import normalize_name
from ...documents.fences import code_fences
from ...output.identity import Settings
from ...storage.json_types import Shape, arrow_schema, coerce, widen
from ...storage.jsonl import mend_surrogates
from ...storage.schemas import storable_schema

log = logging.getLogger(__name__)

_MOST_FIELDS = 256  # without a schema, a model may invent keys without end
_ROWS_AT_ONCE = 1024  # as Python objects
_DECODER = json.JSONDecoder(parse_constant=int)  # `int` refuses NaN and Infinity, which are not JSON
_OF_TYPE = {"string": "", "integer": 0, "number": 0.5, "boolean": True, "array": [], "object": {}}


def answers_in_json(settings: Settings) -> bool:
    return settings.decisive["sampling.json_schema"] is not None or settings.decisive["checks.parses"] == "json"


class AnswerColumns:
    """A column for each key of the answers. Its type holds what the job's schema allows, and every row's value."""

    def __init__(self, settings: Settings, answers: Iterable[pa.ChunkedArray], taken: Iterable[str]) -> None:
        """`answers` is the whole run's output column, and `taken` names the other columns."""
        self._column = settings.column
        self._keys = _infer_types(settings.decisive["sampling.json_schema"], answers)
        self.names = _column_names(self._keys.names, taken, self._column)
        self.rows_without_object = 0

    @property
    def fields(self) -> list[pa.Field]:
        return [field.with_name(self.names[field.name]) for field in self._keys]

    def summary(self) -> dict[str, Any]:
        return {"answer_columns": self.names, "rows_without_fields": self.rows_without_object}

    def add_to(self, part: pa.Table) -> pa.Table:
        chunks: dict[str, list[pa.Array]] = {key: [] for key in self.names}
        for objects in _objects_in(part[self._column]):
            self.rows_without_object += objects.count(None)
            for key, kind in zip(self._keys.names, self._keys.types, strict=True):
                chunks[key].append(pa.array([coerce(own.get(key), kind) if own else None for own in objects], kind))
        for field, own in zip(self.fields, chunks.values(), strict=True):
            part = part.append_column(field, pa.chunked_array(own, field.type))
        return part


def _infer_types(schema: Mapping[str, Any] | None, answers: Iterable[pa.ChunkedArray]) -> pa.Schema:
    shapes: dict[str, Shape] = {}
    has_more = False

    def take_in(objects: Iterable[Any]) -> None:
        nonlocal has_more
        for key, value in (item for own in objects if isinstance(own, dict) for item in own.items()):
            if key in shapes or len(shapes) < _MOST_FIELDS:
                shapes[key] = widen(shapes.get(key), value)
            else:
                has_more = True

    take_in(_examples(schema, schema))
    for column in answers:
        for objects in _objects_in(column):
            take_in(objects)
    if has_more:
        log.warning(f"The answers have over {_MOST_FIELDS} different keys. The later ones get no column of their own.")
    return storable_schema(arrow_schema(shapes))


def _examples(schema: Any, root: Any, entered: frozenset[str] = frozenset()) -> Iterator[Any]:
    """Values that together have every key and type that a JSON Schema declares. `entered` stops a recursive one."""
    if not isinstance(schema, dict):
        return
    if isinstance(reference := schema.get("$ref"), str) and reference not in entered:
        yield from _examples(_referred_to(reference, root), root, entered | {reference})
    for alternative in (own for key in ("anyOf", "oneOf", "allOf") for own in schema.get(key, ())):
        yield from _examples(alternative, root, entered)
    yield from [schema["const"]] if "const" in schema else schema.get("enum", ())
    types = schema.get("type", [])
    yield from (_OF_TYPE[name] for name in ([types] if isinstance(types, str) else types) if name in _OF_TYPE)
    for key, inner in schema.get("properties", {}).items():
        yield from ({key: value} for value in (None, *_examples(inner, root, entered)))
    if "items" in schema:
        yield list(_examples(schema["items"], root, entered))


def _referred_to(reference: str, root: Any) -> Any:
    """None unless it is a path within the schema, such as #/$defs/Item. The answers then show the types."""
    start, *steps = reference.split("/")
    for step in steps:
        root = root.get(step) if isinstance(root, dict) else None
    return root if start == "#" else None


def _objects_in(answers: pa.ChunkedArray) -> Iterator[list[dict[str, Any] | None]]:
    for start in range(0, len(answers), _ROWS_AT_ONCE):
        yield [_object_in(text) if text else None for text in answers.slice(start, _ROWS_AT_ONCE).to_pylist()]


def _object_in(answer: str) -> dict[str, Any] | None:
    """As `checks.parses` does, this looks inside a code fence."""
    value = _parsed(answer.removeprefix("\ufeff"))
    if value is None and (fence := next(code_fences(answer), None)):
        value = _parsed(answer[fence.code])
    return value if isinstance(value, dict) else None


def _parsed(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return mend_surrogates(_DECODER.decode(text), text, [])
    return None


def _column_names(keys: list[str], taken: Iterable[str], column: str) -> dict[str, str]:
    """By key. One that another column has, even in another case, becomes such as output_title."""
    used = {"", *map(normalize_name, taken)}
    others = set(map(normalize_name, keys))  # a key that is free keeps its name
    names = {}
    for key in keys:
        name = key
        while normalize_name(name) in used or (name != key and normalize_name(name) in others):
            name = f"{column}_{name}"
        used.add(normalize_name(name))
        names[key] = name
    return names
