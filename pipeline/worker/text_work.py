"""All that a worker does with a shard's text: reading, splitting, tokenizing, decoding, checking and writing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from ..input.reader import ShardReader, ShardRows
from ..output.folder import OutputFolder
from ..output.stats import ShardStats
from ..requests import BackendInfo, Generation
from ..rewrite.codec import RequestGroup, RowCodec
from ..rewrite.completion import Completion
from ..rewrite.pieces import SplitRow
from .config import WorkerConfig
from .messages import Receipt, ShardTask
from .spill import KeptColumns
from .writer import PartWriter


@dataclass
class _OpenShard:
    rows: ShardRows  # without the kept columns
    kept: KeptColumns
    completions: dict[int, Completion]  # so far, by row


class TextWork:
    """Holds each shard from `read` to `write`. Its rows pass through `encode` and `decode`, together or in groups.

    Only requests come out and only generations go in, so it can live in another process than the backend.
    """

    def __init__(self, config: WorkerConfig, codec: RowCodec, backend: BackendInfo) -> None:
        self._codec = codec
        self._backend = backend
        self._reader = ShardReader(config.kept, config.resolved.templates.fields, retries=True)
        self._writer = PartWriter(config, OutputFolder(config.resolved.job.output.path))
        self._shards: dict[int, _OpenShard] = {}
        self._encoded: dict[int, tuple[Sequence[int], RequestGroup]] = {}  # by shard: the rows that await `decode`
        pa.array([0])  # pyarrow's first conversion imports much; better now than between two steps

    def read(self, task: ShardTask) -> None:
        rows = self._reader.read(task.ranges)
        errors = {
            row: Completion(text=None, status="error", error=f"the row ended its worker twice: {cause}")
            for row, cause in task.poison_rows.items()
        }
        self._shards[task.shard] = _OpenShard(replace(rows, kept=pa.table({})), KeptColumns(rows.kept), errors)

    def encode(self, shard: int, rows: Sequence[int]) -> RequestGroup:
        """The requests of these rows of the shard. The split documents stay here."""
        read = self._shards[shard].rows
        fields, sources = [read.fields[row] for row in rows], [read.sources[row] for row in rows]
        group = self._codec.encode(fields, sources, self._backend)
        self._encoded[shard] = rows, group
        return RequestGroup([SplitRow()] * len(rows), group.pieces)

    def decode(self, shard: int, generations: Mapping[int, Generation]) -> None:
        """Complete the shard's rows that were encoded last."""
        rows, group = self._encoded.pop(shard)
        for generation in generations.values():
            group.record(generation)
        self._shards[shard].completions.update(zip(rows, self._codec.decode(group), strict=True))

    def write(self, task: ShardTask, stats: ShardStats, started: float) -> Receipt:
        """See `PartWriter.write`. Every row must be complete."""
        shard = self._shards.pop(task.shard)
        self._encoded.pop(task.shard, None)
        completions = [shard.completions[row] for row in range(task.rows)]
        return self._writer.write(task, replace(shard.rows, kept=shard.kept.take()), completions, stats, started)
