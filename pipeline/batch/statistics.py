"""One row of statistics for each shard."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ..engine.completion import Completion, add_up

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
        "acceptance_rate": ratio(counts["accepted_tokens"], counts["drafted_tokens"]),
        "tokens_per_step": ratio(counts["output_tokens"], counts["steps"]),
        "seconds": seconds,
        "tokens_per_second": ratio(counts["output_tokens"], seconds),
        "first_token_seconds_median": median,
        "first_token_seconds_p95": p95,
        **{f"{phase}_seconds": phases.get(phase, 0.0) for phase in _STEP_PHASES},
        **{name: add_up(getattr(completion, name) for completion in completions) for name in BREAKDOWNS},
    }


def ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None
