"""The verify half of speculative decoding: which draft tokens are accepted.

The target has drawn a token at each row's last known token (the root) and at every node of its draft tree, just as it
would without drafts. A draft token is accepted if it equals the token drawn at its parent. So a row gains its accepted
tokens and one more, and its text is that of plain decoding at any temperature, with no need for rejection sampling.
"""

from typing import NamedTuple

import numpy as np
import torch

from ..compiling import hot, kernel
from ..drafting.protocol import CommittedTokens, Drafts, History
from ..model.step import runs
from ..model.transfer import to_index
from .batch import ACCEPTED, DRAFTED, RowCounters
from .planning import Plan
from .scheduler import Schedule


class AcceptedPaths(NamedTuple):
    """For each row, the samples whose tokens it gains, from its root down. All but the last drew a draft token."""

    counts: np.ndarray  # [rows] the stopping criteria lower it where a row finishes within its path
    uncut_counts: np.ndarray  # [rows] the counts before that
    samples: np.ndarray  # [samples]; a row's begin at its `sample_starts`


def verify(plan: Plan, drawn: np.ndarray, history: History) -> AcceptedPaths:
    """Find each row's accepted path, and write its tokens past the row's length. `commit` adds them to the row."""
    step = plan.step
    return AcceptedPaths(
        *_walk_trees(step.tokens, step.subtree_ends, step.sampled, plan.sample_starts, plan.slots, drawn, history)
    )


@kernel
def _walk_trees(
    tokens: np.ndarray,
    subtree_ends: np.ndarray,
    sampled: np.ndarray,
    sample_starts: np.ndarray,
    slots: np.ndarray,
    drawn: np.ndarray,
    history: History,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    counts = np.zeros(len(slots), np.int32)
    path = np.empty(len(sampled), np.int32)
    for row, slot in enumerate(slots):
        first = sample = sample_starts[row]
        while sample < sample_starts[row + 1]:
            # The token drawn here is the row's next one, whatever was drafted.
            path[first + counts[row]] = sample
            history.tokens[slot, history.lengths[slot] + counts[row]] = drawn[sample]
            counts[row] += 1

            # If a child is that token, it is accepted, and the token drawn at the child is valid too.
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
    slots: np.ndarray,
    chunks: np.ndarray,
    sample_starts: np.ndarray,
    paths: AcceptedPaths,
    drafts: Drafts,
    strategy_ids: np.ndarray,
    history: History,
    computed: np.ndarray,
    counters: RowCounters,
    now: float,
) -> None:
    """Lengthen each row by its path. Rejected tokens need no rollback: the next step writes over their KV entries."""
    for row, slot in enumerate(slots):
        counters.prefill_tokens[slot] += max(0, min(chunks[row], history.prompt_lengths[slot] - computed[slot]))
        computed[slot] += chunks[row]
        if not paths.counts[row]:
            continue
        history.lengths[slot] += paths.counts[row]
        if not counters.steps[slot]:
            counters.first_token_at[slot] = now
        counters.steps[slot] += 1
        for node in range(drafts.counts[row]):
            # A row that finished within a right draft has not rejected the rest of it.
            if paths.counts[row] == paths.uncut_counts[row] or drafts.depths[row, node] < paths.counts[row]:
                _count(counters, slot, strategy_ids[row], drafts.levels[row, node], DRAFTED)
        for depth in range(1, paths.counts[row]):
            node = paths.samples[sample_starts[row] + depth] - sample_starts[row] - 1
            _count(counters, slot, strategy_ids[row], drafts.levels[row, node], ACCEPTED)
            # Only a tree's first branch lies where it belongs in the KV cache. The next step computes others again.
            if node == depth - 1:
                computed[slot] += 1


@hot
def _count(counters: RowCounters, slot: int, strategy_id: int, level: int, column: int) -> None:
    counters.by_strategy[slot, strategy_id, column] += 1
    if level >= 0:
        counters.by_level[slot, level, column] += 1


class VerifiedPass(NamedTuple):
    """The `TargetPass` that strategies are shown. It computes nothing unless they ask."""

    schedule: Schedule
    plan: Plan
    paths: AcceptedPaths
    logits: torch.Tensor

    def committed(self) -> CommittedTokens:
        step = self.plan.step
        accepted = np.maximum(self.paths.counts - 1, 0)
        counts = self.schedule.chunks + accepted
        indices = runs(step.row_starts[:-1], counts)
        # The accepted tokens follow each row's chunk, but may lie on any branch of its tree.
        samples = self.paths.samples[runs(self.plan.sample_starts[:-1] + 1, accepted)]
        indices[runs(np.cumsum(counts) - accepted, accepted)] = step.sampled[samples]
        return CommittedTokens(counts, step.row_cached, indices, step.row_pages, self.schedule.copies)

    def top_tokens(self, count: int) -> np.ndarray:
        samples = self.paths.samples[runs(self.plan.sample_starts[:-1], self.paths.counts)]
        return self.logits[to_index(samples, self.logits.device)].topk(count).indices.cpu().numpy()
