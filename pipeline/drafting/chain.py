"""Strategies in order: each row gets the first draft that isn't empty."""

from collections.abc import Sequence

import numpy as np

from .protocol import Drafter, Drafts, History, empty_drafts


class Chain:
    def __init__(self, drafters: Sequence[Drafter], slots: int) -> None:
        self.names = [drafter.name for drafter in drafters]
        self.most_nodes = max((drafter.most_nodes for drafter in drafters), default=0)
        self._drafters = drafters
        self._buffer = empty_drafts(slots, self.most_nodes)

    def begin(self, history: History, slots: np.ndarray) -> None:
        for drafter in self._drafters:
            drafter.begin(history, slots)

    def draft(self, history: History, slots: np.ndarray, depths: np.ndarray) -> tuple[Drafts, np.ndarray]:
        """The drafts, valid until the next call, and for each row the index of the strategy that made its own."""
        drafts = Drafts(*(array[: len(slots)] for array in self._buffer))
        drafts.counts[:] = 0
        authors = np.zeros(len(slots), np.int32)
        for index, drafter in enumerate(self._drafters):
            lacking = drafts.counts == 0
            authors[lacking] = index
            drafter.draft(history, slots, depths * lacking, drafts)
        return drafts, authors

    def observe(self, history: History, slots: np.ndarray, added: np.ndarray) -> None:
        for drafter in self._drafters:
            drafter.observe(history, slots, added)
