"""A part file: a shard's rows with their results, and its statistics in the footer."""

import json
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from ..config.sections import ONLY_PROMPT
from ..rewrite.completion import Completion
from .identity import Settings
from .manifest import FORMAT
from .stats import COUNTS, ShardStats

FOOTER_KEY = b"redraft"
_TIMES = ("first_token_seconds", "generation_seconds")


def result_fields(column: str, thinking: bool, minimal: bool = False, several: bool = False) -> list[pa.Field]:
    """`several` says that an input row may have several rewrites."""
    edit = [("start", pa.int64()), ("end", pa.int64()), ("old", pa.string()), ("new", pa.string())]
    source = [("file", pa.string()), ("row", pa.int64()), ("settings", pa.int32())]
    stats = [*((name, pa.int64()) for name in COUNTS), *((name, pa.float64()) for name in _TIMES)]
    return [
        pa.field(column, pa.string()),
        *([pa.field(f"{column}_prompt", pa.string()), pa.field(f"{column}_sample", pa.int64())] if several else []),
        *([pa.field(f"{column}_reasoning", pa.string())] if thinking else []),
        *([pa.field(f"{column}_edits", pa.list_(pa.struct(edit)))] if minimal else []),
        pa.field(f"{column}_flags", pa.list_(pa.string())),
        pa.field(f"{column}_status", pa.string()),
        pa.field(f"{column}_error", pa.string()),
        pa.field(f"{column}_source", pa.struct(source)),
        pa.field(f"{column}_stats", pa.struct(stats)),
    ]


def stored_result_fields(settings: Settings) -> list[pa.Field]:
    thinking, minimal = settings.decisive["prompt.thinking"], settings.decisive["editing.minimal"]
    return result_fields(settings.column, thinking, minimal, settings.has_several_rewrites)


def with_results(
    kept: pa.Table,
    completions: Sequence[Completion],
    sources: Sequence[tuple[str, int]],
    column: str,
    thinking: bool,
    settings: int = 0,
    *,
    minimal: bool = False,
    several: bool = False,
) -> pa.Table:
    """`kept` and `sources` have an entry for each completion."""
    values: dict[str, list[Any]] = {
        "": [completion.text for completion in completions],
        "_prompt": [completion.prompt for completion in completions],
        "_sample": [completion.sample for completion in completions],
        "_reasoning": [completion.reasoning for completion in completions],
        "_edits": [completion.edits for completion in completions],
        "_flags": [completion.flags for completion in completions],
        "_status": [completion.status for completion in completions],
        "_error": [completion.error for completion in completions],
        "_source": [(file, row, settings) for file, row in sources],
        "_stats": [tuple(getattr(completion, name) for name in (*COUNTS, *_TIMES)) for completion in completions],
    }
    fields = result_fields(column, thinking, minimal, several)
    results = [pa.array(values[field.name.removeprefix(column)], field.type) for field in fields]
    return pa.Table.from_arrays([*kept.columns, *results], schema=pa.schema([*kept.schema, *fields]))


def sources_of(part: pa.Table, column: str) -> list[tuple[str, int]]:
    """Each row's file name, and its place in that file."""
    files, rows, _ = part[f"{column}_source"].flatten()
    return list(zip(files.to_pylist(), rows.to_pylist(), strict=True))


def identities_of(part: pa.Table, column: str, *, several: bool) -> list[tuple[str, int, str, int]]:
    """Each row's source, and then its variant and its sample. No two rows of a run have the same."""
    sources = sources_of(part, column)
    if not several:
        return [(*source, ONLY_PROMPT, 0) for source in sources]
    rewrites = zip(part[f"{column}_prompt"].to_pylist(), part[f"{column}_sample"].to_pylist(), strict=True)
    return [source + rewrite for source, rewrite in zip(sources, rewrites, strict=True)]


def footer_of(run_id: str, stats: ShardStats) -> dict[bytes, bytes]:
    columns = stats.to_columns()
    del columns["part_bytes"]  # a file can't state its own size
    return {FOOTER_KEY: json.dumps({"format": FORMAT, "run_id": run_id, "stats": columns}).encode()}
