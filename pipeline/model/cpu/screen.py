"""The output layer for greedy decoding: all logits are estimated in int8, and those that may win are then computed.

With x and w a hidden state and a token's weights, and X and W the same after rounding, an estimate is off by

    |x·w - X·W| = |X·(w - W) + (x - X)·w| <= (|x| + |x - X|) |w - W| + |x - X| |w|

by the Cauchy-Schwarz inequality. A token whose estimate plus that bound stays below another's exact logit can't win.
Both vectors are first rotated alike, which keeps their product and evens out the channels, as in `../int8.py`.
"""

from typing import Any, NamedTuple

import numba
import numpy as np
import torch
import torch.nn.functional as F

from ...compiling import hot
from ..int8 import hadamard
from ..masks import mask_array
from .layer import CpuLayer
from .linear import PanelLinear
from .products import RUN_WORDS, TILE_LANES, TILE_ROWS, byte_product
from .simd import HAS_AVX2, aligned_zeros, fused_multiply_add
from .threads import threaded

_RUN = 4 * RUN_WORDS  # channels. Each half of a run is summed in 16 bits
_ROTATION = hadamard(_RUN) / _RUN**0.5
_ZERO_POINT = 128  # makes the weights unsigned
_FLOAT_SLACK = 1e-3  # of a norm. It covers float32's own rounding, in sums of up to 16,384 products
_SCAN = 128  # tokens that are compared with the bound at once

# Numbers of rescored tokens, as shares of the vocabulary.
_MOST_RESCORED = 1 / 16  # for one sample. Beyond that, computing all of its logits is faster
_BREAK_EVEN = 1 / 128  # for the average sample. Beyond that, screening doesn't pay
_MOST_DEBT = 4  # the total beyond the break-even, at which screening pauses
_RECOVERY = _BREAK_EVEN / 10  # of that debt, for each sample of a pause


class _Limits(NamedTuple):
    value: int
    half_run_norm: int


# Two products of a value and an unsigned weight must fit 16 bits, and so must the product of two half runs' norms.
_INPUT_LIMITS = _Limits(63, 142)
_WEIGHT_LIMITS = _Limits(127, 230)


class _Sizes(NamedTuple):
    """[rows] each, of vectors that were rounded to integers."""

    scales: np.ndarray
    norms: np.ndarray
    errors: np.ndarray  # at least the norm of what the rounding changed


class _Screened(NamedTuple):
    inputs: np.ndarray  # [samples, width]
    sizes: _Sizes
    leaders: np.ndarray  # [samples] the token whose exact logit the others were compared with


def screened_output(model: Any, margin: float) -> "ScreenedOutput | None":
    """For a tuned model whose output weights are its embeddings, since rescoring reads those. None if it can't be."""
    config = model.config
    weight = model.get_input_embeddings().weight.data
    if not (
        HAS_AVX2
        and isinstance(getattr(model.base_model, "layers", [None])[0], CpuLayer)
        and not getattr(config, "final_logit_softcapping", None)
        and weight.shape[1] % _RUN == 0
    ):
        return None
    divisor = config.logits_scaling if config.model_type.startswith("granite") else 1
    return ScreenedOutput(weight, model.get_output_embeddings(), margin, divisor)


