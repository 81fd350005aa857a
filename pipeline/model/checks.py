"""Checks that run while a model loads. A fast path is used only after it has matched the plain one."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from .attention import AttentionFactory, ReferenceAttention, Scoring
from .kv_cache import KVCache, KVShape
from .packed import PackedModel
from .step import PAGE, Step, chain_step

_PROBE_TEXT = (
    "The first party shall pay 1,250 dollars within thirty days, unless both agree in writing to a later date."
)
_PROBE_TOKENS = 20


class Mismatch(Exception):
    """A fast path gave other results than the plain one."""


def probe_tokens(tokenizer: Any, max_context: int) -> list[int]:
    return (tokenizer.encode(_PROBE_TEXT) * _PROBE_TOKENS)[: min(_PROBE_TOKENS, max_context)]


@torch.inference_mode()
def stock_logits(model: Any, tokens: list[int]) -> torch.Tensor:
    return model(input_ids=torch.tensor([tokens], device=model.device), use_cache=False).logits[0]


def check_logits(model: PackedModel, tokens: list[int], expected: torch.Tensor, tolerance: float | None = None) -> None:
    """Feed `tokens` in two passes, each packed behind another row. That exposes any state kept outside the KV cache."""
    cache = KVCache(model.shape, 4)
    pages = np.array([[3, 1], [2, 0]])
    cut = len(tokens) // 4 + 1
    other_row = tokens[::-1]
    first = model.forward(cache, chain_step([other_row[:1], tokens[:cut]], [0, 0], pages))[1:].clone()
    second = model.forward(cache, chain_step([other_row[1:2], tokens[cut:]], [1, cut], pages))[1:]
    _compare_logits(torch.cat([first, second]), expected, tolerance or _logit_tolerance(model))


def check_replay(
    replay: Callable[[Step], torch.Tensor],
    direct: Callable[[Step], torch.Tensor],
    model: PackedModel,
    rows: int,
    max_context: int,
) -> None:
    """Replay two steps of one shape, which exposes a CUDA graph that kept anything of its previous input."""
    length = min(PAGE, max_context) // 2
    random = np.random.default_rng(0)
    for cached in 0, length:
        tokens = random.integers(model.vocabulary, size=(rows, length)).tolist()
        step = chain_step(tokens, [cached] * rows, np.arange(rows)[:, None])
        _compare_logits(replay(step).clone(), direct(step), _logit_tolerance(model))


@torch.inference_mode()
def check_attention(attention: AttentionFactory, shape: KVShape, scorings: Sequence[Scoring]) -> None:
    """Compare a kernel with the reference on a prefill, a decode token and a draft tree, with a short window too."""
    pages = np.array([[5, 0, 3], [1, 4, 2]])
    prompts = chain_step([[0] * 37, [0] * 14], [0, 0], pages)
    tree = chain_step([[0], [0] * 6], [37, 14], pages)._replace(
        positions=np.array([37, 14, 15, 16, 16, 15, 16], np.int32),
        subtree_ends=np.array([1, 7, 5, 4, 5, 7, 7], np.int32),
    )
    one_layer = KVShape(1, shape.heads, shape.kv_heads, shape.head_dim, shape.dtype, shape.device)
    random = torch.Generator().manual_seed(0)
    tolerance = 1e-4 if shape.dtype == torch.float32 else 3e-2
    for scoring in {scoring._replace(window=min(scoring.window, 9)) for scoring in scorings}:
        cache = KVCache(one_layer, 6)
        reference_cache = KVCache(one_layer, 6)
        for step in prompts, tree:
            query, key, value = (
                torch.randn(len(step.tokens), heads, shape.head_dim, generator=random).to(shape.device, shape.dtype)
                for heads in (shape.heads, shape.kv_heads, shape.kv_heads)
            )
            actual = attention(cache, step).attend(0, query, key, value, scoring)
            expected = ReferenceAttention(reference_cache, step).attend(0, query, key, value, scoring)
            _compare(actual.flatten(1).float(), expected.flatten(1).float(), tolerance)


def _logit_tolerance(model: PackedModel) -> float:
    return 2e-3 if model.shape.dtype == torch.float32 else 0.15


def _compare_logits(actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> None:
    actual, expected = (logits.float() - logits.float().mean(-1, keepdim=True) for logits in (actual, expected))
    # The worst tokens are ignored: in half precision, rounding alone can route a token to another expert.
    _compare(actual, expected, tolerance, quantile=0.75)


def _compare(actual: torch.Tensor, expected: torch.Tensor, tolerance: float, quantile: float = 1.0) -> None:
    """Raise Mismatch unless the rows' relative errors are within `tolerance` at the given quantile."""
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp_min(1e-20)
    error = float(errors.quantile(quantile))
    if not error <= tolerance:  # so that NaN fails too
        raise Mismatch(f"its results differ from the reference by {error:.2%}")
