"""The commonest edits of a run with minimal edits, each with its count and places where it was made."""

from collections import defaultdict
from dataclasses import dataclass
from heapq import nlargest
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from ...output.folder import OutputFolder
from ...storage.files import map_in_threads
from ..lineage import Lineage
from .diffs import first_words, last_words

_LISTED = 60
_REMEMBERED = 100_000  # different edits; at twice as many, the rarer half is forgotten
_CONTEXT = 40  # characters on each side
_PARTS_AT_ONCE = 8

Change = tuple[str, str]  # old and new
Position = tuple[int, int]  # a shard, and a row of its part


class Place(NamedTuple):
    """Where an edit was made, and the rewrite's text on each side of it."""

    file: str
    row: int
    before: str
    after: str


class CommonEdit(NamedTuple):
    old: str
    new: str
    times: int
    is_exact: bool  # otherwise it was made at least so many times
    places: list[Place]  # in its first and its last row


@dataclass(slots=True)
class _Count:
    first: Position
    last: Position
    missed: int  # at most so many were forgotten before `first`
    times: int = 0


class EditTally:
    """Counts the edits of any number of parts in bounded memory, by lossy counting (Manku and Motwani, 2002).

    A change is forgotten only while it is rarer than one in `_REMEMBERED` edits, so the common ones stay.
    """

    def __init__(self) -> None:
        self.edits = 0
        self.rows_edited = 0
        self.shards_edited: list[int] = []
        self.counts: dict[Change, _Count] = {}
        self._forgotten = 0  # no change that was forgotten had been made more often

    def add(self, shard: int, edits_by_row: pa.ChunkedArray) -> None:
        edits = pc.list_flatten(edits_by_row)
        if not len(edits):
            return
        if len(self.counts) > 2 * _REMEMBERED:
            self._forget_rare()
        rows = pc.list_parent_indices(edits_by_row).to_pylist()
        olds, news = (pc.struct_field(edits, side).to_pylist() for side in ("old", "new"))
        for row, old, new in zip(rows, olds, news, strict=True):
            position = shard, row
            count = self.counts.get((old, new))
            if count is None:
                count = self.counts[old, new] = _Count(position, position, self._forgotten)
            count.last = position
            count.times += 1
        self.edits += len(rows)
        self.rows_edited += len(set(rows))
        self.shards_edited.append(shard)

    def _forget_rare(self) -> None:
        most_times = {change: count.times + count.missed for change, count in self.counts.items()}
        self._forgotten = sorted(most_times.values(), reverse=True)[_REMEMBERED]
        self.counts = {change: count for change, count in self.counts.items() if most_times[change] > self._forgotten}


def count_edits(folder: OutputFolder, column: str, shards: list[int]) -> EditTally:
    def read(shard: int) -> pa.ChunkedArray:
        return folder.read_part(shard, [f"{column}_edits"]).column(0)

    tally = EditTally()
    for shard, edits_by_row in zip(shards, map_in_threads(read, shards, at_once=_PARTS_AT_ONCE), strict=True):
        tally.add(shard, edits_by_row)
    return tally


def commonest_edits(lineage: Lineage, tally: EditTally) -> list[CommonEdit]:
    folder, column = lineage.last.folder, lineage.last.column
    commonest = []
    wanted = defaultdict(list)  # by shard, the edits to find and their rows
    for (old, new), count in nlargest(_LISTED, tally.counts.items(), key=lambda item: item[1].times):
        edit = CommonEdit(old, new, count.times, is_exact=not count.missed, places=[])
        commonest.append(edit)
        for shard, row in sorted({count.first, count.last}):
            wanted[shard].append((edit, row))
    for shard in sorted(wanted):
        part = lineage.trace(folder.read_part(shard, [column, f"{column}_edits", f"{column}_source"])).rows()
        for edit, row in wanted[shard]:
            if place := _place(edit, *(values[row].as_py() for values in part.columns)):
                edit.places.append(place)
    return commonest


def _place(wanted: CommonEdit, rewrite: str, edits: list[dict[str, Any]], origin: dict[str, Any]) -> Place | None:
    """None if a retry has just replaced the row. The context is the rewrite's, as a part may not keep the source."""
    shift = 0  # from an offset in the source to that in the rewrite
    for edit in edits or ():
        if (edit["old"], edit["new"]) == (wanted.old, wanted.new):
            start = edit["start"] + shift
            before = last_words(rewrite[:start].replace("\r\n", "\n"), _CONTEXT)
            after = first_words(rewrite[start + len(wanted.new) :].replace("\r\n", "\n"), _CONTEXT)
            return Place(origin["file"], origin["row"], before.rpartition("\n\n")[2], after.partition("\n\n")[0])
        shift += len(edit["new"]) - len(edit["old"])
    return None