class ScreenedOutput:
    """Logits within `margin` of a sample's best equal those of `exact` to the bit. All others stay below those.

    `weight` is [vocabulary, width], and `exact` is the layer that was made from it. Both get the hidden states after
    a division by `divisor`.
    """

    def __init__(self, weight: torch.Tensor, exact: PanelLinear, margin: float, divisor: float = 1) -> None:
        self._divisor = divisor
        self._weight = weight.numpy()
        self._exact = exact
        self._margin = float(margin)
        vocabulary, width = weight.shape
        self._panels = aligned_zeros((-(-vocabulary // TILE_LANES), width // 4, TILE_LANES), np.int32)
        sizes = []
        for panels, rows in zip(torch.from_numpy(self._panels).split(8), weight.split(8 * TILE_LANES), strict=True):
            integers, own = _round(F.pad(rows, (0, 0, 0, -len(rows) % TILE_LANES)), _WEIGHT_LIMITS)
            words = _words((integers + _ZERO_POINT).to(torch.uint8))
            panels.copy_(words.unflatten(0, (-1, TILE_LANES)).transpose(1, 2))
            sizes.append(own)
        self._sizes = _Sizes(*map(np.concatenate, zip(*sizes, strict=True)))
        self._logits = np.empty((0, len(self._sizes.scales)), np.float32)  # kept, since fresh memory is slow to touch
        self._debt = 0.0
        self._last: _Screened | None = None  # None if the last call computed every logit

    def __call__(self, hidden: torch.Tensor) -> torch.Tensor:
        """[samples, width] to [samples, vocabulary], which is valid until the next call."""
        hidden = hidden / self._divisor
        if self._debt > _MOST_DEBT:
            self._debt -= _RECOVERY * len(hidden)
            self._last = None
            return self._exact(hidden)
        vocabulary = len(self._weight)
        logits, sizes = self._estimate(hidden)
        self._last = _Screened(hidden.numpy(), sizes, logits[:, :vocabulary].argmax(1))
        self._refine(logits, self._last)
        return torch.from_numpy(logits[:, :vocabulary])

    def apply_mask(self, logits: torch.Tensor, mask: np.ndarray) -> None:
        """As in `../masks.py`, for the last call's logits. The promise then holds among the allowed tokens."""
        scores = logits.numpy()
        mask_array(scores, mask)
        if self._last is None:
            return
        # Where the leader is forbidden, what it had beaten may win, and is still an estimate.
        again = np.flatnonzero(np.isneginf(scores[np.arange(len(scores)), self._last.leaders[: len(scores)]]))
        if len(again):
            own = scores[again]
            sizes = _Sizes(*(values[again] for values in self._last.sizes))
            self._refine(own, _Screened(self._last.inputs[again], sizes, own.argmax(1)))
            scores[again] = np.where(np.isneginf(scores[again]), -np.inf, own)

    def _refine(self, logits: np.ndarray, screened: _Screened) -> None:
        """Replace the estimates that may win by exact logits."""
        vocabulary = len(self._weight)
        inputs, sizes, leaders = screened
        counts = np.zeros(len(inputs), np.int64)
        most = int(_MOST_RESCORED * vocabulary)
        _rescore(logits, leaders, inputs, sizes, self._weight, self._sizes, self._margin, most, counts)
        if (unclear := counts > most).any():
            logits[unclear] = self._exact.multiply(inputs[unclear])[:, : logits.shape[1]]
        self._debt = max(0.0, self._debt + np.minimum(counts, most).sum() / vocabulary - _BREAK_EVEN * len(inputs))

    def _estimate(self, hidden: torch.Tensor) -> tuple[np.ndarray, _Sizes]:
        if len(hidden) > len(self._logits):
            self._logits = aligned_zeros((2 * len(hidden), self._logits.shape[1]), np.float32)
        logits = self._logits[: len(hidden)]
        integers, sizes = _round(hidden, _INPUT_LIMITS)
        starts = (-_ZERO_POINT * integers.sum(-1)).int().short().view(torch.int32)[..., 0]  # undo the zero point
        inputs = _words(integers.to(torch.int8)).numpy()
        _multiply(inputs, starts.numpy(), sizes.scales, self._panels, self._sizes.scales, logits)
        return logits, sizes


def _round(rows: torch.Tensor, limits: _Limits) -> tuple[torch.Tensor, _Sizes]:
    """Rotate the rows, and scale them to whole numbers within `limits`: [rows, runs, 2, _RUN / 2]."""
    rotated = (_ROTATION @ rows.unflatten(1, (_RUN, -1))).flatten(1)
    half_runs = rotated.unflatten(1, (-1, 2, _RUN // 2))
    most_norm = limits.half_run_norm - 0.51 * (_RUN // 2) ** 0.5  # rounding can add that much
    scales = torch.maximum(rotated.abs().amax(1) / limits.value, half_runs.norm(dim=-1).amax((1, 2)) / most_norm)
    scales = scales.clamp_min(1e-15)
    scaled = rotated / scales[:, None]
    integers = scaled.round()
    norms = rows.norm(dim=1)
    errors = (scaled - integers).norm(dim=1) * scales + _FLOAT_SLACK * norms
    return integers.view(half_runs.shape), _Sizes(scales.numpy(), norms.numpy(), errors.numpy())


def _words(half_runs: torch.Tensor) -> torch.Tensor:
    """Bytes as `byte_product` takes them: each word has two from either half of its run."""
    return half_runs.view(torch.int16).transpose(-1, -2).flatten(1).view(torch.int32)


@threaded()
def _multiply(
    inputs: np.ndarray,
    starts: np.ndarray,
    input_scales: np.ndarray,
    panels: np.ndarray,
    weight_scales: np.ndarray,
    output: np.ndarray,
) -> None:
    samples, words = inputs.shape
    tiles = (samples + TILE_ROWS - 1) // TILE_ROWS
    stride = (TILE_LANES + tiles - 1) // tiles  # each tile prefetches its share of the next panel
    for panel in numba.prange(len(panels)):
        column = np.int64(panel) * TILE_LANES
        for tile in range(tiles):
            first = tile * TILE_ROWS
            scales = input_scales[first:], weight_scales[column:]
            prefetch = (TILE_LANES + tile * stride) * words, stride
            own_starts = starts[first : first + TILE_ROWS]
            byte_product(output[first:, column:], inputs[first:], own_starts, panels[panel], scales, prefetch)


@threaded()
def _rescore(
    logits: np.ndarray,
    leaders: np.ndarray,
    inputs: np.ndarray,
    input_sizes: _Sizes,
    weight: np.ndarray,
    weight_sizes: _Sizes,
    margin: float,
    most: int,
    counts: np.ndarray,
) -> None:
    """Compute and count the logits that may come within `margin` of their leader's. A sample is left after `most`."""
    for sample in numba.prange(len(logits)):
        floor = np.float32(_logit(inputs[sample], weight[leaders[sample]]) - margin)
        error = input_sizes.errors[sample]
        norm = input_sizes.norms[sample] + error
        for start in range(0, len(weight), _SCAN):
            own = logits[sample, start : min(start + _SCAN, len(weight))]
            errors = weight_sizes.errors[start:]
            norms = weight_sizes.norms[start:]
            beaten = 0  # counted, since a NaN fails every comparison
            for at in range(len(own)):
                beaten += own[at] + norm * errors[at] + error * norms[at] < floor
            counts[sample] += len(own) - beaten
            if beaten < len(own) and counts[sample] <= most:
                for at in range(len(own)):
                    if not own[at] + norm * errors[at] + error * norms[at] < floor:
                        own[at] = _logit(inputs[sample], weight[start + at])


@hot
def _logit(inputs: np.ndarray, weights: np.ndarray) -> np.float32:
    """Summed in the order of a `PanelLinear`, and with the same rounding."""
    total = np.float32(0)
    for at in range(len(inputs)):
        total = fused_multiply_add(inputs[at], weights[at], total)
    return total
