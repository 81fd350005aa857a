"""The data of a report's charts: a figure by shard as columns, and a timeline of each worker's shards.

Neighbouring shards and workers are merged, so that a chart's size doesn't grow with the run.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from ...output.stats import ShardStats, ratio

T = TypeVar("T")

_MAX_COLUMNS = 100
_MAX_LANES = 24
_MAX_BARS = 1000
_MAX_TRACKS = 6


class Column(NamedTuple):
    slot: int
    first: int  # the first and the last shard that it stands for
    last: int
    value: float


class Chart(NamedTuple):
    slots: int  # those of unfinished shards stay empty
    top: float  # of the vertical axis
    columns: list[Column]


def by_shard(shards: Mapping[int, ShardStats], planned: int, numerator: str, denominator: str) -> Chart:
    """The ratio of two fields of ShardStats, over the `planned` shards in order."""
    shards_per_slot = max(1, math.ceil(planned / _MAX_COLUMNS))
    groups = defaultdict(list)
    for shard, stats in sorted(shards.items()):
        groups[shard // shards_per_slot].append(stats)
    columns = []
    for slot, group in groups.items():
        part = sum(getattr(stats, numerator) for stats in group)
        whole = sum(getattr(stats, denominator) for stats in group)
        value = ratio(part, whole)
        if value is not None:
            columns.append(Column(slot, group[0].shard, group[-1].shard, value))
    highest = max((column.value for column in columns), default=0)
    return Chart(math.ceil(planned / shards_per_slot), _round_up(highest), columns)


def _round_up(value: float) -> float:
    unit = 10 ** math.floor(math.log10(value or 1))
    return next(step * unit for step in (1, 1.5, 2, 3, 4, 5, 6, 8, 10) if step * unit >= value)


class Bar(NamedTuple):
    """The time in which a shard, or a few, were worked on."""

    start: float  # seconds of running time
    stop: float
    shard: int  # the first
    shards: int
    rows: int
    retried: bool


class Lane(NamedTuple):
    """The timeline's row for a worker, or for a few."""

    workers: list[str]
    tracks: list[list[Bar]]  # a worker's shards overlap, since they share its batch


class Pause(NamedTuple):
    at: float
    seconds: float


class Timeline(NamedTuple):
    seconds: float
    workers: int
    lanes: list[Lane]
    pauses: list[Pause]


def timeline(shards: Collection[ShardStats]) -> Timeline:
    """Time in which no shard was held is cut out: a run may have been resumed days later."""
    shards = [*shards, *(replace(stats, **work) for stats in shards for work in stats.earlier_work)]
    bars: dict[str, list[Bar]] = defaultdict(list)  # by worker
    pauses = []
    origin = min((stats.started_at for stats in shards), default=0.0)  # moves on with each pause
    end = 0.0
    for stats in sorted(shards, key=lambda stats: stats.started_at):
        idle = stats.started_at - origin - end
        if idle > 0:
            pauses.append(Pause(end, idle))
            origin += idle
        start = stats.started_at - origin
        stop = max(stats.started_at, stats.finished_at) - origin
        bars[stats.worker].append(Bar(start, stop, stats.shard, 1, stats.rows, retried=stats.attempts > 1))
        end = max(end, stop)

    workers = sorted(bars, key=lambda name: (len(name), name))  # 2 before 10
    groups = list(_in_groups(workers, _MAX_LANES))
    lanes = []
    for names in groups:
        lane_bars = [bar for name in names for bar in bars[name]]
        lanes.append(Lane(names, _assign_tracks(_merge_bars(lane_bars, _MAX_BARS // len(groups)))))
    longest = sorted(pauses, key=lambda pause: -pause.seconds)[:_MAX_LANES]
    return Timeline(end, len(bars), lanes, [pause for pause in longest if pause.seconds >= 1])


def _in_groups(items: Sequence[T], max_groups: int) -> Iterator[list[T]]:
    size = max(1, math.ceil(len(items) / max_groups))
    return (list(items[at : at + size]) for at in range(0, len(items), size))


def _merge_bars(bars: list[Bar], max_bars: int) -> Iterator[Bar]:
    for group in _in_groups(sorted(bars), max_bars):
        starts, stops, numbers, _, rows, retried = zip(*group, strict=True)
        yield Bar(starts[0], max(stops), numbers[0], len(group), sum(rows), any(retried))


def _assign_tracks(bars: Iterator[Bar]) -> list[list[Bar]]:
    """Put each bar on the first track that is free. Bars overlap only once no more tracks can be added."""
    tracks: list[list[Bar]] = []
    for bar in bars:
        free = [track for track in tracks if track[-1].stop <= bar.start]
        if free:
            free[0].append(bar)
        elif len(tracks) == _MAX_TRACKS:
            min(tracks, key=lambda track: track[-1].stop).append(bar)
        else:
            tracks.append([bar])
    return tracks
