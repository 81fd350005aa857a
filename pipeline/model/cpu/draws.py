"""Draws tokens on a CPU, as `model/draws.py` defines it. It sorts only the tokens that may be above the cutoff."""

import numba
import numpy as np
import torch

from ...compiling import kernel
from ...config.sections import Sampling
from ..draws import BLOCK, LANE_STEP, MIN_TEMPERATURE
from .simd import FAST_MATH, exp

_NEGLIGIBLE = 2.0**-48  # of the best token's weight. A lighter token wins no race, and moves no cutoff


def draw_tokens(logits: torch.Tensor, settings: Sampling, states: torch.Tensor, max_sorted: int | None) -> torch.Tensor:
    """It decides every row, however wide its nucleus."""
    scores = logits.float().contiguous().numpy()
    scale = np.float32(1 / max(settings.temperature, MIN_TEMPERATURE))
    top_k = settings.top_k if settings.top_k < scores.shape[1] else 0
    tokens = _draw_rows(scores, scores.max(-1), scale, top_k, float(settings.top_p), states.numpy().view(np.uint64))
    return torch.from_numpy(tokens)


@kernel(parallel=True, nogil=True, error_model="numpy")
def _draw_rows(
    logits: np.ndarray, best: np.ndarray, scale: np.float32, top_k: int, top_p: float, states: np.ndarray
) -> np.ndarray:
    tokens = np.empty(len(logits), np.int64)
    for row in numba.prange(len(logits)):
        if np.isfinite(best[row]):
            weights = _weights(logits[row], best[row], scale)
            tokens[row] = _race(weights, _cutoff(weights, top_k, top_p), _mix(states[row]))
        else:
            tokens[row] = -1
    return tokens


@kernel(fastmath={"contract"})  # no more than that, so that equal logits get equal weights
def _weights(logits: np.ndarray, best: np.float32, scale: np.float32) -> np.ndarray:
    weights = np.empty(len(logits), np.float32)
    for token in range(len(logits)):
        weights[token] = exp((logits[token] - best) * scale)
    return weights


@kernel
def _cutoff(weights: np.ndarray, top_k: int, top_p: float) -> np.float32:
    """The least weight that stays in."""
    cutoff = np.float32(0)
    if top_k:
        cutoff = _least_needed(weights, float(top_k), True)
    if top_p < 1:
        cutoff = max(cutoff, _least_needed(weights, top_p * _total(weights, cutoff, False), False))
    return cutoff


@kernel
def _least_needed(weights: np.ndarray, needed: float, counts: bool) -> np.float32:
    """Take the heaviest tokens until their weights, or their `counts`, add up to `needed`. Returns the last weight."""
    floor = np.float32(1)
    while floor > _NEGLIGIBLE and _total(weights, floor, counts) < needed:
        floor *= np.float32(1 / 8)
    if floor == 1:  # the best token is enough, as it mostly is where a model copies
        return floor
    heaviest = np.empty(len(weights), np.float32)
    found = 0
    for weight in weights:
        if weight >= floor:
            heaviest[found] = weight
            found += 1
    heaviest[:found].sort()
    for at in range(found - 1, 0, -1):
        needed -= 1.0 if counts else heaviest[at]
        if needed <= 0:
            return heaviest[at]
    return heaviest[0]


@kernel(fastmath=FAST_MATH)
def _total(weights: np.ndarray, floor: np.float32, counts: bool) -> float:
    """The sum of the weights from `floor` up, or their number. Block by block, or small weights would round away."""
    total = 0.0
    for start in range(0, len(weights), 4 * BLOCK):
        block = weights[start : start + 4 * BLOCK]
        subtotal = np.float32(0)
        for at in range(len(block)):
            share = np.float32(1) if counts else block[at]
            subtotal += share if block[at] >= floor else np.float32(0)
        total += float(subtotal)
    return total


@kernel(error_model="numpy")
def _race(weights: np.ndarray, cutoff: np.float32, seed: np.uint64) -> int:
    fastest = 0.0
    first_token = 0
    for start in range(0, len(weights), BLOCK):
        weight = _total(weights[start : start + BLOCK], cutoff, False)
        speed = weight / _wait(seed, BLOCK + start // BLOCK) if weight else 0.0
        if speed > fastest:
            fastest = speed
            first_token = start

    fastest = 0.0
    winner = 0
    for lane, weight in enumerate(weights[first_token : first_token + BLOCK]):
        speed = weight / _wait(seed, lane) if weight >= cutoff else 0.0
        if speed > fastest:
            fastest = speed
            winner = lane
    return first_token + winner


@kernel
def _wait(seed: np.uint64, lane: int) -> float:
    bits = _mix(seed + np.uint64(lane + 1) * np.uint64(LANE_STEP)) & np.uint64(2**23 - 1)
    return -np.log((bits + 0.5) / 2**23)


@kernel
def _mix(value: np.uint64) -> np.uint64:
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))
