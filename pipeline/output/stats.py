"""The statistics of one shard, as they stand in its part's footer and in `stats.parquet`."""

import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa

from ..rewrite.completion import STATUSES, Completion, add_up

COUNTS = ("prompt_tokens", "output_tokens", "steps", "drafted_tokens", "accepted_tokens")
BREAKDOWNS = ("drafted_by_strategy", "accepted_by_strategy", "drafted_by_level", "accepted_by_level")
SPARED = ("reused_rows", "reused_tokens", "reused_output_tokens")
PHASES = ("read", "draft", "forward", "verify", "write")
_WORK = {"worker": pa.string(), "attempts": pa.int64(), "started_at": pa.float64(), "finished_at": pa.float64()}

SCHEMA = pa.schema(
    [
        ("shard", pa.int64()),
        ("worker", pa.string()),
        ("device", pa.string()),
        ("attempts", pa.int64()),
        ("rows", pa.int64()),
        *((f"rows_{status}", pa.int64()) for status in STATUSES),
        *((name, pa.int64()) for name in COUNTS),
        ("acceptance_rate", pa.float64()),
        ("tokens_per_step", pa.float64()),
        ("seconds", pa.float64()),
        ("tokens_per_second", pa.float64()),
        ("first_token_seconds_median", pa.float64()),
        ("first_token_seconds_p95", pa.float64()),
        *((f"{phase}_seconds", pa.float64()) for phase in PHASES),
        *((name, pa.map_(pa.string(), pa.int64())) for name in BREAKDOWNS),
        ("peak_memory_bytes", pa.int64()),
        ("cache_version", pa.int64()),
        ("started_at", pa.float64()),
        ("finished_at", pa.float64()),
        ("strategy_notes", pa.map_(pa.string(), pa.string())),
        ("pauses_by_strategy", pa.map_(pa.string(), pa.int64())),
        ("amendments", pa.int64()),
        ("part_bytes", pa.int64()),
        ("rows_flagged", pa.int64()),
        ("rows_by_flag", pa.map_(pa.string(), pa.int64())),
        ("backend", pa.string()),
        ("kernels", pa.map_(pa.string(), pa.string())),
        ("earlier_work", pa.list_(pa.struct(_WORK))),
        ("prefill_tokens", pa.int64()),
        *((name, pa.int64()) for name in SPARED),
        ("saved_seconds", pa.map_(pa.string(), pa.float64())),
    ]
)


