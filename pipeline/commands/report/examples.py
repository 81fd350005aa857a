"""The rows that a report shows. Shard statistics say where they lie, so only a few parts are read."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

import pyarrow as pa

from ...config.fields import normalize_name
from ...errors import RedraftError, wrap_errors
from ...input.reader import ShardReader
from ...output.folder import OutputFolder
from ...output.manifest import Manifest
from ...output.stats import ShardStats
from ...rewrite.completion import STATUSES
from ...storage.schemas import field_paths, values_at
from .diffs import Stretch, short_diff

T = TypeVar("T")

_MOST_CHARACTERS = 3000


class Topic(NamedTuple):
    kind: Literal["flag", "status"]
    name: str


@dataclass(frozen=True)
class Example:
    file: str
    row: int
    status: str
    error: str | None
    flags: list[str]
    has_rewrite: bool
    diff: list[Stretch]
    source_problem: str | None  # why the source can't be shown


def choose_examples(
    folder: OutputFolder, manifest: Manifest, shards: Mapping[int, ShardStats], count: int
) -> dict[Topic, list[Example]]:
    """Up to `count` rows from across the run for each flag and status: flags first, and `ok` last."""
    quotas: dict[int, dict[Topic, int]] = defaultdict(dict)
    for topic, holders in _holders(shards).items():
        chosen = evenly(holders, count)
        for shard in chosen:
            quotas[shard][topic] = -(-count // len(chosen))
    reader, found = _ExampleReader(manifest), defaultdict[Topic, list[Example]](list)
    for shard in sorted(quotas):  # which reads the input in ascending order too
        part, is_counted = folder.read_part(shard), shards[shard].rows_by_flag is not None
        wanted = {
            topic: evenly(rows, quotas[shard].get(topic, 0 if is_counted or topic.kind == "status" else count))
            for topic, rows in reader.rows_by_topic(part).items()
        }
        examples = {row: reader.read(part, row) for row in sorted({row for rows in wanted.values() for row in rows})}
        for topic, rows in wanted.items():
            found[topic] += [examples[row] for row in rows]
    order = sorted(found, key=lambda topic: (topic == ("status", "ok"), topic))
    return {topic: evenly(found[topic], count) for topic in order if found[topic]}


def evenly(items: Sequence[T], count: int) -> list[T]:
    count = min(count, len(items))
    return [items[(2 * at + 1) * len(items) // (2 * count)] for at in range(count)]


def _holders(shards: Mapping[int, ShardStats]) -> dict[Topic, list[int]]:
    holders = defaultdict(list)
    for shard, stats in sorted(shards.items()):
        for status in STATUSES:
            if stats.rows_by_status.get(status):
                holders[Topic("status", status)].append(shard)
        for flag in stats.rows_by_flag or ():
            holders[Topic("flag", flag)].append(shard)
    return holders


class _ExampleReader:
    def __init__(self, manifest: Manifest) -> None:
        self._column, self._text = manifest.settings[0].decisive["output.column"], manifest.fields[0]
        # Where several columns spell it, the text may be in any of them.
        self._keeps_text = (
            sum(normalize_name(path) == normalize_name(self._text) for path in field_paths(manifest.kept)) == 1
        )
        self._files = {file.name: file for file in manifest.files}
        self._input = ShardReader(pa.schema([]), [self._text])

    def rows_by_topic(self, part: pa.Table) -> dict[Topic, list[int]]:
        """A flagged row that is `ok` stands only under its flags."""
        rows = defaultdict(list)
        statuses, flags = (part[f"{self._column}_{name}"].to_pylist() for name in ("status", "flags"))
        for row, (status, own) in enumerate(zip(statuses, flags, strict=True)):
            for flag in own or ():
                rows[Topic("flag", flag)].append(row)
            if status != "ok" or not own:
                rows[Topic("status", status)].append(row)
        return rows

    def read(self, part: pa.Table, row: int) -> Example:
        [batch] = [batch for batch in part.slice(row, 1).to_batches() if len(batch)]
        rewrite, status, error, flags, place = (
            batch[self._column + suffix][0].as_py() for suffix in ("", "_status", "_error", "_flags", "_source")
        )
        try:
            source, problem = as_text(self._source(batch, place["file"], place["row"])), None
        except RedraftError as failure:
            source, problem = rewrite or "", str(failure)
        diff = short_diff(source, source if rewrite is None else rewrite, _MOST_CHARACTERS)
        return Example(place["file"], place["row"], status, error, flags or [], rewrite is not None, diff, problem)

    def _source(self, batch: pa.RecordBatch, name: str, row: int) -> Any:
        if self._keeps_text:
            return values_at(batch, self._text)[0]
        with wrap_errors(RedraftError, f"read the input file {name}"):
            return self._input.read([(self._files[name], row, row + 1)]).fields[0][self._text]


def as_text(value: Any) -> str:
    """A cell of the text column, whatever is wrong with it."""
    if isinstance(value, bytes):
        return str(value, "utf-8", "replace")
    return value if isinstance(value, str) else ""
