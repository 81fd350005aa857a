"""Predicts a step's time from its size, for the draft budget and for estimates of what was saved.

It is fitted to probes first, and then to every step.
"""

import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..compiling import kernel
from ..model.runner import ModelRunner
from ..model.step import chain_step, pages_for
from .sampling import greedy

# A device is bound by memory up to some token count and by arithmetic beyond it, so the slope may rise at each knot.
_KNOTS = (0, 4, 16, 64, 256, 1024)
_CONSTANT, _SAMPLES, _CONTEXT, _PAIRS, _FIRST_KNOT = range(5)  # the features
_FEATURES = _FIRST_KNOT + len(_KNOTS)
_DECAY = 0.99  # of the earlier steps' weight, in each step
_OUTLIER = 1.5  # a step that takes longer than this times its prediction was disturbed
# The probe that measures reading the KV cache.
_READING_ROWS = 8
_READING_CONTEXT = 512


class StepSize(NamedTuple):
    tokens: int
    samples: int
    context: int  # cached tokens read: the rows' lengths, summed
    pairs: int  # of a query and a key


def step_size(cached: np.ndarray, counts: np.ndarray, samples: int) -> StepSize:
    """The size of a step whose rows each add `counts` tokens to their `cached` ones."""
    lengths = cached.astype(np.int64) + counts
    return StepSize(int(counts.sum()), samples, int(lengths.sum()), int(lengths @ counts))


class StepCost:
    """Least squares on relative error, with no negative weight, so that more work never looks cheaper.

    With CUDA graphs, a step takes as long as the first of `graph_sizes` (tokens and samples) that it fits.
    """

    def __init__(self, graph_sizes: Sequence[tuple[int, int]] = ()) -> None:
        self._graph_sizes = np.array(graph_sizes, np.int64).reshape(-1, 2)
        self._weights = np.zeros(_FEATURES)
        # Normal equations [features, features + 1]. The probes' never decay, since a job may not visit their sizes.
        self._probes = np.zeros((_FEATURES, _FEATURES + 1))
        self._recent = np.zeros((_FEATURES, _FEATURES + 1))

    def add_probe(self, size: StepSize, seconds: float) -> None:
        _fit(self._probes, self._recent, self._weights, self._padded_features(size), seconds, 1.0, 1.0, 2000)

    def add_step(self, size: StepSize, seconds: float) -> None:
        features = self._padded_features(size)
        expected = float(features @ self._weights)
        if expected:
            seconds = min(seconds, _OUTLIER * expected)
        _fit(self._recent, self._probes, self._weights, features, seconds, _DECAY, 0.5, 20)

    def with_extra(self, size: StepSize, extra: np.ndarray, length: float) -> np.ndarray:
        """The seconds of a step of `size` plus each number of `extra` draft tokens, in rows of about `length`."""
        return _with_extra(self._weights, self._graph_sizes, *size, extra, length)

    def unpadded_with_extra(self, size: StepSize, extra: np.ndarray, length: float) -> np.ndarray:
        """The same as if each size had a graph of its own, which gives a token's price on average."""
        return _with_extra(self._weights, self._graph_sizes[:0], *size, extra, length)

    def filled(self, size: StepSize, extra: np.ndarray) -> np.ndarray:
        """Each number of `extra` draft tokens, raised to the most that fit the same graph."""
        return _filled(self._graph_sizes, size.tokens, size.samples, extra)

    def overhead(self, size: StepSize) -> float:
        """The part of a step's time that more tokens would share: reading the weights and the KV cache."""
        arithmetic = self._slope(size.tokens) * size.tokens
        return max(0.0, float(_features(size.tokens, 0, size.context, 0) @ self._weights) - arithmetic)

    def saved_by_prefixes(self, tokens: np.ndarray, pass_tokens: int) -> np.ndarray:
        """The seconds that the first `tokens` of each prompt would have added to full passes."""
        return tokens * (self._slope(pass_tokens) + self._weights[_PAIRS] * tokens / 2)

    def saved_by_drafts(
        self, size: StepSize, drafted: np.ndarray, added: np.ndarray, drafting_seconds: float
    ) -> np.ndarray:
        """[rows] seconds: the steps that a row's accepted tokens have spared it, less the price of its whole draft.

        Those steps would have been smaller than this one, and so bound by memory even where this one is not.
        """
        rows = len(added)
        total = int(drafted.sum())
        without, with_drafts = self.with_extra(size, np.array([-total, 0]), size.context / rows).tolist()
        token_seconds = (with_drafts - without) / max(1, total)
        plain_step = StepSize(tokens=rows, samples=rows, context=size.context, pairs=size.context)
        step_seconds = self._padded_features(plain_step) @ self._weights / rows
        return np.maximum(added - 1, 0) * step_seconds - drafted * token_seconds - drafting_seconds / rows

    def _slope(self, tokens: int) -> float:
        """The seconds of a step's last token."""
        knot_weights = self._weights[_FIRST_KNOT:].tolist()
        return sum(weight for weight, knot in zip(knot_weights, _KNOTS, strict=True) if tokens > knot)

    def _padded_features(self, size: StepSize) -> np.ndarray:
        return _features(*_padded(self._graph_sizes, size.tokens, size.samples), size.context, size.pairs)


