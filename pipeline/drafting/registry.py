"""Strategies by name."""

from collections.abc import Callable

from ..config.sections import DraftSettings, Speculation
from .protocol import Drafter
from .suffix import SuffixDrafter

# Each takes its settings and the number of slots.
_STRATEGIES: dict[str, Callable[[DraftSettings, int], Drafter]] = {
    "suffix": SuffixDrafter,
    "auto": SuffixDrafter,
}


def make_drafters(speculation: Speculation, slots: int) -> list[Drafter]:
    return [_STRATEGIES[entry.name](entry, slots) for entry in speculation.chain()]
