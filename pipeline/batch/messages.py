"""What passes between the driver and its workers. No document does."""

from dataclasses import dataclass
from datetime import date

import pyarrow as pa

from ..config.fields import PromptTemplates
from ..config.job import Job
from ..domain.versions import PinnedVersion
from .manifest import PlannedFile
from .statistics import ShardStats


@dataclass(frozen=True)
class Briefing:
    """All that a worker needs to know about the run."""

    job: Job  # with the model's dtype resolved
    revision: str
    today: date
    run_id: str
    templates: PromptTemplates
    kept: pa.Schema
    static: PinnedVersion | None = None
    shares_tokens: bool = False  # whether a shard's tokens are stored, for other workers or for the domain's cache


@dataclass(frozen=True)
class Order:
    shard: int
    spans: tuple[tuple[PlannedFile, int, int], ...]
    attempt: int

    @property
    def rows(self) -> int:
        return sum(stop - start for _, start, stop in self.spans)


@dataclass(frozen=True)
class Report:
    receipts: list[ShardStats]  # of the shards published since the last report
    rows_done: dict[int, int]  # for each shard that is still held
    output_tokens: int  # of the rows and pieces finished since the last report
    wants_rows: int
    warnings: list[str]


@dataclass(frozen=True)
class Progress:
    rows: int
    rows_done: int
    output_tokens: int  # in this call
    seconds: float | None  # since the first worker was ready
