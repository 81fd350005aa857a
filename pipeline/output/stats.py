"""One row of statistics for each shard."""

import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ..rewrite.completion import Completion, add_up

STATUSES = ("ok", "truncated", "looping", "empty_input", "too_long", "invalid_input", "error")
COUNTS = ("prompt_tokens", "output_tokens", "steps", "drafted_tokens", "accepted_tokens")
BREAKDOWNS = ("drafted_by_strategy", "accepted_by_strategy", "drafted_by_level", "accepted_by_level")
_STEP_PHASES = ("draft", "forward", "verify")

ShardStats = dict[str, Any]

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
        *((f"{phase}_seconds", pa.float64()) for phase in ("read", *_STEP_PHASES, "write")),
        *((name, pa.map_(pa.string(), pa.int64())) for name in BREAKDOWNS),
        ("peak_memory_bytes", pa.int64()),
        ("cache_version", pa.int64()),
        ("started_at", pa.float64()),
        ("finished_at", pa.float64()),
        ("strategy_notes", pa.map_(pa.string(), pa.string())),
        ("pauses_by_strategy", pa.map_(pa.string(), pa.int64())),
        ("amendments", pa.int64()),
        ("part_bytes", pa.int64()),
        # Null for shards that a release without checks stored.
        ("rows_flagged", pa.int64()),
        ("rows_by_flag", pa.map_(pa.string(), pa.int64())),
    ]
)


def shard_statistics(completions: Sequence[Completion], waited_seconds: float, **facts: Any) -> ShardStats:
    """`facts` are the columns that the rows can't tell. Reading and writing overlap decoding, so only waits count."""
    statuses = Counter(completion.status for completion in completions)
    counts = {name: sum(getattr(completion, name) for completion in completions) for name in COUNTS}
    phases = add_up(completion.seconds_by_phase for completion in completions)
    seconds = waited_seconds + sum(phases.values())
    waits = [completion.first_token_seconds for completion in completions if completion.steps]
    median, p95 = np.percentile(waits, [50, 95]).tolist() if waits else (None, None)
    return {
        **facts,
        "rows": len(completions),
        **{f"rows_{status}": statuses[status] for status in STATUSES},
        "rows_flagged": sum(bool(completion.flags) for completion in completions),
        "rows_by_flag": dict(Counter(flag for completion in completions for flag in completion.flags)),
        **counts,
        **_rates(counts, seconds),
        "first_token_seconds_median": median,
        "first_token_seconds_p95": p95,
        **{f"{phase}_seconds": phases.get(phase, 0.0) for phase in _STEP_PHASES},
        **{name: add_up(getattr(completion, name) for completion in completions) for name in BREAKDOWNS},
    }


def amended_statistics(earlier: ShardStats, new: ShardStats, part: pa.Table, column: str) -> ShardStats:
    """What changes in `new`, the statistics of some rows, once they stand in `part`. All time that was spent counts."""
    statuses, flags = Counter(part[f"{column}_status"].to_pylist()), part[f"{column}_flags"].to_pylist()
    by_row = part.select([f"{column}_stats"]).flatten()
    counts = {name: sum(by_row[f"{column}_stats.{name}"].to_pylist()) for name in COUNTS}
    times = [name for name in SCHEMA.names if name.endswith("_seconds")]
    totals = {name: f"{name.partition('_')[0]}_tokens" for name in BREAKDOWNS}
    # A row doesn't say which strategy drafted it, so the earlier breakdown shrinks evenly.
    shares = {name: ratio(counts[total] - new[total], earlier[total]) or 0 for name, total in totals.items()}
    return {
        "rows": len(part),
        **{f"rows_{status}": statuses[status] for status in STATUSES},
        "rows_flagged": sum(map(bool, flags)),
        "rows_by_flag": dict(Counter(flag for own in flags for flag in own)),
        **counts,
        **_rates(counts, earlier["seconds"] + new["seconds"]),
        **{name: earlier[name] + new[name] for name in times},
        **{name: add_up([_scaled(earlier[name], shares[name]), new[name]]) for name in BREAKDOWNS},
        **{
            name: earlier[name]
            for name in (
                "worker",
                "device",
                "started_at",
                "finished_at",
                "first_token_seconds_median",
                "first_token_seconds_p95",
            )
        },
    }


def compact(stats: ShardStats) -> ShardStats:
    """A driver holds tens of thousands of these, so they share their texts."""

    def shared(value: Any) -> Any:
        return sys.intern(value) if isinstance(value, str) else compact(value) if isinstance(value, dict) else value

    return {sys.intern(key): shared(value) for key, value in stats.items()}


def _rates(counts: Mapping[str, int], seconds: float) -> ShardStats:
    return {
        "acceptance_rate": ratio(counts["accepted_tokens"], counts["drafted_tokens"]),
        "tokens_per_step": ratio(counts["output_tokens"], counts["steps"]),
        "seconds": seconds,
        "tokens_per_second": ratio(counts["output_tokens"], seconds),
    }


def _scaled(counts: Mapping[str, int], share: float) -> dict[str, int]:
    """Rounded so that they still add up."""
    ends = np.round(np.cumsum([0, *counts.values()]) * share).astype(int)
    return dict(zip(counts, np.diff(ends).tolist(), strict=True))


def ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None
