"""A worker's finished rows as a part: a new one, or an amended one."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

import pyarrow as pa

from ..errors import RedraftError
from ..input.reader import ShardRows
from ..output.folder import OutputFolder, UnsoundPart
from ..output.manifest import FileRange
from ..output.parts import footer_of, identities_of, with_results
from ..output.stats import ShardStats
from ..rewrite.completion import Completion
from ..storage.parquet import ParquetBuffer
from ..storage.retries import with_retries
from .config import WorkerConfig
from .messages import Receipt, ShardTask


class PartWriter:
    """The first worker to publish a shard wins, so a late write from one that was taken for dead changes nothing."""

    def __init__(self, config: WorkerConfig, folder: OutputFolder) -> None:
        self._config = config
        self._folder = folder
        self._column = config.resolved.job.output.column

    def write(
        self,
        task: ShardTask,
        rows: ShardRows,
        by_row: Sequence[Sequence[Completion]],
        stats: ShardStats,
        started: float,
    ) -> Receipt:
        """`stats` has what only the worker knows. `started` is when it began to prepare this part."""
        config, folder = self._config, self._folder
        job = config.resolved.job
        completions = list(chain.from_iterable(by_row))
        owners = [row for row, own in enumerate(by_row) for _ in own]
        table = with_results(
            _take(rows.kept, owners) if job.has_several_rewrites else rows.kept,
            completions,
            [rows.sources[row] for row in owners],
            self._column,
            job.prompt.thinking,
            config.settings_index,
            minimal=job.editing.minimal,
            several=job.has_several_rewrites,
        )
        earlier = None
        if task.whole_part is not None:
            read_stats = partial(folder.read_stats, task.shard, config.run_id)
            earlier = with_retries(f"amend {folder.part(task.shard).url}", read_stats)
            if earlier.amendments >= task.amendments:
                return Receipt(earlier, new_tokens=0)
            table = self._merged(task.shard, task.whole_part, table)

        buffer = ParquetBuffer(table)
        seconds_by_phase = {**stats.seconds_by_phase, "write": time.perf_counter() - started}
        stats = replace(stats, seconds_by_phase=seconds_by_phase, finished_at=time.time()).with_rows(completions)
        new_tokens = stats.output_tokens
        if earlier:
            stats = earlier.amended(stats, table, self._column)
        data = buffer.finish(footer_of(config.run_id, stats))

        winner = with_retries(f"write to {folder.url}", partial(self._store, task, data))
        return Receipt(winner or replace(stats, part_bytes=len(data)), new_tokens)

    def _store(self, task: ShardTask, data: bytes) -> ShardStats | None:
        """Returns the statistics of the part that was there first, if one was."""
        self._config.lease.confirm()
        part = self._folder.part(task.shard)
        is_new = task.whole_part is None
        try:
            part.publish(data, exclusive=is_new)
        except Exception:  # drivers differ in how they refuse an exclusive write
            if not is_new or not part.exists():
                raise
            try:
                return self._folder.read_stats(task.shard, self._config.run_id)
            except UnsoundPart:  # from a run that has been discarded, or that has replaced this one
                self._config.lease.confirm()
                part.publish(data)
        return None

    def _merged(self, shard: int, whole_part: Sequence[FileRange], new: pa.Table) -> pa.Table:
        """The stored part, with the `new` rows in the places of their old versions."""
        url = self._folder.part(shard).url
        old = with_retries(f"read {url}", partial(self._folder.read_part, shard))
        both = pa.concat_tables([old.cast(new.schema), new])
        job = self._config.resolved.job
        newest = {own: at for at, own in enumerate(identities_of(both, self._column, several=job.has_several_rewrites))}
        rows = [(file.name, row) for file, start, stop in whole_part for row in range(start, stop)]
        try:
            wanted = [newest[row + rewrite] for row in rows for rewrite in job.rewrites]
        except KeyError:
            raise RedraftError(f"{url} lacks rows. Run `redraft verify`.") from None
        return _take(both, wanted)


def _take(table: pa.Table, rows: Sequence[int]) -> pa.Table:
    """In slices, since `Table.take` refuses some types that parquet holds."""
    starts = [at for at in range(len(rows)) if not at or rows[at] != rows[at - 1] + 1]
    ends = [*starts[1:], len(rows)]
    slices = [table.slice(rows[start], end - start) for start, end in zip(starts, ends, strict=False)]
    return pa.concat_tables([table.slice(0, 0), *slices])
