"""Gives `accept_probs` to the strategies that have none of their own, from how often each kind of guess was right.

A strategy writes its guesses here, each with a kind that sums up the evidence for it. They are scored against what the
row then writes, whether or not they were verified, so a strategy that the budget has dropped can recover at no cost.
"""

from typing import NamedTuple

import numpy as np

from ...compiling import hot
from ..protocol import CONTEXT, Drafts, History

_PRIOR_TRIALS = 3
_MAX_TRIALS = 512  # beyond this, a hit rate is a moving average
_COPY_KIND_BY_DEPTH = np.array([0, 1, 2, 3, 3, 4, 4, 4, 4, 5])
COPY_PRIORS = (0.7, 0.85, 0.9, 0.92, 0.94, 0.95)  # by kind: a copy that has been right so far mostly stays right


class Guesses(NamedTuple):
    """A tree for each slot, in depth-first order, and the hit rate of each kind."""

    counts: np.ndarray  # [slots]
    tokens: np.ndarray  # [slots, nodes]
    depths: np.ndarray  # [slots, nodes]
    kinds: np.ndarray  # [slots, nodes]
    levels: np.ndarray  # [slots, nodes]
    right_depths: np.ndarray  # [slots] once scored: the depth to which a branch was right
    hit_rates: np.ndarray  # [kinds]
    trials: np.ndarray  # [kinds]
    path_probs: np.ndarray  # [nodes + 1] scratch space for the `accept_probs` along one branch


def new_guesses(slots: int, nodes: int, priors: np.ndarray | tuple[float, ...], level: int = CONTEXT) -> Guesses:
    """The depths and kinds start as those of a linear copy, so a strategy that copies only writes tokens."""
    depths = np.tile(np.arange(1, nodes + 1, dtype=np.int32), (slots, 1))
    return Guesses(
        counts=np.zeros(slots, np.int32),
        tokens=np.zeros((slots, nodes), np.int32),
        depths=depths,
        kinds=_COPY_KIND_BY_DEPTH[np.minimum(depths, len(_COPY_KIND_BY_DEPTH)) - 1].astype(np.int32),
        levels=np.full((slots, nodes), level, np.int8),
        right_depths=np.zeros(slots, np.int32),
        hit_rates=np.array(priors, np.float64),
        trials=np.full(len(priors), _PRIOR_TRIALS, np.int64),
        path_probs=np.ones(nodes + 1),
    )


@hot
def copy_guess(guesses: Guesses, slot: int, tokens: np.ndarray) -> None:
    guesses.counts[slot] = min(len(tokens), guesses.tokens.shape[1])
    for at in range(guesses.counts[slot]):
        guesses.tokens[slot, at] = tokens[at]


@hot
def write_drafts(guesses: Guesses, slots: np.ndarray, depths: np.ndarray, n_min: int, drafts: Drafts) -> None:
    """Turn the guesses into drafts for the rows that were asked, and forget the older guesses of the others."""
    path_probs = guesses.path_probs
    for row, slot in enumerate(slots):
        if not depths[row]:
            guesses.counts[slot] = 0
            continue
        count = 0
        if guesses.counts[slot] >= n_min:
            for node in range(guesses.counts[slot]):
                depth = guesses.depths[slot, node]
                if depth <= depths[row]:
                    path_probs[depth] = path_probs[depth - 1] * guesses.hit_rates[guesses.kinds[slot, node]]
                    drafts.tokens[row, count] = guesses.tokens[slot, node]
                    drafts.depths[row, count] = depth
                    drafts.accept_probs[row, count] = path_probs[depth]
                    drafts.levels[row, count] = guesses.levels[slot, node]
                    count += 1
        drafts.counts[row] = count


@hot
def score(guesses: Guesses, history: History, slots: np.ndarray, added: np.ndarray) -> None:
    """Compare the guesses with the tokens that the rows have added. A node counts only if its ancestors were right."""
    for row, slot in enumerate(slots):
        first = history.lengths[slot] - added[row]
        right_ancestors = 0
        deepest = 0
        for node in range(guesses.counts[slot]):
            depth = guesses.depths[slot, node]
            kind = guesses.kinds[slot, node]
            right_ancestors = min(right_ancestors, depth - 1)
            if right_ancestors == depth - 1 and depth <= added[row]:
                hit = guesses.tokens[slot, node] == history.tokens[slot, first + right_ancestors]
                guesses.trials[kind] = min(guesses.trials[kind] + 1, _MAX_TRIALS)
                guesses.hit_rates[kind] += (hit - guesses.hit_rates[kind]) / guesses.trials[kind]
                right_ancestors += hit
                deepest = max(deepest, right_ancestors)
        guesses.right_depths[slot] = deepest


def went_wrong(guesses: Guesses, slots: np.ndarray, added: np.ndarray) -> np.ndarray:
    """[rows] whether a scored linear guess had a wrong token. One that the budget only cut short had none."""
    return guesses.right_depths[slots] < np.minimum(added, guesses.counts[slots])
