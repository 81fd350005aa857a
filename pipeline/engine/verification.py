"""What strategies may ask about the pass that has just been verified. Nothing is computed unless they do."""

from typing import NamedTuple

import numba
import numpy as np
import torch

from ..compiling import hot
from ..drafting.protocol import Drafts, History, Kept
from ..model.step import runs
from ..model.transfer import to_index
from .batch import Tally
from .planning import Plan


class Paths(NamedTuple):
    """For each row, the samples that it follows from its root. All but the last matched a draft node."""

    counts: np.ndarray  # [rows] lowered where a row ends within its path
    matched: np.ndarray  # [rows] the counts before that
    samples: np.ndarray  # [samples]; a row's begin at its `sample_starts`


def verify(plan: Plan, drawn: np.ndarray, history: History) -> Paths:
    """Follow each row's tree, and write the path's tokens past the row's end. `commit` makes them count."""
    step = plan.step
    return Paths(*_follow(step.tokens, step.subtree_ends, step.sampled, plan.sample_starts, plan.slots, drawn, history))


@numba.njit(cache=True)
def _follow(
    tokens: np.ndarray, subtree_ends: np.ndarray, sampled: np.ndarray, sample_starts: np.ndarray, slots: np.ndarray,
    drawn: np.ndarray, history: History,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:  # fmt: skip
    counts, path = np.zeros(len(slots), np.int32), np.empty(len(sampled), np.int32)
    for row, slot in enumerate(slots):
        first = sample = sample_starts[row]
        while sample < sample_starts[row + 1]:
            path[first + counts[row]] = sample
            history.tokens[slot, history.lengths[slot] + counts[row]] = drawn[sample]
            counts[row] += 1
            node = sampled[sample]
            child = node + 1
            while child < subtree_ends[node] and tokens[child] != drawn[sample]:
                child = subtree_ends[child]
            if child == subtree_ends[node]:
                break
            sample += child - node
    return counts, counts.copy(), path


@hot
def commit(
    slots: np.ndarray, chunks: np.ndarray, sample_starts: np.ndarray, paths: Paths, drafts: Drafts, authors: np.ndarray,
    history: History, computed: np.ndarray, tally: Tally, now: float,
) -> None:  # fmt: skip
    """Lengthen each row by its path. Rejected nodes need no undoing: the next step writes over them."""
    for row, slot in enumerate(slots):
        computed[slot] += chunks[row]
        if not paths.counts[row]:
            continue
        history.lengths[slot] += paths.counts[row]
        if not tally.steps[slot]:
            tally.first_token_at[slot] = now
        tally.steps[slot] += 1
        for node in range(drafts.counts[row]):
            # A row that ended within a right draft has not rejected the rest of it.
            if paths.counts[row] == paths.matched[row] or drafts.depths[row, node] < paths.counts[row]:
                _count(tally, slot, authors[row], drafts.levels[row, node], 0)
        for depth in range(1, paths.counts[row]):
            node = paths.samples[sample_starts[row] + depth] - sample_starts[row] - 1
            _count(tally, slot, authors[row], drafts.levels[row, node], 1)
            # Only a tree's first branch lies in its right places; the next step computes the others again.
            computed[slot] += node == depth - 1


@hot
def _count(tally: Tally, slot: int, strategy: int, level: int, column: int) -> None:
    tally.by_strategy[slot, strategy, column] += 1
    if level >= 0:
        tally.by_level[slot, level, column] += 1


class Outcome(NamedTuple):
    plan: Plan
    chunks: np.ndarray
    paths: Paths
    logits: torch.Tensor

    def kept(self) -> Kept:
        step, accepted = self.plan.step, np.maximum(self.paths.counts - 1, 0)
        counts = self.chunks + accepted
        indices = runs(step.row_starts[:-1], counts)
        nodes = self.paths.samples[runs(self.plan.sample_starts[:-1] + 1, accepted)]
        indices[runs(np.cumsum(counts) - accepted, accepted)] = step.sampled[nodes]
        return Kept(counts, step.row_cached, indices)

    def top_tokens(self, count: int) -> np.ndarray:
        samples = self.paths.samples[runs(self.plan.sample_starts[:-1], self.paths.counts)]
        return self.logits[to_index(samples, self.logits.device)].topk(count).indices.cpu().numpy()
