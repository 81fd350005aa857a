"""Parses JSON Lines."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from ..config.fields import oversized
from .json_types import MAX_EXACT_INT
from .lines import LineReader, RecordTooLong
from .records import Broken, Record, Row, is_valid_unicode

_SURROGATE = re.compile("[\ud800-\udfff]")
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
# NaN is how Python and pandas write a missing value.
_DECODER = json.JSONDecoder(strict=False, parse_constant=lambda word: None if word == "NaN" else float(word))


class JsonLinesParser:
    """pyarrow is never left to infer types: it would turn text into dates, and make a column of each of a million keys.

    So it refuses a block that doesn't fit `schema()`, the types that are known so far.
    """

    def __init__(self, lines: LineReader, schema: Callable[[], pa.Schema]) -> None:
        self._lines = lines
        self._schema = schema

    def whole_records(self, block: bytearray) -> bytearray:
        return block

    def parse_block(self, block: bytearray) -> pa.RecordBatch | None:
        if b"\r" in block:
            block = block.replace(b"\r", b"\n")
        objects = _count_braced_lines(block)
        if not objects:
            return None
        try:
            table = pyarrow.json.read_json(
                pa.BufferReader(block),
                pyarrow.json.ReadOptions(use_threads=False, block_size=len(block) + 1),
                pyarrow.json.ParseOptions(explicit_schema=self._schema(), unexpected_field_behavior="error"),
            )
            table.validate(full=True)  # for bytes that aren't UTF-8
        except pa.ArrowException:
            return None
        if table.num_rows != objects or not table.num_columns:
            return None
        [rows] = table.combine_chunks().to_batches()
        return rows if all(map(_are_exact, _floats_in(rows.to_struct_array()))) else None

    def parse_record(self) -> Record | Broken | None:
        try:
            line = next(self._lines).removeprefix("\ufeff")  # concatenated files keep their BOMs
        except RecordTooLong:
            self._lines.skip_record(quoting=False)
            return oversized(f"line {self._lines.first}")
        return _parse_line(line, self._lines.number) if line and not line.isspace() else None


def _count_braced_lines(block: bytearray) -> int | None:
    """None if a line that isn't empty lacks its braces. pyarrow ignores line breaks, so it can't tell."""
    codes = np.frombuffer(block, np.uint8)
    breaks = np.flatnonzero(codes == ord("\n"))
    starts = np.append(0, breaks + 1)
    ends = np.append(breaks, len(codes))
    is_filled = starts < ends
    are_braced = (codes[starts[is_filled]] == ord("{")) & (codes[ends[is_filled] - 1] == ord("}"))
    return len(are_braced) if are_braced.all() else None


def _floats_in(values: pa.Array) -> Iterator[pa.Array]:
    if pa.types.is_floating(values.type):
        yield values
    elif pa.types.is_list(values.type):
        yield from _floats_in(values.flatten())
    elif pa.types.is_struct(values.type):
        for child in values.flatten():
            yield from _floats_in(child)


def _are_exact(floats: pa.Array) -> bool:
    """Whether none is NaN, or so large that it may be a whole number that was rounded."""
    return pc.all(pc.less(pc.abs(floats), float(MAX_EXACT_INT)), min_count=0).as_py()


def _parse_line(line: str, number: int) -> Row | Broken:
    mended: list[str] = []
    try:
        values = mend_surrogates(_DECODER.decode(line), line, mended)
    except json.JSONDecodeError as error:
        problem = f"is not JSON ({error.msg.removesuffix(' at')} at character {error.pos + 1})"
    except (ValueError, RecursionError):
        problem = "nests too deeply, or holds a number of thousands of digits"
    else:
        if isinstance(values, dict):
            return Row(values, tuple(dict.fromkeys(mended)))
        problem = "is not a JSON object"
    return Broken(f"line {number} {problem}. Put one whole object on each line; `jq -c '.[]'` does so for an array")


def mend_surrogates(value: Any, text: str, mended: list[str]) -> Any:
    """JSON can spell half of a surrogate pair, as where a text was cut within an emoji. Arrow can't hold one.

    `value` was parsed from `text`. The paths of the values that change are added to `mended`.
    """
    return _mend(value, (), mended) if _ESCAPED_SURROGATE.search(text) else value


def _mend(value: Any, path: tuple[str, ...], mended: list[str]) -> Any:
    if isinstance(value, dict):
        keys = [_SURROGATE.sub("\ufffd", key) for key in value]
        return {key: _mend(inner, (*path, key), mended) for key, inner in zip(keys, value.values(), strict=True)}
    if isinstance(value, list):
        return [_mend(inner, path, mended) for inner in value]
    if isinstance(value, str) and not is_valid_unicode(value):
        mended.append(".".join(path))
        return _SURROGATE.sub("\ufffd", value)
    return value
