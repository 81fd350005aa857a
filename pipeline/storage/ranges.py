"""Ranges of rows, from a stream of batches that can start only at certain rows."""

import bisect
from collections.abc import Callable, Generator, Iterator, Sequence

import pyarrow as pa

from ..errors import counted
from .formats import Malformed


class Ranges:
    """Ascending ranges go on where the last one ended. `batches_from(at)` gives the rows from `starts[at]` on."""

    def __init__(self, starts: Sequence[int], batches_from: Callable[[int], Generator[pa.RecordBatch]]) -> None:
        self._starts, self._batches_from = starts, batches_from
        self._batches: Generator[pa.RecordBatch] | None = None
        self._batch: pa.RecordBatch | None = None  # what is left of the last batch
        self._position = 0  # of its first row

    def read(self, start: int, stop: int) -> Iterator[pa.RecordBatch]:
        nearest = bisect.bisect_right(self._starts, start) - 1
        if self._batches is None or not self._starts[nearest] <= self._position <= start:
            self._batches = self._batches_from(nearest)
            self._batch, self._position = None, self._starts[nearest]
        while self._position < stop:
            if not self._batch:
                self._batch = None  # an empty slice would hold the last batch's memory while the next is decoded
                self._batch = next(self._batches, None)
                if self._batch is None:
                    raise Malformed(f"it ends after {counted(self._position, 'row')}")
            count = min(len(self._batch), (start if self._position < start else stop) - self._position)
            if self._position >= start:
                yield self._batch.slice(0, count)
            self._batch, self._position = self._batch.slice(count), self._position + count

    def close(self) -> None:
        if self._batches:
            self._batches.close()
