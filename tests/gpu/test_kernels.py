import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from pipeline.model.attention import Scoring
from pipeline.model.kv_cache import KVCache, KVShape
from pipeline.model.layers import PLAIN, HeadNorm, PlainLinear

from ..steps import ROWS, SCORINGS, assert_attends_like_the_reference, tree_step
from .conftest import DEVICE, DTYPES

pytest.importorskip("triton")

from pipeline.model.gpu import attention, elementwise


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(6, 2, 64), (2, 2, 24), (20, 1, 128)])
@settings(max_examples=12)
@given(ROWS, SCORINGS)
@example([(140, 1, [0, 0, 1, 2, 0]), (0, 40, []), (70, 1, [])], Scoring(0.2, 70, 1.5))
def test_attention_equals_the_reference(dtype, heads, kv_heads, head_dim, rows, scoring):
    shape = KVShape(1, heads, kv_heads, head_dim, dtype, DEVICE)
    assert_attends_like_the_reference(attention.prepare, shape, rows, scoring)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("rows", "scoring"),
    [
        ([(700, 1, [])], Scoring(0.2)),
        ([(5, 1, []), (640, 1, [0, 1, 0]), (300, 2, [])], Scoring(0.2, 130, 1.5)),  # some parts get no keys
        ([(400, 20, [0, 1, 0])], Scoring(0.2, 7)),  # a token's queries lie in two blocks
    ],
)
def test_split_rows_attend_like_the_reference(dtype, rows, scoring):
    def prepare(cache, step):
        prepared = attention.prepare(cache, step)
        assert prepared._views.part_starts.diff().max() >= 3
        return prepared

    assert_attends_like_the_reference(prepare, KVShape(1, 3, 1, 24, dtype, DEVICE), rows, scoring)


def test_padding_tokens_get_zeros(monkeypatch):
    new_empty = torch.Tensor.new_empty
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda *given, **more: new_empty(*given, **more).fill_(7))
    shape = KVShape(1, 6, 2, 24, torch.float32, DEVICE)
    step, pages = tree_step([(300, 2, [])])
    layout = attention.layout_for(shape, 5, 5, 2)
    padded = attention.TritonAttention(KVCache(shape, pages), layout.split(torch.tensor(layout.pack(step)).to(DEVICE)))
    output = padded.attend(0, *torch.ones(5, 10, 24, device=DEVICE).split([6, 2, 2], 1), Scoring(0.2))
    assert (output[:2] > 0).all() and (output[:2] != 7).all() and (output[2:] == 0).all()


@pytest.mark.parametrize("dtype", DTYPES)
@settings(max_examples=8)
@given(st.integers(1, 5), st.integers(1, 9), st.sampled_from([6, 32, 150]))
def test_elementwise_kernels_equal_plain_torch(dtype, tokens, count, half):
    torch.manual_seed(0)
    heads = torch.randn(tokens, count + 1, 2 * half).to(DEVICE, dtype)[:, 1:]
    angles = torch.randn(tokens, half).repeat(1, 2).to(DEVICE, dtype)
    weights = heads[0].contiguous()
    calls = [
        ("rms_norm", heads, weights[0], 1e-2),
        ("rotate", heads, angles.cos(), angles.sin()),
        ("rotate", heads, angles.cos(), angles.sin(), HeadNorm(weights, 1e-2)),
        ("gated_silu", heads.flatten(1)),
        ("add_linear", heads[:, :, 0].clone(), PlainLinear(weights / half, None), heads[:, 0]),
        ("add_linear", heads[:, :, 0].clone(), PlainLinear(weights / half, weights[:, 0]), heads[:, 0]),
    ]
    tolerance = 20 * torch.finfo(dtype).eps
    for name, *arguments in calls:
        expected = getattr(PLAIN, name)(*arguments)
        actual = getattr(elementwise.KERNELS, name)(*arguments)
        torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("capability", [80, 90])
def test_the_kernels_compile(capability, tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.gpu.compile_kernels", str(capability)]
    result = subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    shared_bytes = [int(line.split()[-1]) for line in result.stdout.splitlines()]
    assert len(shared_bytes) == 14 and max(shared_bytes) <= 99 * 1024
