"""What strategies may ask about the pass that has just been verified. Nothing is computed unless they do."""

from typing import NamedTuple

import numpy as np
import torch

from ..drafting.protocol import Kept
from ..model.step import runs
from ..model.transfer import to_index
from .planning import Plan
from .verification import Paths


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
