"""The sampling kernels for CPUs and GPUs, against the plain definition that stored runs were drawn with."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from pipeline import RedraftError
from pipeline.config.sections import Sampling
from pipeline.engine import sampling
from pipeline.model import draws
from pipeline.model.cpu import draws as cpu_draws
from pipeline.model.kv_cache import KVShape
from pipeline.model.slow_paths import ALLOWED, SlowPaths

from .conftest import DEVICE, broken_copy

pytest.importorskip("triton")

from pipeline.model.gpu import draws as gpu_draws

SETTINGS = st.builds(
    Sampling,
    temperature=st.sampled_from([1e-40, 0.05, 0.7, 1.0, 3.0]),
    top_k=st.sampled_from([0, 0, 1, 20, 300, 10**6]),
    top_p=st.sampled_from([1.0, 0.013, 0.81, 0.993]),
)
DTYPES = st.sampled_from([torch.float32, torch.float16, torch.bfloat16])
QWEN = Sampling(temperature=0.7, top_k=20, top_p=0.8)


def random_inputs(rows, vocabulary, dtype, seed):
    """From equal logits to peaked ones. Every other row is rounded, so that many tokens tie at each cutoff."""
    random = torch.Generator().manual_seed(seed)
    logits = torch.randn(rows, vocabulary, generator=random) * torch.linspace(0, 5, rows)[:, None] - 3
    logits[1::2] = logits[1::2].round()
    logits[2::3, 1::2] = -torch.inf
    return logits.to(dtype), torch.randint(-(2**63), 2**63 - 1, (rows,), generator=random)


def on_gpu(logits, job, states, max_sorted):
    return gpu_draws.draw_tokens(logits.to(DEVICE), job, states.to(DEVICE), max_sorted).cpu()


@given(SETTINGS, st.sampled_from([3, 257, 4099]), DTYPES, st.integers(0, 999))
@example(QWEN, 151_936, torch.bfloat16, 0)
def test_the_cpu_kernel_draws_the_definitions_tokens(job, vocabulary, dtype, seed):
    logits, states = random_inputs(40, vocabulary, dtype, seed)
    assert torch.equal(cpu_draws.draw_tokens(logits, job, states, 2), draws.draw_tokens(logits, job, states, None))


@settings(max_examples=15)
@given(SETTINGS, st.sampled_from([3, 700, 9001]), DTYPES, st.integers(0, 999))
@example(QWEN, 17_000, torch.bfloat16, 0)
@example(Sampling(temperature=1, top_p=0.81), 700, torch.float16, 0)
def test_the_gpu_kernel_draws_the_definitions_tokens(job, vocabulary, dtype, seed):
    logits, states = random_inputs(6, vocabulary, dtype, seed)
    expected = draws.draw_tokens(logits, job, states, 300)
    assert torch.equal(on_gpu(logits, job, states, 300), expected)
    if vocabulary < 1000 and (expected == draws.UNDECIDED).any():
        assert torch.equal(on_gpu(logits, job, states, None), draws.draw_tokens(logits, job, states, None))


@pytest.mark.parametrize("draw", [cpu_draws.draw_tokens, on_gpu])
@pytest.mark.parametrize("job", [QWEN, Sampling(temperature=1), Sampling(temperature=1, top_p=0.9)])
def test_logits_that_are_no_numbers_give_no_token(draw, job):
    logits = torch.zeros(4, 40)
    logits[:, 7] = torch.tensor([torch.nan, torch.inf, 0, 50])
    logits[2] = -torch.inf
    assert draw(logits, job, torch.arange(4), 30).tolist() == [-1, -1, -1, 7]


FAULTS = {
    "top-p is ignored": ("top_p * tl.sum(masses)", "tl.sum(masses)"),
    "ties at the cutoff are lost": ("scores >= cutoff", "(scores > cutoff) | (scores == best)"),
    "the blocks get other waits": ("blocks + _BLOCK", "blocks"),
    "NaN gives a token": ("tl.store(tokens + sample, -1)", "tl.store(tokens + sample, 0)"),
}


def checked(kernel, monkeypatch, slow_paths=SlowPaths(allowed=False)):  # noqa: B008
    monkeypatch.setattr(sampling, "_draw_kernel_for", lambda _: kernel)
    return sampling.checked_draw(QWEN, 1000, KVShape(1, 1, 1, 16, torch.float32, DEVICE), slow_paths)


def test_the_gpu_kernel_passes_its_check(monkeypatch):
    assert checked(gpu_draws.draw_tokens, monkeypatch) is gpu_draws.draw_tokens


@pytest.mark.parametrize("fault", FAULTS)
def test_a_broken_kernel_is_caught(fault, tmp_path, monkeypatch):
    with pytest.raises(RedraftError, match=r"sampling kernel failed its check \(\d+ of 32 tokens differ.*allow_slow"):
        checked(broken_copy(gpu_draws, *FAULTS[fault], tmp_path).draw_tokens, monkeypatch)


def test_with_slow_paths_a_broken_kernel_gives_way_to_the_definition(monkeypatch, caplog):
    assert checked(lambda logits, job, states, most: states * 0, monkeypatch, ALLOWED) is draws.draw_tokens
    assert "Going on with plain sampling" in caplog.text
