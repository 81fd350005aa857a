"""A run in figures, from storage alone."""

import logging
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

from ..errors import RedraftError
from ..rewrite.completion import add_up
from ..storage.files import wrap_errors
from .folder import OutputFolder, UnsoundPart, open_run, part_name
from .manifest import Manifest
from .pending import current
from .stats import COUNTS, STATUSES, ShardStats, compact, ratio

log = logging.getLogger(__name__)


_AT_ONCE = 512


class Inventory(NamedTuple):
    finished: dict[int, ShardStats]
    unsound: dict[int, UnsoundPart]
    strays: list[str]  # what else a reader of the folder would take for data
    is_tabled: bool  # whether stats.parquet is up to date


def take_inventory(folder: OutputFolder, manifest: Manifest) -> Inventory:
    with wrap_errors(RedraftError, f"read {folder.url}"):
        sizes = folder.root.sizes()
        present = {
            shard: sizes.pop(name) for shard in range(len(manifest.shards)) if (name := part_name(shard)) in sizes
        }
        table = folder.read_table(manifest.run_id)
        finished = {row["shard"]: row for row in table if row.get("part_bytes") == present.get(row["shard"], -1)}
        is_tabled, noted = len(finished) == len(table) == len(present), folder.damage.noted(present)
        unsound = {shard: UnsoundPart(f"{folder.part(shard).url} failed `redraft verify`") for shard in noted}

        def inspect(shard: int) -> None:
            try:
                with suppress(FileNotFoundError):  # a run is at work
                    finished[shard] = compact(folder.read_label(shard, manifest.run_id))
            except UnsoundPart as error:
                unsound[shard] = error

        others = sorted(present.keys() - finished.keys())
        with ThreadPoolExecutor(16) as threads:
            for start in range(0, len(others), _AT_ONCE):
                list(threads.map(inspect, others[start : start + _AT_ONCE]))
    strays = sorted(name for name in sizes if name != "lost+found" and not name.startswith(("_", ".")))
    return Inventory(
        {shard: finished[shard] for shard in sorted(finished.keys() - unsound.keys())}, unsound, strays, is_tabled
    )


def finished_statistics(folder: OutputFolder, manifest: Manifest) -> dict[int, ShardStats]:
    """Of the parts that are sound and up to date, for a command that only reads."""
    inventory = take_inventory(folder, manifest)
    for error in inventory.unsound.values():
        log.warning(f"{error}. Run the job to make it again.")
    return current(manifest, inventory.finished)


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
