"""When each worker held which shards. In a large run, neighbouring shards and workers are merged."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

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


T = TypeVar("T")

_MOST_LANES = 24
_MOST_BARS = 1000
_MOST_TRACKS = 6


class Bar(NamedTuple):
    start: float  # seconds of running time
    stop: float
    shard: int  # the first
    shards: int
    rows: int
    retried: bool


class Lane(NamedTuple):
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
    bars, pauses = defaultdict[str, list[Bar]](list), []
    origin, end = min((stats.started_at for stats in shards), default=0.0), 0.0
    for stats in sorted(shards, key=lambda stats: stats.started_at):
        if (idle := stats.started_at - origin - end) > 0:
            pauses.append(Pause(end, idle))
            origin += idle
        start, stop = stats.started_at - origin, max(stats.started_at, stats.finished_at) - origin
        bars[stats.worker].append(Bar(start, stop, stats.shard, 1, stats.rows, stats.attempts > 1))
        end = max(end, stop)
    groups = list(_in_groups(sorted(bars, key=lambda name: (len(name), name)), _MOST_LANES))
    lanes = [
        Lane(names, _tracks(_merged([bar for name in names for bar in bars[name]], _MOST_BARS // len(groups))))
        for names in groups
    ]
    longest = sorted(pauses, key=lambda pause: -pause.seconds)[:_MOST_LANES]
    return Timeline(end, len(bars), lanes, [pause for pause in longest if pause.seconds >= 1])


def _in_groups(items: Sequence[T], most: int) -> Iterator[list[T]]:
    size = max(1, math.ceil(len(items) / most))
    return (list(items[at : at + size]) for at in range(0, len(items), size))


def _merged(bars: list[Bar], most: int) -> Iterator[Bar]:
    for group in _in_groups(sorted(bars), most):
        starts, stops, numbers, _, rows, retried = zip(*group, strict=True)
        yield Bar(starts[0], max(stops), numbers[0], len(group), sum(rows), any(retried))


def _tracks(bars: Iterator[Bar]) -> list[list[Bar]]:
    tracks: list[list[Bar]] = []
    for bar in bars:
        free = [track for track in tracks if track[-1].stop <= bar.start]
        if free or len(tracks) == _MOST_TRACKS:
            (free[0] if free else min(tracks, key=lambda track: track[-1].stop)).append(bar)
        else:
            tracks.append([bar])
    return tracks
