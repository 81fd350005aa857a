"""How far a run has got, from storage alone: which parts are there, and their figures."""

import logging
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..errors import RedraftError, wrap_errors
from ..rewrite.completion import SAVINGS, STATUSES, add_up
from ..storage.files import map_in_threads
from .folder import OutputFolder, UnsoundPart, open_run, part_name
from .manifest import Manifest
from .pending import current
from .stats import COUNTS, SPARED, ShardStats, ratio

log = logging.getLogger(__name__)


class Inventory(NamedTuple):
    """Which of a run's parts are there."""

    finished: dict[int, ShardStats]
    unsound: dict[int, UnsoundPart]
    strays: list[str]  # what else a reader of the folder would take for data
    has_stats_table: bool  # whether stats.parquet is there and up to date


def take_inventory(folder: OutputFolder, manifest: Manifest) -> Inventory:
    """From one listing and `stats.parquet`. Only the parts that these don't agree on have their footers read."""

    def inspect(shard: int) -> ShardStats | UnsoundPart | None:
        try:
            return folder.read_stats(shard, manifest.run_id)
        except UnsoundPart as error:
            return error
        except FileNotFoundError:  # a run is at work
            return None

    with wrap_errors(RedraftError, f"read {folder.url}"):
        sizes = folder.root.sizes()
        present = {}
        for shard in range(len(manifest.shards)):
            if part_name(shard) in sizes:
                present[shard] = sizes.pop(part_name(shard))
        table = folder.read_stats_table(manifest.run_id)
        finished = {stats.shard: stats for stats in table if stats.part_bytes == present.get(stats.shard, -1)}
        has_stats_table = len(finished) == len(table) == len(present)
        unsound = {
            shard: UnsoundPart(f"{folder.part(shard).url} failed `redraft verify`")
            for shard in folder.damage.noted(present)
        }
        unknown = sorted(present.keys() - finished.keys())
        for shard, found in zip(unknown, map_in_threads(inspect, unknown), strict=True):
            if isinstance(found, UnsoundPart):
                unsound[shard] = found
            elif found:
                finished[shard] = found
    sound = {shard: finished[shard] for shard in sorted(finished.keys() - unsound.keys())}
    strays = sorted(name for name in sizes if name != "lost+found" and not name.startswith(("_", ".")))
    return Inventory(sound, unsound, strays, has_stats_table)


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
    newest = max(shards, key=lambda stats: stats.finished_at, default=None)
    counts = {name: sum(getattr(stats, name) for stats in shards) for name in COUNTS}
    by_status = add_up(stats.rows_by_status for stats in shards)
    seconds = sum(stats.seconds for stats in shards)
    spared = {name: sum(getattr(stats, name) for stats in shards) for name in SPARED}
    reused_output = spared.pop("reused_output_tokens")
    prefill = sum(stats.computed_prompt_tokens for stats in shards)
    saved_tokens = {
        "reuse": spared["reused_tokens"],
        "prefixes": max(0, counts["prompt_tokens"] - prefill - (spared["reused_tokens"] - reused_output)),
        "drafts": counts["accepted_tokens"],
    }
    saved_seconds = add_up(stats.saved_seconds for stats in shards)
    return {
        "output": folder.url,
        "complete": len(shards) == len(manifest.shards) and folder.is_marked_complete(),
        "rows": manifest.rows,
        "input_rows": manifest.input_rows,
        "rows_done": sum(by_status.values()),
        "rows_by_status": {name: by_status[name] for name in STATUSES if name in by_status},
        "rows_flagged": sum(stats.rows_flagged or 0 for stats in shards),
        "rows_by_flag": add_up(stats.rows_by_flag or {} for stats in shards),
        "shards": len(manifest.shards),
        "shards_done": len(shards),
        **counts,
        "prefill_tokens": prefill,
        **spared,
        "savings": {
            name: {"tokens": saved_tokens[name], "worker_seconds": max(0.0, saved_seconds.get(name, 0.0))}
            for name in SAVINGS
        },
        "accepted_by_strategy": add_up(stats.accepted_by_strategy for stats in shards),
        "pauses_by_strategy": add_up(stats.pauses_by_strategy for stats in shards),
        "strategy_notes": newest.strategy_notes if newest else {},
        "drafted_by_level": add_up(stats.drafted_by_level for stats in shards),
        "accepted_by_level": add_up(stats.accepted_by_level for stats in shards),
        "acceptance_rate": ratio(counts["accepted_tokens"], counts["drafted_tokens"]),
        "tokens_per_step": ratio(counts["output_tokens"] - reused_output, counts["steps"]),
        "worker_seconds": seconds,
        "tokens_per_worker_second": ratio(counts["output_tokens"], seconds),
        "cache_version": max((stats.cache_version or 0 for stats in shards), default=0) or None,
    }
