"""Checks that run while a model loads. A fast path is used only after it has matched the plain one."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from .attention import AttentionFactory, ReferenceAttention, Scoring
from .draws import UNDECIDED, DrawKernel, draw_tokens
from .kv_cache import KVCache, KVShape
from .packed import PackedModel
from .step import PAGE, Step, StepLimits, chain_step, pages_for, runs, step_of

if TYPE_CHECKING:
    from ..config.sections import Sampling

_PROBE_TEXT = (
    "The first party shall pay 1,250 dollars within thirty days, unless both agree in writing to a later date."
)
_PROBE_TOKENS = 20
_LONG_ROW = 304  # cached tokens; a kernel takes up to 64 keys in each turn of its loop
_PREFIX_TOKENS = _LONG_ROW  # that the rows of a graph's check go on from
_WINDOWS = (0, 9, 100)  # none, one that cuts through a step's new tokens, and one that skips turns and spans others
_DECODE = (0,)  # a row's new tokens, by their depths
_TREE = (0, 1, 2, 2, 1, 2)
_SHORT_ROWS = (_DECODE, _TREE, _DECODE, _DECODE) * 4
_PREFILL_SAMPLES = 12
# The rows of each step in attention's check, as cached tokens and new ones. On a GPU, a row that is alone in its step
# is split among thread blocks, and one with under 256 keys never is.
_ATTENTION_STEPS = (
    [(_LONG_ROW - 3, _DECODE), (_LONG_ROW - 18, _TREE), (230, _DECODE), (210, range(37)), (0, range(14))],
    [(650, _DECODE)],
    [(400, range(17))],
)
_DRAWS = 32


class Mismatch(Exception):
    """A fast path gave other results than the plain one."""


class _Row(NamedTuple):
    pages: np.ndarray
    cached: int
    depths: Sequence[int]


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


def check_attention(attention: AttentionFactory, shape: KVShape, scorings: Sequence[Scoring]) -> None:
    """Compare a kernel with the reference on decoding, a draft tree and prefill, on scattered pages."""
    for sizes in _ATTENTION_STEPS:
        _check_attention_step(attention, shape, scorings, sizes)


@torch.inference_mode()
def _check_attention_step(
    attention: AttentionFactory, shape: KVShape, scorings: Sequence[Scoring], sizes: Sequence[tuple[int, Sequence[int]]]
) -> None:
    row_pages = pages_for(max(cached + len(depths) for cached, depths in sizes))
    pages = np.random.default_rng(0).permutation(len(sizes) * row_pages).reshape(len(sizes), row_pages)
    step = _step_of([_Row(own, *size) for own, size in zip(pages, sizes, strict=True)])
    random = torch.Generator(shape.device).manual_seed(0)

    def noise(*size: int) -> torch.Tensor:
        return torch.randn(size, generator=random, dtype=shape.dtype, device=shape.device)

    one_layer = KVShape(1, shape.heads, shape.kv_heads, shape.head_dim, shape.dtype, shape.device)
    cache = KVCache(one_layer, pages.size)
    reference = KVCache(one_layer, pages.size)
    cache.keys.copy_(reference.keys.copy_(noise(*cache.keys.shape)))
    cache.values.copy_(reference.values.copy_(noise(*cache.values.shape)))
    kernel = attention(cache, step)
    plain = ReferenceAttention(reference, step)
    tolerance = 1e-4 if shape.dtype == torch.float32 else 3e-2
    for scoring in sorted({scoring._replace(window=window) for scoring in scorings for window in _WINDOWS}):
        query, key, value = (
            noise(len(step.tokens), heads, shape.head_dim) for heads in (shape.heads, shape.kv_heads, shape.kv_heads)
        )
        actual = kernel.attend(0, query, key, value, scoring)
        expected = plain.attend(0, query, key, value, scoring)
        _compare(actual.flatten(1).float(), expected.flatten(1).float(), tolerance)
    if not (torch.equal(cache.keys, reference.keys) and torch.equal(cache.values, reference.values)):
        raise Mismatch("it wrote to other slots of the KV cache than the reference")


@torch.inference_mode()
def check_draws(draw: DrawKernel, settings: "Sampling", vocabulary: int, shape: KVShape, max_sorted: int) -> None:
    """Compare a kernel's tokens with the definition's, from flat distributions to peaked ones, with many ties."""
    random = torch.Generator(shape.device).manual_seed(0)
    spreads = torch.linspace(1, 5, _DRAWS, device=shape.device)[:, None] * min(max(settings.temperature, 0.1), 10)
    logits = (torch.randn(_DRAWS, vocabulary, generator=random, device=shape.device) * spreads).bfloat16()
    logits[0, -1] = torch.nan
    states = torch.randint(-(2**62), 2**62, (_DRAWS,), generator=random, device=shape.device)
    expected = draw_tokens(logits, settings, states, None)
    for dtype in {shape.dtype, torch.float32}:  # penalties turn logits into float32
        first, second = (draw(logits.to(dtype), settings, states, most) for most in (max_sorted, None))
        is_wrong = (second != expected) | ((first != expected) & (first != UNDECIDED))
        if is_wrong[0] or is_wrong.sum() > 1:  # rounding may decide one near tie
            raise Mismatch(f"{int(is_wrong.sum())} of {_DRAWS} tokens differ from the reference")


def check_replay(
    replay: Callable[[Step], torch.Tensor],
    direct: Callable[[Step], torch.Tensor],
    model: PackedModel,
    limits: StepLimits,
    pool_pages: int,
) -> None:
    """Compare CUDA graphs with direct passes: a small step, the largest mixed one, one row, and the first again.

    The tokens are new each time, which exposes a graph that kept anything of an earlier input.
    """
    random = np.random.default_rng(0)

    def with_random_tokens(step: Step) -> Step:
        return step._replace(tokens=random.integers(model.vocabulary, size=len(step.tokens), dtype=np.int32))

    # All rows go on from one long prefix.
    pages = random.permutation(pool_pages)
    prefix, spare = np.split(pages, [min(_PREFIX_TOKENS, limits.context // 2, pool_pages * PAGE // 2) // PAGE])
    if len(prefix):
        step = _step_of([_Row(prefix, 0, range(len(prefix) * PAGE))])
        direct(with_random_tokens(step._replace(sampled=step.sampled[:0])))

    short, prefills = _fill_step(limits, prefix, spare)
    for rows in short, [*short, *prefills], short[1:2], short:
        if not rows:
            continue
        step = with_random_tokens(_step_of(rows))
        kinds = _sample_by_kind(step, min(len(short), len(rows)))
        step = step._replace(sampled=np.sort(np.concatenate(kinds)))
        actual = replay(step).clone()
        expected = direct(step)
        for tokens in kinds:  # one by one, or the errors of a few rows would pass for rounding
            samples = np.searchsorted(step.sampled, tokens).tolist()
            _compare_logits(actual[samples], expected[samples], _logit_tolerance(model))


def _fill_step(limits: StepLimits, prefix: np.ndarray, spare: np.ndarray) -> tuple[list[_Row], list[_Row]]:
    """Rows that decode or verify a tree, and prefill chunks that fill the step as far as the `spare` pages allow."""
    cached = len(prefix) * PAGE
    longest = limits.context - cached
    short = []
    for at, depths in enumerate(_SHORT_ROWS[: min(limits.rows - 1, len(spare) // 2)]):
        shared = prefix[: max(0, len(prefix) - at % 3)]  # so that the rows differ in length
        short.append(_Row(np.append(shared, spare[at]), len(shared) * PAGE, depths[:longest]))
    spare = spare[len(short) :]

    prefills: list[_Row] = []
    tokens_left = limits.tokens - sum(len(row.depths) for row in short)
    while len(short) + len(prefills) < limits.rows and (count := min(tokens_left, longest, len(spare) * PAGE)) > 0:
        own, spare = np.split(spare, [pages_for(count)])
        prefills.append(_Row(np.append(prefix, own), cached, range(count)))
        tokens_left -= count
    return short, prefills


def _sample_by_kind(step: Step, short_rows: int) -> list[np.ndarray]:
    """The tokens of the rows that decode, those of the trees, and some of the prefill chunks', up to the very last."""
    starts = step.row_starts[:short_rows]
    counts = np.diff(step.row_starts)[:short_rows]
    prefill = step.sampled[step.row_starts[short_rows] :]
    spread = prefill[:: -(1 + len(prefill) // _PREFILL_SAMPLES)]
    kinds = starts[counts == 1], runs(starts[counts > 1], counts[counts > 1]), spread
    return [tokens.astype(np.int32) for tokens in kinds if len(tokens)]


def _step_of(rows: Sequence[_Row]) -> Step:
    """Its tokens are zeros, and all are sampled."""
    row_pages = np.zeros((len(rows), max(len(row.pages) for row in rows)), np.int32)
    for own, row in zip(row_pages, rows, strict=True):
        own[: len(row.pages)] = row.pages
    positions = np.concatenate([row.cached + np.array(row.depths) for row in rows])
    counts = np.array([len(row.depths) for row in rows])
    cached = np.array([row.cached for row in rows])
    return step_of(np.zeros_like(positions), counts, cached, row_pages, np.arange(len(positions)), positions)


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
