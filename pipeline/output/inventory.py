"""Which of a run's parts are there, from one listing and as few footers as may be."""

import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from ..errors import RedraftError
from ..storage.files import failing_as
from .folder import OutputFolder, UnsoundPart, part_name
from .manifest import Manifest
from .pending import current
from .stats import ShardStats, compact

log = logging.getLogger(__name__)

_AT_ONCE = 512


class Inventory(NamedTuple):
    finished: dict[int, ShardStats]
    unsound: dict[int, UnsoundPart]
    strays: list[str]  # what else a reader of the folder would take for data
    is_tabled: bool  # whether stats.parquet is up to date


def take_inventory(folder: OutputFolder, manifest: Manifest) -> Inventory:
    with failing_as(RedraftError, f"read {folder.url}"):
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
