"""All that a worker does with a shard's text: reading, splitting, tokenizing, decoding, checking and writing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from ..input.reader import ShardReader, ShardRows
from ..output.folder import OutputFolder
from ..output.stats import ShardStats
from ..requests import BackendInfo, Generation
from ..rewrite.codec import RowCodec
from ..rewrite.completion import Completion
from ..rewrite.group import RequestGroup
from .config import WorkerConfig
from .messages import Receipt, ShardTask
from .spill import KeptColumns
from .writer import PartWriter


@dataclass
class _OpenShard:
    rows: ShardRows  # without the kept columns
    kept: KeptColumns
    rewrites: Sequence[Sequence[int]]  # for each row, the numbers of those to make
    completions: dict[int, list[Completion]]  # so far, by row


class TextWork:
    """Holds each shard from `read` to `write`. Its rows pass through `encode` and `decode`, together or in groups.

    Only requests come out and only generations go in, so it can live in another process than the backend.
    """

    def __init__(self, config: WorkerConfig, codec: RowCodec, backend: BackendInfo) -> None:
        self._codec = codec
        self._backend = backend
        self._rewrites = config.resolved.job.rewrites
        self._reader = ShardReader(config.kept, config.resolved.templates.fields, retries=True)
        self._writer = PartWriter(config, OutputFolder(config.resolved.job.output.path))
        self._shards: dict[int, _OpenShard] = {}
        self._encoded: dict[int, tuple[Sequence[int], RequestGroup]] = {}  # by shard: the rows that await `decode`
        pa.array([0])  # pyarrow's first conversion imports much; better now than between two steps

    def read(self, task: ShardTask) -> None:
        rows = self._reader.read(task.ranges)
        rewrites = task.rewrites or [range(len(self._rewrites))] * task.rows
        errors = {row: [self._poisoned(own, cause) for own in rewrites[row]] for row, cause in task.poison_rows.items()}
        without_kept = replace(rows, kept=pa.table({}))
        self._shards[task.shard] = _OpenShard(without_kept, KeptColumns(rows.kept), rewrites, errors)

    def _poisoned(self, rewrite: int, cause: str) -> Completion:
        prompt, sample = self._rewrites[rewrite]
        error = f"the row ended its worker twice: {cause}"
        return Completion(text=None, status="error", error=error, prompt=prompt, sample=sample)

    def encode(self, shard: int, rows: Sequence[int]) -> RequestGroup:
        """The requests of these rows of the shard. The split documents stay here."""
        read, rewrites = self._shards[shard].rows, self._shards[shard].rewrites
        fields, sources = [read.fields[row] for row in rows], [read.sources[row] for row in rows]
        group = self._codec.encode(fields, sources, self._backend, [rewrites[row] for row in rows])
        self._encoded[shard] = rows, group
        return group.without_documents()

    def decode(self, shard: int, generations: Mapping[int, Generation]) -> None:
        """Complete the shard's rows that were encoded last."""
        rows, group = self._encoded.pop(shard)
        for generation in generations.values():
            group.record(generation)
        for own, completion in zip(group.ids, self._codec.decode(group), strict=True):
            self._shards[shard].completions.setdefault(rows[own.row], []).append(completion)

    def write(self, task: ShardTask, stats: ShardStats, started: float) -> Receipt:
        """See `PartWriter.write`. Every row must be complete."""
        shard = self._shards.pop(task.shard)
        self._encoded.pop(task.shard, None)
        by_row = [shard.completions[row] for row in range(task.rows)]
        return self._writer.write(task, replace(shard.rows, kept=shard.kept.take()), by_row, stats, started)
