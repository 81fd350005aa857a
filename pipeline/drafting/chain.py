"""Strategies in order: each row gets the first draft that isn't empty."""

from collections.abc import Sequence

import numpy as np

from ..compiling import hot
from ..ngram.dynamic import Dynamic, add_row
from ..ngram.levels import Levels
from .protocol import Drafter, Drafts, History, empty_drafts


class Chain:
    def __init__(self, drafters: Sequence[Drafter], slots: int, levels: Levels | None = None) -> None:
        self.levels = levels
        self.names = [drafter.name for drafter in drafters]
        self.most_nodes = max((drafter.most_nodes for drafter in drafters), default=0)
        self._drafters = drafters
        self._buffer = empty_drafts(slots, self.most_nodes)

    def begin(self, history: History, slots: np.ndarray) -> None:
        for drafter in self._drafters:
            drafter.begin(history, slots)

    def draft(self, history: History, slots: np.ndarray, depths: np.ndarray, floor: float) -> tuple[Drafts, np.ndarray]:
        """The drafts, valid until the next call, and for each row the index of the strategy that made its own."""
        drafts = Drafts(*(array[: len(slots)] for array in self._buffer))
        drafts.counts[:] = 0
        authors = np.zeros(len(slots), np.int32)
        for index, drafter in enumerate(self._drafters):
            lacking = drafts.counts == 0
            authors[lacking] = index
            drafter.draft(history, slots, depths * lacking, floor, drafts)
        return drafts, authors

    def observe(self, history: History, slots: np.ndarray, added: np.ndarray) -> None:
        for drafter in self._drafters:
            drafter.observe(history, slots, added)

    def finish(self, history: History, slots: np.ndarray) -> None:
        """These rows have ended well, so later ones may learn from them."""
        if self.levels and self._drafters:
            _remember(self.levels.dynamic, history, slots)


@hot
def _remember(dynamic: Dynamic, history: History, slots: np.ndarray) -> None:
    for slot in slots:
        tokens = history.tokens[slot, : history.lengths[slot]]
        add_row(dynamic, tokens, history.source_starts[slot], history.prompt_lengths[slot])
