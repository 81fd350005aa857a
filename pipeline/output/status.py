"""A run in figures, from storage alone."""

import os
from collections.abc import Mapping
from typing import Any

from ..rewrite.completion import add_up
from .folder import OutputFolder, open_run
from .inventory import finished_statistics
from .manifest import Manifest
from .pending import current
from .stats import COUNTS, STATUSES, ShardStats, ratio


def status(output: str | os.PathLike[str]) -> dict[str, Any]:
    """The progress and speed of the run in `output`, as `redraft status --json` prints them."""
    folder, manifest = open_run(output)
    return summarise(folder, manifest, finished_statistics(folder, manifest))


def summarise(folder: OutputFolder, manifest: Manifest, finished: Mapping[int, ShardStats]) -> dict[str, Any]:
    shards = current(manifest, finished).values()
    newest = max(shards, key=lambda stats: stats["finished_at"], default={})
    counts = {name: sum(stats[name] for stats in shards) for name in COUNTS}
    by_status = {name: sum(stats[f"rows_{name}"] for stats in shards) for name in STATUSES}
    seconds = sum(stats["seconds"] for stats in shards)
    return {
        "output": folder.url,
        "complete": len(shards) == len(manifest.shards) and folder.is_marked_complete(),
        "rows": manifest.rows,
        "rows_done": sum(by_status.values()),
        "rows_by_status": {name: count for name, count in by_status.items() if count},
        "rows_flagged": sum(stats.get("rows_flagged") or 0 for stats in shards),
        "rows_by_flag": add_up(stats.get("rows_by_flag") or {} for stats in shards),
        "shards": len(manifest.shards),
        "shards_done": len(shards),
        **counts,
        "accepted_by_strategy": add_up(stats["accepted_by_strategy"] for stats in shards),
        "pauses_by_strategy": add_up(stats.get("pauses_by_strategy") or {} for stats in shards),
        "strategy_notes": newest.get("strategy_notes") or {},
        "drafted_by_level": add_up(stats["drafted_by_level"] for stats in shards),
        "accepted_by_level": add_up(stats["accepted_by_level"] for stats in shards),
        "acceptance_rate": ratio(counts["accepted_tokens"], counts["drafted_tokens"]),
        "tokens_per_step": ratio(counts["output_tokens"], counts["steps"]),
        "worker_seconds": seconds,
        "tokens_per_worker_second": ratio(counts["output_tokens"], seconds),
        "cache_version": max((stats["cache_version"] or 0 for stats in shards), default=0) or None,
    }
