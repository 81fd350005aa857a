"""How a token is drawn from logits: the definition, in plain torch.

The draws are a stored format, since other ones would change the text of a resumed run. The fast implementations are in
`cpu/draws.py` and `gpu/draws.py`. They give the same tokens, except where rounding decides a near tie.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F

if TYPE_CHECKING:
    from ..config.sections import Sampling


BLOCK = 256  # tokens of the vocabulary, for `draw`
LANE_STEP = 0x9E3779B97F4A7C15  # between the seeds of a draw's random numbers, as in SplitMix64
MIN_TEMPERATURE = 1e-30
UNDECIDED = -2

DrawKernel = Callable[[torch.Tensor, "Sampling", torch.Tensor, int | None], torch.Tensor]


def draw_tokens(
    logits: torch.Tensor, settings: "Sampling", states: torch.Tensor, max_sorted: int | None
) -> torch.Tensor:
    """A token for each row of `logits`, decided by the row's int64 state, or -1 where the logits aren't numbers.

    A row whose nucleus is wider than `max_sorted` tokens may come back as `UNDECIDED`.
    """
    return draw(distribution(logits, settings, max_sorted), states)


def distribution(logits: torch.Tensor, settings: "Sampling", max_sorted: int | None = None) -> torch.Tensor:
    """Unnormalised weights after temperature, top-k and top-p, in transformers' order. Ties at a cutoff stay in.

    Sorting a whole vocabulary costs more than a small model. With `max_sorted`, only that many top tokens are sorted,
    and a row whose nucleus is wider comes back as zeros.
    """
    logits = logits.float()
    probs = ((logits - logits.amax(-1, keepdim=True)) / max(settings.temperature, MIN_TEMPERATURE)).softmax(-1)
    if 0 < settings.top_k < probs.shape[1]:
        top = probs.topk(settings.top_k).values
        mass = probs.masked_fill(probs < top[:, -1:], 0).sum(-1, keepdim=True)
        cutoff = _nucleus_cutoff(top / mass, top, settings.top_p) if settings.top_p < 1 else top[:, -1:]
    elif settings.top_p < 1 and max_sorted and max_sorted < probs.shape[1]:
        top = probs.topk(max_sorted).values
        is_wider = top.cumsum(-1)[:, -1:] < settings.top_p
        cutoff = _nucleus_cutoff(top, top, settings.top_p).masked_fill(is_wider, torch.inf)
    elif settings.top_p < 1:
        top = probs.sort(descending=True).values
        cutoff = _nucleus_cutoff(top, top, settings.top_p)
    else:
        return probs
    return probs.masked_fill(probs < cutoff, 0)


def _nucleus_cutoff(shares: torch.Tensor, values: torch.Tensor, top_p: float) -> torch.Tensor:
    """The value of the token whose share crosses `top_p`."""
    before = (shares.cumsum(-1) < top_p).sum(-1, keepdim=True)
    return values.gather(1, before.clamp_max(values.shape[1] - 1))


def draw(weights: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
    """One token for each row of `weights`, decided by the row's int64 state.

    An exponential race (the Gumbel-max trick) picks a block of the vocabulary, and a second one picks a token in it.
    Unlike inverting the cumulative sum, a race changes its winner under rounding only at a near tie. Two small races
    need far fewer random numbers than one over the whole vocabulary.
    """
    blocks = F.pad(weights, (0, -weights.shape[1] % BLOCK)).unflatten(1, (-1, BLOCK))
    lanes = torch.arange(1, blocks.shape[1] + BLOCK + 1, device=weights.device)
    bits = mix(mix(states)[:, None] + lanes * _signed(LANE_STEP)) & (2**23 - 1)
    waits = -((bits + 0.5) / 2**23).log()
    best, block = (blocks.sum(-1) / waits[:, BLOCK:]).max(-1)
    within = (blocks[torch.arange(len(blocks), device=weights.device), block] / waits[:, :BLOCK]).argmax(-1)
    return (block * BLOCK + within).where(best.isfinite(), -1).where(best != 0, UNDECIDED)


def mix(value: torch.Tensor) -> torch.Tensor:
    """SplitMix64's finaliser on int64, whose products wrap alike on every device."""
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
        value = (value ^ ((value >> shift) & (2 ** (64 - shift) - 1))) * _signed(factor)
    return value


def _signed(value: int) -> int:
    return value - 2**64 if value >= 2**63 else value
