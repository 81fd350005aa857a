"""First measurements of step time against token count, before any row has run."""

import time

import numpy as np

from ..model.runner import Runner
from ..model.step import chain_step, pages_for
from .cost import StepCost, load_of
from .sampling import greedy

_READING_ROWS, _READING_CONTEXT = 8, 512


def probe_cost(runner: Runner, most_tokens: int, max_context: int) -> StepCost:
    """Double the tokens until arithmetic dominates, and then read long rows. This writes over the KV cache."""
    cost, fastest = StepCost(), np.inf
    row_tokens, tokens = min(8, max_context), 1
    while tokens <= most_tokens:
        rows = [[0] * min(tokens, row_tokens)] * max(1, tokens // row_tokens)
        seconds = _probe(cost, runner, rows, cached=0)
        fastest = min(fastest, seconds)
        if seconds > 3 * fastest:
            break
        tokens *= 2
    # Without this, the fit blames the first prompts' time on reading the cache, and takes drafts for nearly free.
    _probe(cost, runner, [[0]] * min(_READING_ROWS, most_tokens), cached=min(_READING_CONTEXT, max_context) - 1)
    return cost


def _probe(cost: StepCost, runner: Runner, rows: list[list[int]], cached: int) -> float:
    pages = np.arange(len(rows) * pages_for(cached + len(rows[0]))).reshape(len(rows), -1) % runner.pages
    step, times = chain_step(rows, [cached] * len(rows), pages), []
    for _ in range(2):  # the first pass of a size may allocate or compile
        started = time.perf_counter()
        greedy(runner.forward(step))
        times.append(time.perf_counter() - started)
    cost.add_probe(load_of(step.row_cached, np.diff(step.row_starts), len(step.sampled)), min(times))
    return min(times)
