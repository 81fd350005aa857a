"""Repetition and presence penalties, which see a draft's own earlier tokens."""

from functools import partial

import numba
import numpy as np
import torch

from ..drafting.protocol import History
from ..model.transfer import to_index
from .planning import Plan

_IN_PROMPT, _IN_OUTPUT = 1, 2


class Penalties:
    """Repetition counts the prompt and the output, as in transformers; presence counts the output alone."""

    def __init__(self, repetition: float, presence: float, slots: int, vocabulary: int, device: torch.device) -> None:
        self._repetition, self._presence = repetition, presence
        self._index = partial(to_index, device=device)
        self._seen = torch.zeros((slots, vocabulary), dtype=torch.uint8, device=device)
        self._marks = torch.arange(
            3, dtype=torch.uint8, device=device
        )  # a Python number would be copied and waited for
        self._noted = np.zeros(slots, np.int32)  # tokens of each row that `_seen` knows

    def begin(self, slots: np.ndarray) -> None:
        self._seen.index_fill_(0, self._index(slots), 0)
        self._noted[slots] = 0

    def seen_by(self, plan: Plan, history: History) -> torch.Tensor:
        """[samples, vocabulary] marks of where each token has stood."""
        step = plan.step
        ancestors = _draft_ancestors(step.tokens, step.subtree_ends, step.sampled, plan.sample_starts)
        return self._seen_with(history, plan.slots, plan.sample_slots, ancestors)

    def seen_after(self, history: History, slots: np.ndarray, paths: np.ndarray) -> torch.Tensor:
        """The same, after the draft tokens `paths` [samples, depth]."""
        return self._seen_with(history, np.unique(slots), slots, np.stack([np.indices(paths.shape)[0], paths]))

    def _seen_with(self, history: History, rows: np.ndarray, slots: np.ndarray, drafted: np.ndarray) -> torch.Tensor:
        for mark, ends in (_IN_PROMPT, history.prompt_lengths), (_IN_OUTPUT, history.lengths):
            own, tokens = self._index(_tokens_between(history.tokens, rows, self._noted, ends))
            self._seen[own, tokens] = self._marks[mark]
            self._noted[rows] = np.maximum(self._noted, ends)[rows]
        seen, (samples, tokens) = self._seen[self._index(slots)], self._index(drafted)
        seen[samples, tokens] = self._marks[_IN_OUTPUT]
        return seen

    def apply(self, logits: torch.Tensor, seen: torch.Tensor) -> torch.Tensor:
        logits, seen = logits.float(), seen[:, : logits.shape[1]]
        if self._repetition != 1:
            penalised = torch.where(logits < 0, logits * self._repetition, logits / self._repetition)
            logits = logits.where(seen == 0, penalised)
        return logits - self._presence * (seen == _IN_OUTPUT) if self._presence else logits


@numba.njit(cache=True)
def _tokens_between(tokens: np.ndarray, slots: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """[2, n]: slots and their tokens."""
    pairs, count = np.empty((2, np.maximum(ends[slots] - starts[slots], 0).sum()), np.int64), 0
    for slot in slots:
        for at in range(starts[slot], ends[slot]):
            pairs[0, count], pairs[1, count] = slot, tokens[slot, at]
            count += 1
    return pairs


@numba.njit(cache=True)
def _draft_ancestors(
    tokens: np.ndarray, subtree_ends: np.ndarray, sampled: np.ndarray, sample_starts: np.ndarray
) -> np.ndarray:
    """[2, n]: samples, and the draft tokens that lead to them."""
    pairs, count = np.empty((2, (subtree_ends[sampled] - sampled).sum()), np.int64), 0
    for row in range(len(sample_starts) - 1):
        for sample in range(sample_starts[row] + 1, sample_starts[row + 1]):
            node = sampled[sample]
            for below in range(subtree_ends[node] - node):
                pairs[0, count], pairs[1, count] = sample + below, tokens[node]
                count += 1
    return pairs[:, :count]
