"""What each shard still needs.

The manifest lists the shards, and the amendments: rows to make again, after a retry or a change of the input. A
part's footer says how many of the amendments it has taken in. The difference is the pending work.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import repeat
from typing import NamedTuple

from .manifest import Amendment, Manifest, Span
from .stats import ShardStats

Numbers = tuple[int, ...]  # of some rewrites of a row, as places in the manifest's `rewrites`


class PendingWork(NamedTuple):
    spans: tuple[Span, ...]  # the rows to compute
    settings: int  # which of the manifest's to compute them with
    amendments: int  # that the part will then have taken in
    amends: bool  # whether its other rows come from the part that is there
    is_retry: bool = False
    rewrites: tuple[Numbers, ...] | None = None  # for each row, the numbers of those to make; None for all

    @property
    def rows(self) -> int:
        return count_rows(self.spans)

    def output_rows(self, rewrites_per_row: int) -> int:
        return self.rows * rewrites_per_row if self.rewrites is None else sum(map(len, self.rewrites))


def pending_work(
    shards: Sequence[tuple[Span, ...]], amendments: Sequence[Amendment], finished: Mapping[int, ShardStats]
) -> dict[int, PendingWork]:
    """A lost part is made with the first settings, and then takes in its retries again."""
    by_shard: dict[int, list[int]] = defaultdict(list)
    for at, amendment in enumerate(amendments):
        for shard in amendment.rows:
            by_shard[shard].append(at)
    work = {}
    for shard, spans in enumerate(shards):
        own = by_shard.get(shard, [])
        if shard not in finished:
            first_retry = next((at for at in own if amendments[at].cause == "retry"), len(amendments))
            work[shard] = PendingWork(spans, 0, first_retry, amends=False)
            continue
        for at in own:
            if at < finished[shard].amendments:
                continue
            amendment = amendments[at]
            wanted = _not_overruled(shard, amendment, [amendments[later] for later in own if later > at])
            rows = [row for row in rows_of(spans) if row in wanted]
            if rows or amendment.cause == "input":  # changed input may only take rows away
                rewrites = tuple(wanted[row] for row in rows) if amendment.rewrites else None
                is_retry = amendment.cause == "retry"
                work[shard] = PendingWork(spans_of(rows), amendment.settings, at + 1, True, is_retry, rewrites)
                break
    return work


def _not_overruled(shard: int, amendment: Amendment, later: Sequence[Amendment]) -> dict[tuple[int, int], Numbers]:
    """The rows of a shard that an amendment asks for and no later one does, as in `_asked_for`."""
    wanted = _asked_for(shard, amendment)
    for other in later:
        for row, numbers in _asked_for(shard, other).items():
            if not numbers:
                wanted.pop(row, None)
            elif wanted.get(row):
                wanted[row] = tuple(number for number in wanted[row] if number not in numbers)
                if not wanted[row]:
                    del wanted[row]
    return wanted


def _asked_for(shard: int, amendment: Amendment) -> dict[tuple[int, int], Numbers]:
    """Each row with the numbers of its rewrites. No numbers stand for all."""
    return dict(zip(rows_of(amendment.rows[shard]), amendment.rewrites.get(shard) or repeat(()), strict=False))


def outdated(manifest: Manifest, finished: Mapping[int, ShardStats]) -> set[int]:
    """The parts that still hold rows of an input file as it used to be."""
    changes = [(at, amendment) for at, amendment in enumerate(manifest.amendments) if amendment.cause == "input"]
    return {
        shard for at, own in changes for shard in own.rows if shard in finished and finished[shard].amendments <= at
    }


def current(manifest: Manifest, finished: Mapping[int, ShardStats]) -> dict[int, ShardStats]:
    stale = outdated(manifest, finished)
    return {shard: stats for shard, stats in finished.items() if shard not in stale}


def count_rows(spans: Iterable[Span]) -> int:
    return sum(span.stop - span.start for span in spans)


def rows_of(spans: Iterable[Span]) -> Iterator[tuple[int, int]]:
    return ((file, row) for file, start, stop in spans for row in range(start, stop))


def spans_of(rows: Iterable[tuple[int, int]]) -> tuple[Span, ...]:
    spans: list[Span] = []
    for file, row in rows:
        if spans and (spans[-1].file, spans[-1].stop) == (file, row):
            spans[-1] = spans[-1]._replace(stop=row + 1)
        else:
            spans.append(Span(file, row, row + 1))
    return tuple(spans)
