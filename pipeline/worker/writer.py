"""A worker's finished rows as a part: a new one, or an amended one."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from ..errors import RedraftError
from ..input.reader import ShardRows
from ..output.folder import OutputFolder, UnsoundPart
from ..output.parts import footer_of, sources_of, with_results
from ..output.stats import ShardStats, amended_statistics, shard_statistics
from ..rewrite.completion import Completion
from ..storage.parquet import to_bytes
from ..storage.retrying import with_retries
from .messages import ShardTask, WorkerConfig


class PartWriter:
    """The first to publish a shard wins, so a late write changes nothing."""

    def __init__(self, config: WorkerConfig) -> None:
        self._briefing, job = config, config.setup.job
        self._folder, self._column, self._thinking = (
            OutputFolder(job.output.path),
            job.output.column,
            job.prompt.thinking,
        )

    def publish(
        self,
        order: ShardTask,
        rows: ShardRows,
        completions: Sequence[Completion],
        facts: Mapping[str, Any],
        started: float,
    ) -> ShardStats:
        """Returns the part's statistics, and `new_tokens`, those of `completions`. Work on it has `started` then."""
        run_id, folder, earlier = self._briefing.run_id, self._folder, None
        table = with_results(
            rows.kept, completions, rows.sources, self._column, self._thinking, self._briefing.settings
        )
        if order.whole is not None:
            earlier = with_retries(
                f"amend {folder.part(order.shard).url}", lambda: folder.read_label(order.shard, run_id)
            )
            if (earlier.get("amendments") or 0) >= order.amendments:
                return earlier
            table = self._merged(order, table)
        stats: ShardStats = {}

        def footer() -> dict[bytes, bytes]:
            times = {"write_seconds": time.perf_counter() - started, "finished_at": time.time()}
            own = {"shard": order.shard, "attempts": order.attempt, "amendments": order.amendments}
            stats.update(shard_statistics(completions, **facts, **times, **own))
            stats.update(amended_statistics(earlier, stats, table, self._column) if earlier else {})
            return footer_of(run_id, stats)

        data = to_bytes(table, footer)
        standing = with_retries(f"write to {folder.url}", lambda: self._store(order, data))
        new_tokens = sum(completion.output_tokens for completion in completions)
        return (standing or stats | {"part_bytes": len(data)}) | {"new_tokens": new_tokens}

    def _store(self, order: ShardTask, data: bytes) -> ShardStats | None:
        """Returns the statistics of the part that was there first, if one was."""
        self._briefing.lease.confirm()
        part = self._folder.part(order.shard)
        try:
            part.publish(data, exclusive=order.whole is None)
        except Exception:  # drivers differ in how they refuse an exclusive write
            if order.whole is not None or not part.exists():
                raise
            try:
                return self._folder.read_label(order.shard, self._briefing.run_id)
            except UnsoundPart:  # from a run that has been discarded, or that has replaced this one
                self._briefing.lease.confirm()
                part.publish(data)
        return None

    def _merged(self, order: ShardTask, new: pa.Table) -> pa.Table:
        old = with_retries(f"read {self._folder.part(order.shard).url}", lambda: self._folder.read_part(order.shard))
        both = pa.concat_tables([old.cast(new.schema), new])
        places = {source: at for at, source in enumerate(sources_of(both, self._column))}
        try:
            wanted = [places[name, row] for name, start, stop in order.whole or () for row in range(start, stop)]
        except KeyError:
            raise RedraftError(f"{self._folder.part(order.shard).url} lacks rows. Run `redraft verify`.") from None
        # In slices, since `take` refuses some types that parquet holds.
        starts = [at for at in range(len(wanted)) if not at or wanted[at] != wanted[at - 1] + 1]
        ends = [*starts[1:], len(wanted)]
        slices = [both.slice(wanted[start], end - start) for start, end in zip(starts, ends, strict=False)]
        return pa.concat_tables([both.slice(0, 0), *slices])
