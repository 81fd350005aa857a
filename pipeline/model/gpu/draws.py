"""Draws tokens on a GPU, as `model/draws.py` defines it, from the top logits and one Triton kernel.

The kernel reads the logits in their own dtype, at most twice, and writes nothing but the tokens.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from ...config.sections import Sampling
from .. import draws

_BLOCK = tl.constexpr(draws.BLOCK)
_LANE_STEP = tl.constexpr(draws.LANE_STEP)
_UNDECIDED = tl.constexpr(draws.UNDECIDED)
_INFINITY = tl.constexpr(float("inf"))
_TILE_BLOCKS = tl.constexpr(32)  # of the vocabulary, in each turn of a loop

LAUNCH_OPTIONS = {"num_warps": 8}


def draw_tokens(logits: torch.Tensor, settings: Sampling, states: torch.Tensor, max_sorted: int | None) -> torch.Tensor:
    samples, vocabulary = logits.shape
    constants = draw_constants(settings, vocabulary)
    if constants["TOP_K"]:
        top = logits.topk(settings.top_k).values
    elif constants["TOP_P"]:
        top = logits.topk(min(max_sorted or vocabulary, vocabulary)).values
    else:
        top = logits.amax(-1, keepdim=True)
    tokens = torch.empty_like(states)
    draw_kernel[(samples,)](
        logits.contiguous(),
        top.contiguous(),
        states,
        tokens,
        vocabulary,
        top.shape[1],
        1 / max(settings.temperature, draws.MIN_TEMPERATURE),
        float(settings.top_p),
        **constants,
        **LAUNCH_OPTIONS,
    )
    return tokens


def draw_constants(settings: Sampling, vocabulary: int) -> dict[str, Any]:
    return {"TOP_K": 0 < settings.top_k < vocabulary, "TOP_P": settings.top_p < 1}


# Not specialised, so that the check at load runs the same code as any chunk of samples and any nucleus.
@triton.jit(do_not_specialize=["top_count"], do_not_specialize_on_alignment=["states"])
def draw_kernel(
    logits: tl.tensor,
    top: tl.tensor,  # [samples, top_count] the highest logits, descending
    states: tl.tensor,
    tokens: tl.tensor,
    vocabulary: int,
    top_count: int,
    scale: float,
    top_p: float,
    TOP_K: tl.constexpr,
    TOP_P: tl.constexpr,
) -> None:
    sample = tl.program_id(0).to(tl.int64)
    logits += sample * vocabulary
    top += sample * top_count
    best = tl.load(top).to(tl.float32)  # torch ranks NaN highest
    if (best != best) | (tl.abs(best) == _INFINITY):
        tl.store(tokens + sample, -1)
        return
    lane = tl.arange(0, _BLOCK)
    tile = tl.arange(0, _TILE_BLOCKS)[:, None] * _BLOCK + lane[None, :]

    # The least logit that stays in. Its ties stay in too, so `top` alone doesn't give the mass.
    cutoff = tl.full([], -_INFINITY, tl.float32)
    if TOP_K:
        cutoff = tl.load(top + top_count - 1).to(tl.float32)
    if TOP_P:
        masses = tl.zeros([_TILE_BLOCKS, _BLOCK], tl.float32)
        for start in range(0, vocabulary, _TILE_BLOCKS * _BLOCK):
            masses += _weights(logits, start + tile, vocabulary, best, scale, cutoff)
        before = _tokens_before(top, top_count, best, scale, top_p * tl.sum(masses))
        if not TOP_K:  # noqa: SIM102 (decided while compiling)
            if (before == top_count) & (top_count < vocabulary):
                tl.store(tokens + sample, _UNDECIDED)
                return
        cutoff = tl.load(top + tl.minimum(before, top_count - 1)).to(tl.float32)

    # A race of the blocks, and then one of the winner's tokens.
    seed = _mix(tl.load(states + sample).to(tl.uint64, bitcast=True))
    fastest = tl.zeros([_TILE_BLOCKS], tl.float32)
    leaders = tl.zeros([_TILE_BLOCKS], tl.int32)
    for start in range(0, vocabulary, _TILE_BLOCKS * _BLOCK):
        blocks = start // _BLOCK + tl.arange(0, _TILE_BLOCKS)
        weights = _weights(logits, start + tile, vocabulary, best, scale, cutoff)
        speeds = tl.sum(weights, 1) / _waits(seed, blocks + _BLOCK)
        leaders = tl.where(speeds > fastest, blocks, leaders)
        fastest = tl.maximum(speeds, fastest)
    first_token = tl.min(tl.where(fastest == tl.max(fastest), leaders, vocabulary)) * _BLOCK
    token_speeds = _weights(logits, first_token + lane, vocabulary, best, scale, cutoff) / _waits(seed, lane)
    tl.store(tokens + sample, first_token + tl.argmax(token_speeds, 0))


@triton.jit
def _weights(
    logits: tl.tensor, tokens: tl.tensor, count: int, best: tl.tensor, scale: float, cutoff: tl.tensor
) -> tl.tensor:
    scores = tl.load(logits + tokens, tokens < count, -_INFINITY).to(tl.float32)
    return tl.where(scores >= cutoff, tl.exp((scores - best) * scale), 0.0)


@triton.jit
def _tokens_before(top: tl.tensor, top_count: int, best: tl.tensor, scale: float, needed: tl.tensor) -> tl.tensor:
    """How many of the top tokens come before the one with which their weights add up to `needed`."""
    before = 0
    for start in range(0, top_count, _BLOCK):
        ranks = start + tl.arange(0, _BLOCK)
        weights = _weights(top, ranks, top_count, best, scale, -_INFINITY)
        before += tl.sum(((tl.cumsum(weights, 0) < needed) & (ranks < top_count)).to(tl.int32))
        needed -= tl.sum(weights)
    return before


@triton.jit
def _waits(seed: tl.tensor, lanes: tl.tensor) -> tl.tensor:
    bits = _mix(seed + (lanes + 1).to(tl.uint64) * _LANE_STEP) & (2**23 - 1)
    return -tl.log((bits.to(tl.float32) + 0.5) * 2.0**-23)


@triton.jit
def _mix(value: tl.tensor) -> tl.tensor:
    value = (value ^ (value >> 30)) * 0xBF58476D1CE4E5B9
    value = (value ^ (value >> 27)) * 0x94D049BB133111EB
    return value ^ (value >> 31)
