"""Measures how a strategy would have done on outputs that are already known. It needs no model."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..ngram.passages import KnownRow
from .chain import Chain
from .protocol import LEVELS, DraftPrices, Drafts, History

MIN_ACCEPT_PROB = 0.25  # about where verifying a token starts to pay in a small batch


class ReplayResult(NamedTuple):
    tokens: int
    steps: int
    drafted: dict[str, int]  # by level
    accepted: dict[str, int]

    @property
    def tokens_per_step(self) -> float:
        return self.tokens / self.steps


def replay(chain: Chain, rows: Sequence[KnownRow], min_accept_prob: float) -> ReplayResult:
    """Decode the rows one at a time, verifying each draft token that is at least as likely as `min_accept_prob`."""
    slots = np.zeros(1, np.int32)
    prices = DraftPrices(min_accept_prob=min_accept_prob)
    drafted, accepted = np.zeros((2, len(LEVELS) + 1), np.int64)  # NO_LEVEL indexes the extra entry
    steps = 0
    for prompt, source_start, output in rows:
        tokens = np.concatenate([prompt, output], dtype=np.int32)
        history = History.of_one_row(tokens, len(prompt), len(prompt), source_start)
        chain.begin(history, slots)
        while (length := int(history.lengths[0])) < len(tokens):
            drafts, _ = chain.draft(history, slots, np.array([len(tokens) - length - 1], np.int32), prices)
            added = 1 + _count_accepted(drafts, tokens[length:], min_accept_prob, drafted, accepted)
            history.tokens[0, length : length + added] = tokens[length : length + added]
            history.lengths[0] += added
            chain.observe(history, slots, np.array([added], np.int32), None)
            steps += 1
        chain.finish(history, slots)
    return ReplayResult(
        tokens=sum(len(row.output) for row in rows),
        steps=steps,
        drafted=dict(zip(LEVELS, drafted.tolist(), strict=False)),
        accepted=dict(zip(LEVELS, accepted.tolist(), strict=False)),
    )


def _count_accepted(
    drafts: Drafts, truth: np.ndarray, min_accept_prob: float, drafted: np.ndarray, accepted: np.ndarray
) -> int:
    """Return the length of the first row's accepted path, and add its tokens to the counts by level."""
    path_length = 0
    right_depth = 0  # how many of the current node's ancestors are right
    columns = [array[0, : drafts.counts[0]].tolist() for array in drafts[1:]]
    for token, depth, accept_prob, level in zip(*columns, strict=True):
        right_depth = min(right_depth, depth - 1)
        if accept_prob >= min_accept_prob * 0.9999:  # it was rounded to float32
            drafted[level] += 1
            if right_depth == depth - 1 == path_length and token == truth[depth - 1]:
                path_length = right_depth = depth
                accepted[level] += 1
    return path_length
