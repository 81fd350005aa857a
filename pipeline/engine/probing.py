"""First measurements of step time against token count, before any row has run."""

import time

import numpy as np

from ..model.runner import Runner
from ..model.step import chain_step
from .cost import StepCost, load_of
from .sampling import greedy


def probe_cost(runner: Runner, most_tokens: int, max_context: int) -> StepCost:
    """Double the tokens until arithmetic dominates. This writes over the KV cache."""
    cost, fastest = StepCost(), np.inf
    row_tokens, tokens = min(8, max_context), 1
    while tokens <= most_tokens:
        rows = [[0] * min(tokens, row_tokens)] * max(1, tokens // row_tokens)
        step = chain_step(rows, [0] * len(rows), np.arange(len(rows))[:, None] % runner.pages)
        times = []
        for _ in range(2):  # the first pass of a size may allocate or compile
            started = time.perf_counter()
            greedy(runner.forward(step))
            times.append(time.perf_counter() - started)
        cost.add_probe(load_of(step.row_cached, np.diff(step.row_starts), len(step.sampled)), min(times))
        fastest = min(fastest, *times)
        if min(times) > 3 * fastest:
            break
        tokens *= 2
    return cost