@dataclass(frozen=True, slots=True, kw_only=True)
class ShardStats:
    """Most fields are columns of SCHEMA. A column that a stored shard lacks reads as its field's default."""

    shard: int
    worker: str = ""
    device: str = ""
    backend: str = "native"
    kernels: Mapping[str, str] = field(default_factory=dict)
    attempts: int = 1
    amendments: int = 0  # of the manifest's, that the part has taken in
    part_bytes: int | None = None  # known once the part is stored

    rows_by_status: Mapping[str, int] = field(default_factory=dict)  # only statuses that occur
    rows_flagged: int | None = None  # None if the shard was written without checks
    rows_by_flag: Mapping[str, int] | None = None

    prompt_tokens: int = 0
    output_tokens: int = 0
    steps: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    drafted_by_strategy: Mapping[str, int] = field(default_factory=dict)
    accepted_by_strategy: Mapping[str, int] = field(default_factory=dict)
    drafted_by_level: Mapping[str, int] = field(default_factory=dict)
    accepted_by_level: Mapping[str, int] = field(default_factory=dict)
    pauses_by_strategy: Mapping[str, int] = field(default_factory=dict)
    strategy_notes: Mapping[str, str] = field(default_factory=dict)
    cache_version: int | None = None

    prefill_tokens: int | None = None  # None if the shard was written before they were counted
    reused_rows: int = 0
    reused_tokens: int = 0  # of the prompts and the outputs
    reused_output_tokens: int = 0
    saved_seconds: Mapping[str, float] = field(default_factory=dict)  # estimates, by each of `SAVINGS`

    started_at: float = 0.0
    finished_at: float = 0.0
    earlier_work: list[dict[str, Any]] = field(default_factory=list)  # the fields of _WORK before each amendment
    seconds: float = 0.0  # its share of the worker's steps, and the time for which the batch waited for it
    seconds_by_phase: Mapping[str, float] = field(default_factory=dict)  # reading and writing overlap the steps
    first_token_seconds_median: float | None = None
    first_token_seconds_p95: float | None = None
    peak_memory_bytes: int | None = None

    @property
    def rows(self) -> int:
        return sum(self.rows_by_status.values())

    @property
    def computed_prompt_tokens(self) -> int:
        return self.prompt_tokens if self.prefill_tokens is None else self.prefill_tokens

    @property
    def computed_output_tokens(self) -> int:
        return self.output_tokens - self.reused_output_tokens

    def rows_with(self, statuses: Iterable[str]) -> int:
        return sum(self.rows_by_status.get(status, 0) for status in statuses)

    def with_rows(self, completions: Sequence[Completion]) -> Self:
        """With the counts and times of these rows. Their steps add to the seconds that are there already."""
        counts: dict[str, Any] = {name: sum(getattr(row, name) for row in completions) for name in COUNTS}
        breakdowns: dict[str, Any] = {name: add_up(getattr(row, name) for row in completions) for name in BREAKDOWNS}
        step_seconds = add_up(completion.seconds_by_phase for completion in completions)
        waits = [completion.first_token_seconds for completion in completions if completion.steps]
        median, p95 = np.percentile(waits, [50, 95]).tolist() if waits else (None, None)
        return replace(
            self,
            **_outcomes([row.status for row in completions], [row.flags for row in completions]),
            **counts,
            **breakdowns,
            prefill_tokens=sum(row.prefill_tokens for row in completions),
            reused_rows=sum(row.is_reused for row in completions),
            reused_tokens=sum(row.reused_prompt_tokens + row.reused_output_tokens for row in completions),
            reused_output_tokens=sum(row.reused_output_tokens for row in completions),
            saved_seconds=add_up(row.saved_seconds for row in completions),
            seconds=self.seconds + sum(step_seconds.values()),
            seconds_by_phase=add_up([self.seconds_by_phase, step_seconds]),
            first_token_seconds_median=median,
            first_token_seconds_p95=p95,
        )

    def amended(self, new: Self, part: pa.Table, column: str) -> Self:
        """Once the rows that `new` counts have replaced some of this shard's, giving `part`. All time spent counts."""
        by_row = part.select([f"{column}_stats"]).flatten()
        counts: dict[str, Any] = {name: sum(by_row[f"{column}_stats.{name}"].to_pylist()) for name in COUNTS}
        breakdowns: dict[str, Any] = {}
        for name in BREAKDOWNS:
            # A row doesn't say which strategy drafted it, so the earlier breakdown shrinks evenly.
            total = "drafted_tokens" if name.startswith("drafted") else "accepted_tokens"
            share_kept = ratio(counts[total] - getattr(new, total), getattr(self, total)) or 0
            breakdowns[name] = add_up([_scaled(getattr(self, name), share_kept), getattr(new, name)])
        # Nor does it say how much of it was reused or shared.
        kept = ratio(counts["prompt_tokens"] - new.prompt_tokens, self.prompt_tokens) or 0
        spared = {name: round(kept * getattr(self, name)) + getattr(new, name) for name in SPARED}
        spared["reused_rows"] = min(spared["reused_rows"], len(part))
        spared["reused_output_tokens"] = min(spared["reused_output_tokens"], counts["output_tokens"])
        of_most_rows = new if 2 * new.rows > len(part) else self
        return replace(
            new,
            **_outcomes(part[f"{column}_status"].to_pylist(), part[f"{column}_flags"].to_pylist()),
            **counts,
            **breakdowns,
            **spared,
            prefill_tokens=round(kept * self.computed_prompt_tokens) + new.computed_prompt_tokens,
            saved_seconds=add_up([self.saved_seconds, new.saved_seconds]),
            seconds=self.seconds + new.seconds,
            seconds_by_phase=add_up([self.seconds_by_phase, new.seconds_by_phase]),
            earlier_work=[*self.earlier_work, {name: getattr(self, name) for name in _WORK}],
            first_token_seconds_median=of_most_rows.first_token_seconds_median,
            first_token_seconds_p95=of_most_rows.first_token_seconds_p95,
        )

    def to_columns(self) -> dict[str, Any]:
        derived = {
            **{f"rows_{status}": self.rows_by_status.get(status, 0) for status in STATUSES},
            **{f"{phase}_seconds": self.seconds_by_phase.get(phase, 0.0) for phase in PHASES},
            "acceptance_rate": ratio(self.accepted_tokens, self.drafted_tokens),
            "tokens_per_step": ratio(self.computed_output_tokens, self.steps),
            "tokens_per_second": ratio(self.output_tokens, self.seconds),
        }
        return {name: derived[name] if name in derived else getattr(self, name) for name in _COLUMNS}

    @classmethod
    def from_columns(cls, columns: Mapping[str, Any]) -> Self:
        return cls(
            **{name: _interned(columns[name]) for name in _FIELDS if columns.get(name) is not None},
            rows_by_status={status: count for status in STATUSES if (count := columns.get(f"rows_{status}"))},
            seconds_by_phase={phase: columns.get(f"{phase}_seconds", 0.0) for phase in PHASES},
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """So that those that workers send to the driver are interned too."""
        return self.from_columns, (self.to_columns(),)


_COLUMNS = SCHEMA.names
_FIELDS = [own.name for own in fields(ShardStats)]


def ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def _outcomes(statuses: Sequence[str], flags: Sequence[Sequence[str]]) -> dict[str, Any]:
    return {
        "rows_by_status": dict(Counter(statuses)),
        "rows_flagged": sum(1 for own in flags if own),
        "rows_by_flag": dict(Counter(flag for own in flags for flag in own)),
    }


def _scaled(counts: Mapping[str, int], share: float) -> dict[str, int]:
    """Rounded so that they still add up."""
    ends = np.round(np.cumsum([0, *counts.values()]) * share).astype(int)
    return dict(zip(counts, np.diff(ends).tolist(), strict=True))


def _interned(value: Any) -> Any:
    """A driver holds the statistics of tens of thousands of shards, so they share their strings."""
    if isinstance(value, dict):
        return {sys.intern(key): _interned(inner) for key, inner in value.items()}
    return sys.intern(value) if isinstance(value, str) else value
