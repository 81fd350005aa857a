"""Strategies in order: each row gets the first draft that isn't empty."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..compiling import hot
from ..ngram.dynamic import Dynamic, add_row
from ..ngram.levels import Levels
from .auto import AutoSelector, gains_of
from .pausing import Pausing
from .protocol import Drafter, DraftPrices, Drafts, History, Pass, empty_drafts


class Link(NamedTuple):
    name: str
    drafter: Drafter
    pausing: Pausing | None = None
    rival: AutoSelector | None = None  # with one, it competes for the rows that the link before it was asked for


class Chain:
    """`notes` say, by strategy, what was settled about it beforehand."""

    def __init__(
        self, links: Sequence[Link], slots: int, levels: Levels | None = None, notes: Mapping[str, str] | None = None
    ) -> None:
        self.levels, self.names = levels, [link.name for link in links]
        self._links, self._notes = links, dict(notes or {})
        self._buffer = empty_drafts(slots, max((link.drafter.most_nodes for link in links), default=0))
        self._authors = np.zeros(0, np.int32)

    def notes(self) -> dict[str, str]:
        """What `auto` has chosen so far, and why."""
        return self._notes | {link.name: link.rival.note() for link in self._links if link.rival}

    def pauses(self) -> Counter[str]:
        return sum((Counter({link.name: link.pausing.pauses}) for link in self._links if link.pausing), Counter())

    def begin(self, history: History, slots: np.ndarray) -> None:
        for link in self._links:
            link.drafter.begin(history, slots)

    def draft(
        self, history: History, slots: np.ndarray, depths: np.ndarray, terms: DraftPrices
    ) -> tuple[Drafts, np.ndarray]:
        """The drafts, valid until the next call, and for each row the index of the strategy that made its own."""
        drafts = Drafts(*(array[: len(slots)] for array in self._buffer))
        drafts.counts[:] = 0
        self._authors = authors = np.zeros(len(slots), np.int32)
        for index, link in enumerate(self._links):
            if index and not link.rival:
                if terms.token_price:  # a draft that the budget would drop whole is as good as empty
                    drafts.counts[gains_of(drafts, terms) <= 0] = 0
                depths = depths * (drafts.counts == 0)
            own = np.zeros_like(depths) if link.pausing and link.pausing.is_paused else depths
            if link.rival:
                authors[link.rival.compete(history, slots, own, terms, drafts)] = index
            else:
                authors[own > 0] = index
                link.drafter.draft(history, slots, own, terms, drafts)
        return drafts, authors

    def observe(self, history: History, slots: np.ndarray, added: np.ndarray, target: Pass | None) -> None:
        """The drafts have been cut, in place, to what was verified."""
        for index, link in enumerate(self._links):
            link.drafter.observe(history, slots, added, target)
            if link.pausing:
                sent = self._buffer.counts[: len(slots)] * (self._authors == index)
                link.pausing.observe(int(sent.sum()), int((added - 1)[sent > 0].sum()))

    def finish(self, history: History, slots: np.ndarray) -> None:
        """These rows have ended well, so later ones may learn from them."""
        if self.levels and self._links:
            _remember(self.levels.dynamic, history, slots)


@hot
def _remember(dynamic: Dynamic, history: History, slots: np.ndarray) -> None:
    for slot in slots:
        tokens = history.tokens[slot, : history.lengths[slot]]
        add_row(dynamic, tokens, history.source_starts[slot], history.prompt_lengths[slot])
