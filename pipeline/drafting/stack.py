"""Strategies in order: each row gets the first draft that isn't empty."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..compiling import hot
from ..ngram.dynamic import Dynamic, add_row
from ..ngram.levels import Levels
from .protocol import Drafter, DraftPrices, Drafts, History, Pass, empty_drafts

_LEAST_DRAFTED = 32  # tokens that a verdict needs
_PAUSING_MEMORY = 128
_FIRST_REST, _LONGEST_REST = 16, 1024  # steps


class Pausing:
    def __init__(self, least_rate: float) -> None:
        self._least_rate = least_rate
        self._drafted = self._accepted = 0.0
        self._rest, self._rest_left = _FIRST_REST, 0
        self.pauses = 0

    @property
    def is_paused(self) -> bool:
        return self._rest_left > 0

    def observe(self, drafted: int, accepted: int) -> None:
        """Call it once for each step."""
        if self._rest_left:
            self._rest_left -= 1
            return
        fading = _PAUSING_MEMORY / (_PAUSING_MEMORY + drafted)
        self._drafted, self._accepted = fading * self._drafted + drafted, fading * self._accepted + accepted
        if self._drafted < _LEAST_DRAFTED:
            return
        if self._accepted >= self._least_rate * self._drafted:
            self._rest = _FIRST_REST
            return
        self._drafted = self._accepted = 0.0
        self._rest_left, self._rest = self._rest, min(2 * self._rest, _LONGEST_REST)
        self.pauses += 1


if TYPE_CHECKING:
    from .models.trees import TreeDrafter

_BINS = 20
_CHANCES = (np.arange(_BINS) + 0.5) / _BINS
# What a model is taken to do until it has been measured: hopeful enough that it is tried wherever it could pay.
_HOPED_NODES, _HOPED_PASSES = np.histogram([0.72, 0.47, 0.27], _BINS, (0, 1))[0].astype(float), 2.0
_HOPE_DRAFTS, _MEMORY = 8, 256
_RETURN_OF_HOPE = 0.002  # in each step without a draft, so that it is tried again
_TOKENS_FOR_A_DRAFT = 6  # of a row's remaining limit, for each draft that shares the cost of reading its prompt


class AutoSelector:
    def __init__(self, drafter: "TreeDrafter", slots: int) -> None:
        self._drafter, self._own = drafter, empty_drafts(slots, drafter.most_nodes)
        self._nodes, self._passes = _HOPED_NODES.copy(), _HOPED_PASSES  # of a draft, on average; nodes by chance
        self._offered = self._asked = self._won = 0
        self._gain = self._cost = 0.0  # summed over the offered rows, in output tokens

    def compete(
        self, history: History, slots: np.ndarray, depths: np.ndarray, terms: DraftPrices, drafts: Drafts
    ) -> np.ndarray:
        """Replace the drafts that the model betters, and return which."""
        standing = gains_of(drafts, terms)
        asked = self._worth_asking(history, slots, depths, terms, standing)
        own, passes = Drafts(*(array[: len(slots)] for array in self._own)), self._drafter.passes
        own.counts[:] = 0
        self._drafter.draft(history, slots, depths * asked, terms, own)
        self._learn(own, int(asked.sum()), self._drafter.passes - passes)
        won = asked & (gains_of(own, terms) > standing)
        drafts.counts[won] = own.counts[won]
        for target, source in zip(drafts[1:], own[1:], strict=True):
            target[won, : source.shape[1]] = source[won]
        self._won += int(won.sum())
        return won

    def note(self) -> str:
        steps = max(1, self._offered)
        worth = f"a draft gains about {self._gain / steps:.2f} tokens, and takes the time of {self._cost / steps:.2f}"
        if not self._asked:
            return f"not used: at best {worth}"
        return f"asked in {self._asked / steps:.0%} of the rows' steps, and better in {self._won / steps:.0%}: {worth}"

    def _worth_asking(
        self, history: History, slots: np.ndarray, depths: np.ndarray, terms: DraftPrices, standing: np.ndarray
    ) -> np.ndarray:
        drafter = self._drafter
        able = (depths > 0) & (drafter.reach(history, slots) > 0)
        gain = float(self._nodes @ np.maximum(_CHANCES - terms.token_price, 0))
        tokens = self._passes + (drafter.backlog(history, slots) - 1) / np.maximum(1, depths / _TOKENS_FOR_A_DRAFT)
        costs = terms.second_price * drafter.cost.token * tokens
        shared_cost = terms.second_price * drafter.cost.fixed * self._passes
        if count := int(able.sum()):
            self._offered += count
            self._gain, self._cost = self._gain + gain * count, self._cost + costs[able].sum() + shared_cost
        margins = np.where(able, gain - standing - costs, 0)
        return (margins > 0) & (margins[margins > 0].sum() > shared_cost)

    def _learn(self, own: Drafts, asked: int, passes: int) -> None:
        share, nodes, seen_passes = _RETURN_OF_HOPE, _HOPED_NODES, _HOPED_PASSES
        if asked:
            share = asked / (asked + min(_HOPE_DRAFTS + self._asked, _MEMORY))
            bins = np.minimum(own.chances[_is_node(own)] * _BINS, _BINS - 1).astype(np.int64)
            nodes, seen_passes = np.bincount(bins, minlength=_BINS) / asked, passes
        self._nodes += share * (nodes - self._nodes)
        self._passes += share * (seen_passes - self._passes)
        self._asked += asked


def gains_of(drafts: Drafts, terms: DraftPrices) -> np.ndarray:
    """[rows] the tokens that each draft is expected to gain, less the price of verifying it."""
    return (np.maximum(drafts.chances - terms.token_price, 0) * _is_node(drafts)).sum(1)


def _is_node(drafts: Drafts) -> np.ndarray:
    return np.arange(drafts.chances.shape[1]) < drafts.counts[:, None]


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
