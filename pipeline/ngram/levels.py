"""The two n-gram levels that all rows share: the dynamic one and the static one."""

from collections.abc import Sequence
from functools import cached_property

from .dynamic import add_passages, new_dynamic
from .llamacpp import Counted, count_imported
from .passages import Passages
from .static import Segment, address_table


class Levels:
    """`earlier` holds the passages that the dynamic level starts with."""

    def __init__(self, dynamic_mb: float, static: Sequence[Segment] = (), earlier: Sequence[Passages] = ()) -> None:
        self.dynamic = new_dynamic(dynamic_mb * 2**20)
        self.static = address_table(static)
        self._segments = tuple(static)  # keeps their addresses valid
        self._earlier = earlier
        for passages in earlier:
            add_passages(self.dynamic, passages)

    @cached_property
    def imported_counts(self) -> tuple[Counted, Counted]:
        """The counts of the n-grams that came from llama.cpp's files, in the dynamic level and in the static one."""
        return count_imported(self._earlier), count_imported([segment.passages for segment in self._segments])
