"""The rows that a report shows. Shard statistics say where they lie, so only a few parts are read."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

import pyarrow as pa
import pyarrow.compute as pc

from ...config.fields import normalize_name
from ...errors import RedraftError, wrap_errors
from ...input.reader import ShardReader
from ...output.rewrites import Choice
from ...output.stats import ShardStats
from ...rewrite.completion import STATUSES
from ...storage.schemas import field_paths, values_at
from ..lineage import Lineage
from .diffs import Diff, beginning, describe_changes, short_diff

T = TypeVar("T")

_MAX_CHARACTERS = 5000


class Topic(NamedTuple):
    """A flag, a status or a prompt variant that the report shows examples of."""

    kind: Literal["flag", "status", "variant"]
    name: str


SAMPLE = Topic("status", "ok")


@dataclass(frozen=True)
class Example:
    anchor: str  # the same under each of its topics
    file: str
    row: int
    rewrite: str  # which of its row's it is, such as "faq, sample 1"; empty if a row has only one
    status: str
    error: str | None
    flags: list[str]
    has_rewrite: bool
    diff: Diff
    changes: str | None  # how many, in words
    source_problem: str | None  # why the source can't be shown


def choose_examples(
    lineage: Lineage,
    shards: Mapping[int, ShardStats],
    count: int,
    shards_edited: Sequence[int] = (),
) -> dict[Topic, list[Example]]:
    """Up to `count` rows from across the run for each flag and status: flags first, and `ok` last.

    With variants, each has its own `ok` rows, flagged or not, since a new style may trip a check in every row.
    Minimal edits leave most rows as they were. Given the shards with edits, the `ok` rows are ones that have some.
    """
    folder, manifest = lineage.last
    variants = manifest.settings[0].decisive["prompt.variants"] or ()
    samples = [Topic("variant", name) for name in variants] or [SAMPLE]
    shards_by_topic = _shards_by_topic(shards)
    with_samples = shards_by_topic.pop(SAMPLE, [])
    if shards_edited:
        with_samples = sorted(set(with_samples).intersection(shards_edited))
    shards_by_topic |= dict.fromkeys(samples, with_samples)
    quotas: dict[int, dict[Topic, int]] = defaultdict(dict)  # the rows to take, by shard and topic
    for topic, topic_shards in shards_by_topic.items():
        chosen = pick_evenly(topic_shards, count)
        for shard in chosen:
            quotas[shard][topic] = -(-count // len(chosen))

    reader = _ExampleReader(lineage)
    found: dict[Topic, list[Example]] = defaultdict(list)
    for shard in sorted(quotas):  # so that the input is read in ascending order too
        part = folder.read_part(shard)
        wanted = {}
        for topic, rows in reader.rows_by_topic(part, only_edited=bool(shards_edited)).items():
            # Flags that a shard's statistics don't count have no quota, so they are taken wherever they turn up.
            is_uncounted = topic.kind == "flag" and shards[shard].rows_by_flag is None
            wanted[topic] = pick_evenly(rows, quotas[shard].get(topic, count if is_uncounted else 0))
        wanted_rows = sorted({row for rows in wanted.values() for row in rows})
        examples = {row: reader.read(shard, part, row) for row in wanted_rows}
        for topic, rows in wanted.items():
            found[topic] += [examples[row] for row in rows]
    order = [*sorted(found.keys() - samples), *samples]
    return {topic: pick_evenly(found[topic], count) for topic in order if found[topic]}


def pick_evenly(items: Sequence[T], count: int) -> list[T]:
    """The middle item of each of `count` equal parts."""
    count = min(count, len(items))
    return [items[(2 * at + 1) * len(items) // (2 * count)] for at in range(count)]


def _shards_by_topic(shards: Mapping[int, ShardStats]) -> dict[Topic, list[int]]:
    found = defaultdict(list)
    for shard, stats in sorted(shards.items()):
        for status in STATUSES:
            if stats.rows_by_status.get(status):
                found[Topic("status", status)].append(shard)
        for flag in stats.rows_by_flag or ():
            found[Topic("flag", flag)].append(shard)
    return found


class _ExampleReader:
    """Reads rows of a part, each with its source: from the part if that kept it, and otherwise from the input."""

    def __init__(self, lineage: Lineage) -> None:
        manifest = lineage.last.manifest
        self._lineage = lineage
        self._column = lineage.last.column
        self._has_variants = bool(manifest.settings[0].decisive["prompt.variants"])
        self._text = manifest.fields[0]
        # If several kept columns have variants of that name, the text may be in any of them, so the input is read.
        self._keeps_text = (
            sum(normalize_name(path) == normalize_name(self._text) for path in field_paths(manifest.kept)) == 1
        )
        self._files = {file.name: file for file in manifest.files}
        self._input = ShardReader(pa.schema([]), [self._text])

    def rows_by_topic(self, part: pa.Table, *, only_edited: bool) -> dict[Topic, list[int]]:
        """A flagged row that is `ok` is listed only under its flags."""
        rows = defaultdict(list)
        statuses = part[f"{self._column}_status"].to_pylist()
        flags_by_row = part[f"{self._column}_flags"].to_pylist()
        variants = part[f"{self._column}_prompt"].to_pylist() if self._has_variants else None
        edits = pc.list_value_length(part[f"{self._column}_edits"]).to_pylist() if only_edited else None
        for row, (status, flags) in enumerate(zip(statuses, flags_by_row, strict=True)):
            for flag in flags or ():
                rows[Topic("flag", flag)].append(row)
            if status != "ok":
                rows[Topic("status", status)].append(row)
            elif (variants or not flags) and (edits is None or edits[row]):
                rows[Topic("variant", variants[row]) if variants else SAMPLE].append(row)
        return rows

    def read(self, shard: int, part: pa.Table, row: int) -> Example:
        [batch] = [batch for batch in part.slice(row, 1).to_batches() if len(batch)]

        def result(suffix: str) -> Any:
            return batch[self._column + suffix][0].as_py()

        rewrite = result("")
        origin = result("_source")
        [traced] = self._lineage.trace(part.slice(row, 1)).rewrites()
        problem = None
        try:
            source = as_text(self._source(batch, origin["file"], origin["row"]))
        except RedraftError as failure:
            source = rewrite or ""
            problem = str(failure)
        is_compared = rewrite is not None and problem is None
        diff = short_diff(source, rewrite, _MAX_CHARACTERS) if is_compared else beginning(source)
        return Example(
            anchor=f"row-{shard}-{row}",
            file=traced.file,
            row=traced.row,
            rewrite=", ".join(self._names_of(traced.choices)),
            status=result("_status"),
            error=result("_error"),
            flags=result("_flags") or [],
            has_rewrite=rewrite is not None,
            diff=diff,
            changes=describe_changes(source, rewrite, diff) if is_compared else None,
            source_problem=problem,
        )

    def _names_of(self, choices: Sequence[Choice]) -> Iterator[str]:
        for run, (variant, sample) in zip(self._lineage.runs, choices, strict=True):
            decisive = run.manifest.settings[0].decisive
            if decisive["prompt.variants"]:
                yield variant
            if decisive["sampling.n"] > 1:
                yield f"sample {sample}"

    def _source(self, batch: pa.RecordBatch, name: str, row: int) -> Any:
        if self._keeps_text:
            return values_at(batch, self._text)[0]
        with wrap_errors(RedraftError, f"read the input file {name}"):
            return self._input.read([(self._files[name], row, row + 1)]).fields[0][self._text]


def as_text(value: Any) -> str:
    """A cell of the text column as a string, even if it is null or isn't UTF-8."""
    if isinstance(value, bytes):
        return str(value, "utf-8", "replace")
    return value if isinstance(value, str) else ""
