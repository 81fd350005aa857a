"""The levels that outlive a row."""

from collections.abc import Sequence

from .dynamic import new_dynamic
from .segment import Segment, address_table


class Levels:
    def __init__(self, dynamic_mb: float, static: Sequence[Segment] = ()) -> None:
        self.dynamic = new_dynamic(dynamic_mb * 2**20)
        self.static = address_table(static)
        self._segments = tuple(static)  # keeps their addresses valid
