"""Reading the rows of stored runs back, as text or as tokens. `redraft train-draft` uses this too."""

import glob
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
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
from ...output.parts import stored_result_fields
from ...output.stats import ShardStats
from ...output.status import finished_statistics
from ...rewrite.completion import SOUND
from ...rewrite.prompts import PromptEncoder
from ...storage.files import locate
from ...storage.schemas import field_paths, values_at


@dataclass(frozen=True)
class ShardOfRun:
    """All that a task needs to read one shard."""

    url: str
    settings: Settings
    fields: tuple[str, ...]
    number: int
    ranges: tuple[FileRange, ...]

    def section(self, name: str) -> dict[str, Any]:
        """The stored keys of one section of the run's job, such as `prompt`."""
        prefix = f"{name}."
        decisive = self.settings.decisive
        return {key.removeprefix(prefix): value for key, value in decisive.items() if key.startswith(prefix)}

    def prompt_encoder(self, tokenizer: Any) -> PromptEncoder:
        """An encoder that makes prompts as the run did."""
        stored = self.section("prompt")
        prompt = Prompt(**{key: stored[key] for key in Prompt.model_fields})
        templates = PromptTemplates.parse(prompt.system, prompt.users_by_key, self.fields, self.fields[0])
        return PromptEncoder(tokenizer, prompt, templates, self.settings.date)


@dataclass(frozen=True)
class WrittenRow:
    """A row of a part, with the input that its prompt was made from."""

    fields: dict[str, Any]  # of the prompt; empty if neither the part nor the input has them any more
    variant: int
    text: str  # without `prompt.prefill`
    reasoning: str | None
    status: str
    flags: list[str]
    stats: dict[str, Any]


@dataclass(frozen=True)
class FinishedRun:
    """A stored run, with those of its shards that are finished."""

    url: str
    manifest: Manifest
    shards: dict[int, ShardStats]

    def shard(self, number: int) -> ShardOfRun:
        ranges = self.manifest.ranges(self.manifest.shards[number])
        return ShardOfRun(self.url, self.manifest.settings[0], self.manifest.fields, number, ranges)


def find_runs(urls: Sequence[str]) -> list[FinishedRun]:
    """Returns each run once. A glob's matches that aren't runs are ignored."""
    runs: dict[str, FinishedRun] = {}
    for url in urls:
        place = locate(url)
        with wrap_errors(JobError, f"list {url}"):
            is_glob = glob.has_magic(place.path) and not place.fs.exists(place.path)
            paths = sorted(place.fs.glob(place.path)) if is_glob else [place.path]
        folders = [OutputFolder(place.at(path).url) for path in paths]
        manifests = [folder.read_manifest() for folder in folders]
        found = [(folder, manifest) for folder, manifest in zip(folders, manifests, strict=True) if manifest]
        if not found:
            raise JobError(f"There is no Redraft run in {url}. Name a folder that was given as output.path.")
        for folder, manifest in found:
            runs.setdefault(manifest.run_id, FinishedRun(folder.url, manifest, finished_statistics(folder, manifest)))
    return list(runs.values())


@cache
def cached_tokenizer(model: PinnedModel) -> Any:
    """Loaded once in each process, which may run many tasks."""
    return model.load_tokenizer()


def tokenize_shard(shard: ShardOfRun, model: PinnedModel) -> Passages:
    return shard_passages(known_rows(shard, model))


def known_rows(shard: ShardOfRun, model: PinnedModel) -> list[KnownRow]:
    """Tokenize a shard's rows again, which nearly always gives the model's tokens. A split document is taken whole.

    Minimal edits aren't the reply, but they are close to it, and a draft is only a guess.
    """
    tokenizer = cached_tokenizer(model)
    encoder = shard.prompt_encoder(tokenizer)
    rows = [row for row in written_rows(shard) if "source_kept" not in row.flags]
    variants = encoder.variants()
    prompts = [variants[row.variant].encode([_as_text(row.fields)])[0] if row.fields else [] for row in rows]
    outputs = encoder.encode_text([row.text for row in rows])
    end_tokens = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    known = []
    for row, prompt, output in zip(rows, prompts, outputs, strict=True):
        if row.status == "ok":
            output = output + end_tokens
        source_start = min(len(encoder.prefix), len(prompt))
        known.append(KnownRow(np.array(prompt, np.int32), source_start, np.array(output, np.int32)))
    return known


def written_rows(shard: ShardOfRun) -> list[WrittenRow]:
    """The rows that neither looped nor failed, and were made with the run's first settings rather than a retry's."""
    table = OutputFolder(shard.url).read_part(shard.number)
    column = shard.settings.column
    names = [field.name for field in stored_result_fields(shard.settings)]
    # The result columns are keyed by their suffix, so the text's key is empty.
    results = table.select(names).rename_columns([name.removeprefix(column) for name in names]).to_pylist()
    inputs = _prompt_fields(shard, table.drop_columns(names)) or [{} for _ in results]
    variants = {name: at for at, name in enumerate(shard.settings.decisive["prompt.variants"] or ())}
    prefill = shard.settings.decisive["prompt.prefill"] or ""
    return [
        WrittenRow(
            fields,
            variants.get(row.get("_prompt"), 0),
            row[""].removeprefix(prefill),
            row.get("_reasoning"),
            row["_status"],
            row["_flags"],
            row["_stats"],
        )
        for fields, row in zip(inputs, results, strict=True)
        if row["_status"] in SOUND and row[""] and not row["_source"]["settings"]
    ]


def _prompt_fields(shard: ShardOfRun, table: pa.Table) -> list[dict[str, Any]]:
    """Read from the part if it kept them, and otherwise from the input. Empty if the input is gone."""
    if set(shard.fields) <= field_paths(table.schema).keys():
        columns = [[value for batch in table.to_batches() for value in values_at(batch, name)] for name in shard.fields]
        return [dict(zip(shard.fields, values, strict=True)) for values in zip(*columns, strict=True)]
    try:
        return [row for row in read_fields(shard.ranges, shard.fields).fields for _ in shard.settings.rewrites]
    except RedraftError:
        return []


def _as_text(row: dict[str, Any]) -> dict[str, str]:
    return {
        name: value.decode(errors="replace") if isinstance(value, bytes) else str(value) for name, value in row.items()
    }
