"""First measurements of step time against token count, before any row has run."""

import time
from typing import NamedTuple

import numba
import numpy as np

from ..model.runner import ModelRunner
from ..model.step import chain_step, pages_for
from .sampling import greedy

# A device is bound by memory up to some token count and by arithmetic beyond it, so the slope may rise at each knot.
_KNOTS = (0, 4, 16, 64, 256, 1024)
_FEATURES = len(_KNOTS) + 4
_FORGETTING = 0.99
_OUTLIER = 1.5  # a slower step than this was disturbed


class Load(NamedTuple):
    """The size of a step."""

    tokens: int
    samples: int
    context: int  # cached tokens read: the rows' lengths, summed
    pairs: int  # of a query and a key


def load_of(cached: np.ndarray, counts: np.ndarray, samples: int) -> Load:
    """The load of rows that each add `counts` tokens to their `cached` ones."""
    lengths = cached.astype(np.int64) + counts
    return Load(int(counts.sum()), samples, int(lengths.sum()), int(lengths @ counts))


class StepCost:
    """Least squares on relative error, with no negative weight, so that more work never looks cheaper."""

    def __init__(self) -> None:
        self._weights = np.zeros(_FEATURES)
        # Normal equations [features, features + 1]. The probes' never fade: a job may not visit their sizes.
        self._probes = np.zeros((_FEATURES, _FEATURES + 1))
        self._recent = np.zeros((_FEATURES, _FEATURES + 1))

    def add_probe(self, load: Load, seconds: float) -> None:
        _learn(self._probes, self._recent, self._weights, _features(*load), seconds, 1.0, 1.0, 2000)

    def add_step(self, load: Load, seconds: float) -> None:
        features = _features(*load)
        expected = float(features @ self._weights)
        seconds = min(seconds, _OUTLIER * expected) if expected else seconds
        _learn(self._recent, self._probes, self._weights, features, seconds, _FORGETTING, 0.5, 20)

    def with_extra(self, load: Load, extra: np.ndarray, length: float) -> np.ndarray:
        """Seconds for `load` with each number of `extra` sampled tokens, in rows of about `length`."""
        return _with_extra(self._weights, *load, extra, length)

    def overhead(self, load: Load) -> float:
        """The part of a step's time that more tokens would share: reading the weights and the cache."""
        slope = sum(
            weight for weight, knot in zip(self._weights[4:].tolist(), _KNOTS, strict=True) if load.tokens > knot
        )
        return max(0.0, float(_features(load.tokens, 0, load.context, 0) @ self._weights) - slope * load.tokens)


@numba.njit(cache=True)
def _features(tokens: int, samples: int, context: int, pairs: float) -> np.ndarray:
    features = np.empty(_FEATURES)
    features[0], features[1], features[2], features[3] = 1, samples, context, pairs
    for at, knot in enumerate(_KNOTS):
        features[4 + at] = max(0, tokens - knot)
    return features


@numba.njit(cache=True)
def _with_extra(
    weights: np.ndarray, tokens: int, samples: int, context: int, pairs: int, extra: np.ndarray, length: float
) -> np.ndarray:
    seconds = np.empty(len(extra))
    for at, count in enumerate(extra):
        seconds[at] = (_features(tokens + count, samples + count, context, pairs + count * length) * weights).sum()
    return seconds


@numba.njit(cache=True)
def _learn(
    own: np.ndarray, other: np.ndarray, weights: np.ndarray, features: np.ndarray, seconds: float, keep: float,
    weight: float, sweeps: int,
) -> None:  # fmt: skip
    """Add an observation to the equations `own`, and improve the solution of both by coordinate descent."""
    scaled = np.append(features / max(seconds, 1e-9), 1.0)
    for i in range(_FEATURES):
        for j in range(_FEATURES + 1):
            own[i, j] = keep * own[i, j] + weight * scaled[i] * scaled[j]
    both = own + other
    for _ in range(sweeps):
        for i in range(_FEATURES):
            if both[i, i] > 1e-30:
                residual = both[i, _FEATURES]
                for j in range(_FEATURES):
                    residual -= both[i, j] * weights[j]
                weights[i] = max(0.0, weights[i] + residual / both[i, i])


_READING_ROWS, _READING_CONTEXT = 8, 512


def probe_cost(runner: ModelRunner, most_tokens: int, max_context: int) -> StepCost:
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


def _probe(cost: StepCost, runner: ModelRunner, rows: list[list[int]], cached: int) -> float:
    pages = np.arange(len(rows) * pages_for(cached + len(rows[0]))).reshape(len(rows), -1) % runner.pages
    step, times = chain_step(rows, [cached] * len(rows), pages), []
    for _ in range(2):  # the first pass of a size may allocate or compile
        started = time.perf_counter()
        greedy(runner.forward(step))
        times.append(time.perf_counter() - started)
    cost.add_probe(load_of(step.row_cached, np.diff(step.row_starts), len(step.sampled)), min(times))
    return min(times)
