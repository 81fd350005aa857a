"""What passes between the driver and its workers. No document does."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ..output.manifest import FileRange
from ..output.stats import ShardStats

RowGroup = tuple[int, ...]  # some of a task's rows, by their numbers within it


@dataclass(frozen=True)
class ShardTask:
    shard: int
    ranges: tuple[FileRange, ...]  # the rows to compute
    rewrites: tuple[tuple[int, ...], ...] | None = None  # for each, the numbers of its rewrites to make; None for all
    attempt: int = 1
    amendments: int = 0  # of the manifest's, that the part will have taken in
    # If the new rows replace some in a part that is there: all of that part's rows.
    whole_part: tuple[FileRange, ...] | None = None
    # While the shard is bisected: its rows in the order of trying, and those found to kill workers, with the cause.
    groups: tuple[RowGroup, ...] | None = None
    poison_rows: Mapping[int, str] = field(default_factory=dict)

    @property
    def rows(self) -> int:
        return sum(stop - start for _, start, stop in self.ranges)


class Receipt(NamedTuple):
    """A part is stored."""

    stats: ShardStats
    new_tokens: int  # that the task generated; an amended part's statistics count its other rows too


@dataclass(frozen=True, kw_only=True)
class WorkerStatus:
    """A worker's answer to each call, about the time since the last one."""

    receipts: list[Receipt]
    rows_done: dict[int, int]  # for each shard that it still holds
    output_tokens: int  # of the requests that have finished
    wanted_rows: int = 0
    warnings: list[str] = field(default_factory=list)
    has_progressed: bool = True
    longest_step_seconds: float = 0.0
    next_group: RowGroup = ()  # of a shard that is bisected: the rows to blame if the worker now dies