def probe_cost(runner: ModelRunner, max_tokens: int, max_context: int) -> StepCost:
    """Double the tokens until arithmetic dominates, and then read long rows. This writes over the KV cache."""
    cost = StepCost(runner.graph_sizes)
    fastest = np.inf
    row_tokens = min(8, max_context)
    tokens = 1
    while tokens <= max_tokens:
        rows = [[0] * min(tokens, row_tokens)] * max(1, tokens // row_tokens)
        seconds = _probe(cost, runner, rows, cached=0)
        fastest = min(fastest, seconds)
        if seconds > 3 * fastest:
            break
        tokens *= 2
    # Without this, the fit blames the first prefills' time on reading the cache, and takes drafts for nearly free.
    _probe(cost, runner, [[0]] * min(_READING_ROWS, max_tokens), cached=min(_READING_CONTEXT, max_context) - 1)
    return cost


def _probe(cost: StepCost, runner: ModelRunner, rows: list[list[int]], cached: int) -> float:
    """Time one step, add it to `cost`, and return its seconds."""
    pages = np.arange(len(rows) * pages_for(cached + len(rows[0]))).reshape(len(rows), -1) % runner.pages
    step = chain_step(rows, [cached] * len(rows), pages)
    times = []
    for _ in range(2):  # the first pass of a size may allocate or compile
        started = time.perf_counter()
        greedy(runner.forward(step))
        times.append(time.perf_counter() - started)
    cost.add_probe(step_size(step.row_cached, np.diff(step.row_starts), len(step.sampled)), min(times))
    return min(times)


@kernel
def _features(tokens: int, samples: int, context: int, pairs: float) -> np.ndarray:
    features = np.empty(_FEATURES)
    features[_CONSTANT] = 1
    features[_SAMPLES] = samples
    features[_CONTEXT] = context
    features[_PAIRS] = pairs
    for at, knot in enumerate(_KNOTS):
        features[_FIRST_KNOT + at] = max(0, tokens - knot)
    return features


@kernel
def _padded(graph_sizes: np.ndarray, tokens: int, samples: int) -> tuple[int, int]:
    for graph in range(len(graph_sizes)):
        if graph_sizes[graph, 0] >= tokens and graph_sizes[graph, 1] >= samples:
            return graph_sizes[graph, 0], graph_sizes[graph, 1]
    return tokens, samples


@kernel
def _filled(graph_sizes: np.ndarray, tokens: int, samples: int, extra: np.ndarray) -> np.ndarray:
    filled = np.empty(len(extra), np.int64)
    for at, count in enumerate(extra):
        padded_tokens, padded_samples = _padded(graph_sizes, tokens + count, samples + count)
        filled[at] = min(padded_tokens - tokens, padded_samples - samples)
    return filled


@kernel
def _with_extra(
    weights: np.ndarray,
    graph_sizes: np.ndarray,
    tokens: int,
    samples: int,
    context: int,
    pairs: int,
    extra: np.ndarray,
    length: float,
) -> np.ndarray:
    seconds = np.empty(len(extra))
    for at, count in enumerate(extra):
        padded_tokens, padded_samples = _padded(graph_sizes, tokens + count, samples + count)
        seconds[at] = (_features(padded_tokens, padded_samples, context, pairs + count * length) * weights).sum()
    return seconds


@kernel
def _fit(
    own: np.ndarray,
    other: np.ndarray,
    weights: np.ndarray,
    features: np.ndarray,
    seconds: float,
    decay: float,
    sample_weight: float,
    sweeps: int,
) -> None:
    """Add an observation to the equations `own`, and improve the solution of both sets by coordinate descent."""
    scaled = np.append(features / max(seconds, 1e-9), 1.0)
    for i in range(_FEATURES):
        for j in range(_FEATURES + 1):
            own[i, j] = decay * own[i, j] + sample_weight * scaled[i] * scaled[j]
    both = own + other
    for _ in range(sweeps):
        for i in range(_FEATURES):
            if both[i, i] > 1e-30:
                residual = both[i, _FEATURES]
                for j in range(_FEATURES):
                    residual -= both[i, j] * weights[j]
                weights[i] = max(0.0, weights[i] + residual / both[i, i])
