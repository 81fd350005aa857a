"""Figures by shard as columns. Neighbours are merged, so a chart's size doesn't grow with the run."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from ...output.stats import ShardStats, ratio

_MOST_COLUMNS = 100


class Column(NamedTuple):
    place: int
    first: int  # shard
    last: int
    value: float


class Chart(NamedTuple):
    places: int  # those of unfinished shards stay empty
    top: float
    columns: list[Column]


def by_shard(shards: Mapping[int, ShardStats], planned: int, part: str, whole: str) -> Chart:
    """The ratio of two statistics along the plan."""
    size, groups = max(1, math.ceil(planned / _MOST_COLUMNS)), defaultdict(list)
    for shard, stats in sorted(shards.items()):
        groups[shard // size].append(stats)
    columns = [
        Column(place, group[0].shard, group[-1].shard, value)
        for place, group in groups.items()
        if (value := ratio(sum(getattr(stats, part) for stats in group), sum(getattr(stats, whole) for stats in group)))
        is not None
    ]
    return Chart(math.ceil(planned / size), _round_up(max((column.value for column in columns), default=0)), columns)


def _round_up(value: float) -> float:
    unit = 10 ** math.floor(math.log10(value or 1))
    return next(step * unit for step in (1, 1.5, 2, 3, 4, 5, 6, 8, 10) if step * unit >= value)
