"""Reading a run's finished rows back as tokens."""

import glob
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from ...checkpoints.resolve import PinnedModel
from ...config.fields import PromptTemplates
from ...config.sections import Prompt
from ...errors import JobError, RedraftError, wrap_errors
from ...input.reader import read_fields
from ...ngram.passages import KnownRow, Passages, shard_passages
from ...output.folder import OutputFolder
from ...output.identity import Settings
from ...output.manifest import FileRange, Manifest
from ...output.parts import result_fields
from ...output.stats import ShardStats
from ...output.status import finished_statistics
from ...rewrite.completion import SOUND
from ...rewrite.prompts import PromptEncoder
from ...storage.files import locate
from ...storage.schemas import field_paths, values_at
from .access import tokenizer_of


@dataclass(frozen=True)
class ShardOfRun:
    """All that a task needs to read one shard."""

    url: str
    settings: Settings
    fields: tuple[str, ...]
    number: int
    ranges: tuple[FileRange, ...]


@dataclass(frozen=True)
class WrittenRow:
    fields: dict[str, Any]  # of the prompt; empty if neither the part nor the input has them any more
    text: str
    reasoning: str | None
    status: str
    flags: list[str]
    stats: dict[str, Any]


@dataclass(frozen=True)
class FinishedRun:
    url: str
    manifest: Manifest
    shards: dict[int, ShardStats]

    def shard(self, number: int) -> ShardOfRun:
        ranges = self.manifest.ranges(self.manifest.shards[number])
        return ShardOfRun(self.url, self.manifest.settings[0], self.manifest.fields, number, ranges)


def find_runs(urls: Sequence[str]) -> list[FinishedRun]:
    """Each run once. A glob takes the runs among its matches."""
    runs: dict[str, FinishedRun] = {}
    for url in urls:
        place = locate(url)
        with wrap_errors(JobError, f"list {url}"):
            is_glob = glob.has_magic(place.path) and not place.fs.exists(place.path)
            paths = sorted(place.fs.glob(place.path)) if is_glob else [place.path]
        folders = [OutputFolder(place.at(path).url) for path in paths]
        found = [(folder, manifest) for folder in folders if (manifest := folder.read_manifest())]
        if not found:
            raise JobError(f"There is no Redraft run in {url}. Name a folder that was given as output.path.")
        for folder, manifest in found:
            runs.setdefault(manifest.run_id, FinishedRun(folder.url, manifest, finished_statistics(folder, manifest)))
    return list(runs.values())


def tokenize_shard(shard: ShardOfRun, model: PinnedModel) -> Passages:
    return shard_passages(known_rows(shard, model))


def known_rows(shard: ShardOfRun, model: PinnedModel) -> list[KnownRow]:
    """Tokenizing a text again nearly always gives what was written. A split document is taken whole."""
    decisive, tokenizer = shard.settings.decisive, tokenizer_of(model)
    prompt = Prompt(**{key: decisive[f"prompt.{key}"] for key in Prompt.model_fields if f"prompt.{key}" in decisive})
    templates = PromptTemplates.parse(prompt.system, prompt.user, shard.fields, shard.fields[0])
    encoder = PromptEncoder(tokenizer, prompt, templates, shard.settings.date)
    rows = [row for row in written_rows(shard) if "source_kept" not in row.flags]
    fields = [_as_text(row.fields) for row in rows if row.fields]
    prompts = encoder.encode(fields) if fields else [[] for _ in rows]
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    return [
        KnownRow(
            np.array(tokens, np.int32),
            min(len(encoder.prefix), len(tokens)),
            np.array(output + end * (row.status == "ok"), np.int32),
        )
        for row, tokens, output in zip(rows, prompts, encoder.encode_text([row.text for row in rows]), strict=True)
    ]


def written_rows(shard: ShardOfRun) -> list[WrittenRow]:
    """The rows of the first settings that neither looped nor failed."""
    table, column = OutputFolder(shard.url).read_part(shard.number), shard.settings.decisive["output.column"]
    names = [field.name for field in result_fields(column, shard.settings.decisive["prompt.thinking"])]
    results = table.select(names).rename_columns([name.removeprefix(column) for name in names]).to_pylist()
    fields = _fields(shard, table.drop_columns(names)) or [{} for _ in results]
    return [
        WrittenRow(own, row[""], row.get("_reasoning"), row["_status"], row["_flags"], row["_stats"])
        for own, row in zip(fields, results, strict=True)
        if row["_status"] in SOUND and row[""] and not row["_source"]["settings"]
    ]


def _fields(shard: ShardOfRun, table: pa.Table) -> list[dict[str, Any]]:
    """From the part, else from the input; none if that is gone."""
    if set(shard.fields) <= field_paths(table.schema).keys():
        columns = [[value for batch in table.to_batches() for value in values_at(batch, name)] for name in shard.fields]
        return [dict(zip(shard.fields, values, strict=True)) for values in zip(*columns, strict=True)]
    try:
        return read_fields(shard.ranges, shard.fields).fields
    except RedraftError:
        return []


def _as_text(row: dict[str, Any]) -> dict[str, str]:
    return {
        name: value.decode(errors="replace") if isinstance(value, bytes) else str(value) for name, value in row.items()
    }
