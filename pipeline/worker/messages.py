"""What passes between the driver and its workers. No document does."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import pyarrow as pa

from ..driver.bisect import Group
from ..output.lease import Lease
from ..output.manifest import PlannedFile
from ..output.stats import ShardStats
from .config import ResolvedJob


@dataclass(frozen=True)
class WorkerConfig:
    """All that a worker needs to know about the run."""

    setup: ResolvedJob
    run_id: str
    kept: pa.Schema
    settings: int  # which of the run's the setup stands for
    lease: Lease
    shares_tokens: bool  # whether a shard's tokens are stored, for other workers or for a cache


@dataclass(frozen=True)
class ShardTask:
    shard: int
    spans: tuple[tuple[PlannedFile, int, int], ...]  # the rows to compute
    attempt: int
    amendments: int = 0  # that the part will have taken in
    whole: tuple[tuple[str, int, int], ...] | None = None  # if the part is there: all its rows, by file name
    groups: tuple[Group, ...] | None = None  # on trial: the rows in the order of trying
    convicted: Mapping[int, str] = field(default_factory=dict)  # rows that get an error instead, with the cause

    @property
    def rows(self) -> int:
        return sum(stop - start for _, start, stop in self.spans)


@dataclass(frozen=True)
class WorkerStatus:
    receipts: list[ShardStats]  # of the shards published since the last report
    rows_done: dict[int, int]  # for each shard that is still held
    output_tokens: int  # of the rows and pieces finished since the last report
    wants_rows: int
    warnings: list[str]
    has_progressed: bool
    longest_step_seconds: float
    trying: Group  # the rows of a shard on trial that run next


@dataclass(frozen=True)
class Progress:
    rows: int
    rows_done: int
    output_tokens: int  # in this call
    seconds: float | None  # since the first worker was ready
