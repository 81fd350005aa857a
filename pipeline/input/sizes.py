"""How much work rows are, going by the length of their text, so that several workers can end together.

Sizes are estimates. They decide where shards are cut and who gets them, and never what is written.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa

from ..errors import RedraftError
from ..output.manifest import PlannedFile, Span
from ..output.pending import count_rows
from ..storage.files import map_in_threads
from .discovery import InputFile
from .reader import ShardReader

Shard = tuple[Span, ...]

_ROW_BYTES = 64  # even a row without text takes some work
# The driver measures each row of an input up to this size. A larger one has so many shards that averages will do.
_MOST_BYTES, _MOST_ROWS, _MOST_FILES = 16 << 20, 32768, 64
_ROWS_AT_ONCE = 1024
# Times the size of the average shard.
_LARGEST, _SMALLEST = 1.5, 1 / 8


@dataclass(frozen=True)
class RowSizes:
    """In bytes of text. Both mappings are by file."""

    averages: Mapping[int, float]
    measured: Mapping[int, np.ndarray]

    def each(self, spans: Iterable[Span]) -> np.ndarray:
        return _ROW_BYTES + np.concatenate([np.zeros(0), *map(self._text_bytes, spans)])

    def total(self, spans: Iterable[Span]) -> float:
        return float(self.each(spans).sum())

    def _text_bytes(self, span: Span) -> np.ndarray:
        if span.file in self.measured:
            return self.measured[span.file][span.start : span.stop]
        return np.full(span.stop - span.start, self.averages[span.file])


def measure_rows(
    files: Sequence[PlannedFile], wanted: Collection[int], found: Sequence[InputFile], text_field: str
) -> RowSizes:
    """The sizes of the rows in the `wanted` files. Of a small input, this reads the text."""
    by_url = {file.url: file.text_bytes / max(1, file.rows) for file in found}
    averages = {at: by_url.get(files[at].url, 0.0) for at in wanted}
    tables = {at: files[at] for at in wanted if files[at].rows > 1}  # a document's average is its size
    is_small = (
        len(tables) <= _MOST_FILES
        and sum(file.planned_rows for file in tables.values()) <= _MOST_ROWS
        and sum(file.planned_rows * averages[at] for at, file in tables.items()) <= _MOST_BYTES
    )
    if is_small:
        with suppress(RedraftError):  # a worker will report it, and the shards that can be read are still made
            lengths = map_in_threads(partial(_read_lengths, text_field), tables.values())
            return RowSizes(averages, dict(zip(tables, lengths, strict=True)))
    return RowSizes(averages, {})


def _read_lengths(field: str, file: PlannedFile) -> np.ndarray:
    reader = ShardReader(pa.schema([]), [field])
    lengths = []
    for start in range(0, file.planned_rows, _ROWS_AT_ONCE):
        for row in reader.read([(file, start, min(start + _ROWS_AT_ONCE, file.planned_rows))]).fields:
            text = row[field].encode() if isinstance(row[field], str) else row[field]
            lengths.append(len(text) if isinstance(text, bytes) else 0)
    return np.array(lengths, float)


def longest_first(sizes: Mapping[int, float]) -> list[int]:
    """Shards of about one size stay in order, since going back in a row group means decoding it from its start."""
    return sorted(sizes, key=lambda shard: (-math.frexp(sizes[shard])[1], shard))


def even_out(shards: Sequence[Shard], sizes: RowSizes, workers: int, shard_rows: int) -> Iterator[Shard]:
    """Split the shards that are far above the size of `shard_rows` average rows, and those that are dealt last.

    A shard is at most one worker's share of all that is dealt after it, so the others have work until it ends.
    """
    totals = {at: sizes.total(shard) for at, shard in enumerate(shards)}
    left = sum(totals.values())
    average = shard_rows * left / max(1, sum(map(count_rows, shards)))
    pieces = {}
    for at in longest_first(totals):
        left -= totals[at]
        most = min(_LARGEST * average, max(left / workers, _SMALLEST * average))
        pieces[at] = math.ceil(totals[at] / most)
    for at, shard in enumerate(shards):
        yield from _split(shard, sizes, pieces[at]) if pieces[at] > 1 else [shard]


def _split(shard: Shard, sizes: RowSizes, pieces: int) -> list[Shard]:
    """Into up to so many of about one size. A row goes to the piece that its middle lies in."""
    each = sizes.each(shard)
    piece_of_row = (pieces * (each.cumsum() - each / 2) / each.sum()).astype(int)
    borders = [0, *(np.flatnonzero(np.diff(piece_of_row)) + 1).tolist(), len(each)]
    return [tuple(_slice(shard, start, stop)) for start, stop in pairwise(borders)]


def _slice(shard: Shard, start: int, stop: int) -> Iterator[Span]:
    """From and to these of the shard's own rows."""
    for file, first, end in shard:
        span = Span(file, first + max(0, start), min(end, first + stop))
        if span.start < span.stop:
            yield span
        start -= end - first
        stop -= end - first
