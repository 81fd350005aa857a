"""Strategies by name."""

from collections.abc import Callable

from ..config.speculation import DraftSettings, Speculation
from ..ngram.levels import Levels
from .chain import Chain
from .protocol import Drafter
from .suffix import SuffixDrafter

# Each takes its settings, the number of slots and the cache levels.
_STRATEGIES: dict[str, Callable[[DraftSettings, int, Levels], Drafter]] = {
    "suffix": SuffixDrafter,
    "auto": SuffixDrafter,
}


def make_chain(speculation: Speculation, slots: int, levels: Levels) -> Chain:
    return Chain([_STRATEGIES[entry.name](entry, slots, levels) for entry in speculation.chain()], slots, levels)
