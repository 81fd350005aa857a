"""A strategy's own model, from its files to its KV cache."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:
    from ..model.packed import PackedModel

LEAST_PAGES = 16  # beyond the prefix: a few megabytes, so that short rows are drafted however tight memory is


class DraftLimits(NamedTuple):
    """What the target works with, and the pages that are left for a model beside it."""

    rows: int
    pass_tokens: int
    pages: int
    max_context: int
    prefix: Sequence[int]


class Assistant(Protocol):
    """Made from its settings and the target's Checkpoint before the target loads, so that a misfit is refused early."""

    parameters: int
    page_bytes: int  # once loaded: what it adds to a page of the target's KV cache

    def load(self, target: "PackedModel") -> None: ...

    def settle(self, room: DraftLimits) -> None:
        """The target has made no pass yet."""

    def see_prefix(self, tokens: int) -> None:
        """The target has just computed so many more tokens of the prefix."""
