"""Chances for the strategies that have none of their own: how often each kind of guess has been right.

A strategy writes its guesses here, each with a kind that says what it rests on. They are scored against what the row
then says, whether or not they were sent, so a strategy that stopped paying can come back for free.
"""

from typing import NamedTuple

import numpy as np

from ...compiling import hot
from ..protocol import CONTEXT, Drafts, History

_PRIOR_TRIALS, _MOST_TRIALS = 3, 512
_DEPTH_KINDS = np.array([0, 1, 2, 3, 3, 4, 4, 4, 4, 5])
COPY_PRIORS = (0.7, 0.85, 0.9, 0.92, 0.94, 0.95)  # by _DEPTH_KINDS: a copy that has held so far mostly goes on


class Guesses(NamedTuple):
    """A tree for each slot, in depth-first order."""

    counts: np.ndarray  # [slots]
    tokens: np.ndarray  # [slots, nodes]
    depths: np.ndarray
    kinds: np.ndarray
    levels: np.ndarray
    right: np.ndarray  # [slots] once scored: the depth to which a branch was right
    rates: np.ndarray  # [kinds]
    trials: np.ndarray
    path: np.ndarray  # [nodes + 1] room for the chances along one branch


def new_guesses(slots: int, nodes: int, priors: np.ndarray | tuple[float, ...], level: int = CONTEXT) -> Guesses:
    """They start as chains, with the kinds of a copy."""
    depths = np.tile(np.arange(1, nodes + 1, dtype=np.int32), (slots, 1))
    return Guesses(
        counts=np.zeros(slots, np.int32),
        tokens=np.zeros((slots, nodes), np.int32),
        depths=depths,
        kinds=_DEPTH_KINDS[np.minimum(depths, len(_DEPTH_KINDS)) - 1].astype(np.int32),
        levels=np.full((slots, nodes), level, np.int8),
        right=np.zeros(slots, np.int32),
        rates=np.array(priors, np.float64),
        trials=np.full(len(priors), _PRIOR_TRIALS, np.int64),
        path=np.ones(nodes + 1),
    )


@hot
def copy_guess(guesses: Guesses, slot: int, source: np.ndarray) -> None:
    guesses.counts[slot] = min(len(source), guesses.tokens.shape[1])
    for at in range(guesses.counts[slot]):
        guesses.tokens[slot, at] = source[at]


@hot
def offer(guesses: Guesses, slots: np.ndarray, depths: np.ndarray, n_min: int, drafts: Drafts) -> None:
    """Make drafts of the guesses for the rows that were asked, and forget the others' older ones."""
    for row, slot in enumerate(slots):
        if not depths[row]:
            guesses.counts[slot] = 0
            continue
        count = 0
        for node in range(guesses.counts[slot] if guesses.counts[slot] >= n_min else 0):
            depth = guesses.depths[slot, node]
            if depth <= depths[row]:
                guesses.path[depth] = guesses.path[depth - 1] * guesses.rates[guesses.kinds[slot, node]]
                drafts.tokens[row, count], drafts.depths[row, count] = guesses.tokens[slot, node], depth
                drafts.chances[row, count], drafts.levels[row, count] = guesses.path[depth], guesses.levels[slot, node]
                count += 1
        drafts.counts[row] = count


@hot
def score(guesses: Guesses, history: History, slots: np.ndarray, added: np.ndarray) -> None:
    for row, slot in enumerate(slots):
        first, right, deepest = history.lengths[slot] - added[row], 0, 0  # `right` of a node's ancestors are
        for node in range(guesses.counts[slot]):
            depth, kind = guesses.depths[slot, node], guesses.kinds[slot, node]
            right = min(right, depth - 1)
            if right == depth - 1 and depth <= added[row]:
                hit = guesses.tokens[slot, node] == history.tokens[slot, first + right]
                guesses.trials[kind] = min(guesses.trials[kind] + 1, _MOST_TRIALS)
                guesses.rates[kind] += (hit - guesses.rates[kind]) / guesses.trials[kind]
                right += hit
                deepest = max(deepest, right)
        guesses.right[slot] = deepest


def went_wrong(guesses: Guesses, slots: np.ndarray, added: np.ndarray) -> np.ndarray:
    """[rows] of scored chains. One that was right as far as the row has got may only have been cut short."""
    return guesses.right[slots] < np.minimum(added, guesses.counts[slots])
