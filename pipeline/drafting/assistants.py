"""A strategy's own model, from its files to its KV cache."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from ..model.packed import PackedModel

LEAST_PAGES = 16  # beyond the prefix: a few megabytes, so that short rows are drafted however tight memory is


class Room(NamedTuple):
    """What the target works with, and the pages that are left for a model beside it."""

    rows: int
    pass_tokens: int
    pages: int
    max_context: int
    prefix: Sequence[int]


class Assistant(Protocol):
    """Made from a name and the target's Checkpoint before any weights are loaded, so that a misfit is refused early."""

    parameters: int
    page_bytes: int  # once loaded: what it adds to a page of the target's KV cache

    def load(self, target: PackedModel) -> None: ...

    def settle(self, room: Room) -> None:
        """The target has made no pass yet."""

    def see_prefix(self, tokens: int) -> None:
        """The target has just computed so many more tokens of the prefix."""
