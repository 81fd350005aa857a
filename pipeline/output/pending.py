"""What each shard still needs.

The manifest lists the shards, and the amendments: rows to make again, after a retry or a change of the input. A
part's footer says how many of the amendments it has taken in. The difference is the pending work.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from .manifest import Amendment, Manifest, Span
from .stats import ShardStats


class PendingWork(NamedTuple):
    spans: tuple[Span, ...]  # the rows to compute
    settings: int  # which of the manifest's to compute them with
    amendments: int  # that the part will then have taken in
    amends: bool  # whether its other rows come from the part that is there

    @property
    def rows(self) -> int:
        return count_rows(self.spans)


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
            overruled = [span for later in own if later > at for span in amendments[later].rows[shard]]
            wanted = set(rows_of(amendments[at].rows[shard])) - set(rows_of(overruled))
            rows = spans_of(row for row in rows_of(spans) if row in wanted)
            if rows or amendments[at].cause == "input":  # changed input may only take rows away
                work[shard] = PendingWork(rows, amendments[at].settings, at + 1, amends=True)
                break
    return work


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
