"""How a strategy would have done on outputs that are known, without the model."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..ngram.passages import KnownRow
from .protocol import LEVELS, DraftPrices, Drafts, History
from .stack import Chain

LEAST_CHANCE = 0.25  # about what pays in a small batch


class Replayed(NamedTuple):
    tokens: int
    steps: int
    drafted: dict[str, int]  # by level
    accepted: dict[str, int]

    @property
    def tokens_per_step(self) -> float:
        return self.tokens / self.steps


def replay(chain: Chain, rows: Sequence[KnownRow], least_chance: float) -> Replayed:
    """One row at a time, verifying each draft token whose chance is at least `least_chance`."""
    slot, steps, terms = np.zeros(1, np.int32), 0, DraftPrices(floor=least_chance)
    drafted, accepted = np.zeros((2, len(LEVELS) + 1), np.int64)
    for prompt, source_start, output in rows:
        tokens = np.concatenate([prompt, output], dtype=np.int32)
        history = History(tokens[None].copy(), *np.array([[len(prompt)], [len(prompt)], [source_start]], np.int32))
        chain.begin(history, slot)
        while (length := int(history.lengths[0])) < len(tokens):
            drafts, _ = chain.draft(history, slot, np.array([len(tokens) - length - 1], np.int32), terms)
            added = 1 + _verify(drafts, tokens[length:], least_chance, drafted, accepted)
            history.tokens[0, length : length + added] = tokens[length : length + added]
            history.lengths[0] += added
            chain.observe(history, slot, np.array([added], np.int32), None)
            steps += 1
        chain.finish(history, slot)
    by_level = (dict(zip(LEVELS, counts.tolist(), strict=False)) for counts in (drafted, accepted))
    return Replayed(sum(len(row.output) for row in rows), steps, *by_level)


def _verify(drafts: Drafts, truth: np.ndarray, least_chance: float, drafted: np.ndarray, accepted: np.ndarray) -> int:
    """The length of the accepted path."""
    path = right_depth = 0  # `right_depth` of the current node's ancestors are right
    for token, depth, chance, level in zip(
        *(array[0, : drafts.counts[0]].tolist() for array in drafts[1:]), strict=True
    ):
        right_depth = min(right_depth, depth - 1)
        if chance >= least_chance * 0.9999:
            drafted[level] += 1
            if right_depth == depth - 1 == path and token == truth[depth - 1]:
                path = right_depth = depth
                accepted[level] += 1
    return path
