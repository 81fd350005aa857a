import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from pipeline.model.cpu.attention import CpuAttention
from pipeline.model.cpu.linear import PanelLinear
from pipeline.model.cpu.simd import exp
from pipeline.model.kv_cache import KVCache, KVShape
from pipeline.model.step import chain_step

from ..engine.harness import load
from ..steps import ROWS, SCORINGS, assert_attends_like_the_reference
from ..tiny import save_model


@given(st.integers(1, 220), st.integers(1, 20), st.integers(1, 70), st.booleans(), st.booleans())
def test_a_product_is_right_and_the_same_in_any_batch(tokens, quarter_inputs, outputs, from_bfloat16, biased):
    torch.manual_seed(tokens)
    weight = torch.randn(outputs, 4 * quarter_inputs)
    inputs = torch.randn(1, tokens, 4 * quarter_inputs)
    weight = weight.bfloat16().float() if from_bfloat16 else weight
    bias = torch.randn(outputs) if biased else None
    layer = PanelLinear(weight, bias)
    torch.testing.assert_close(layer(inputs), torch.nn.functional.linear(inputs, weight, bias), atol=1e-4, rtol=1e-5)
    assert torch.equal(layer(inputs)[:, -1], layer(inputs[:, -1]))


@given(ROWS, SCORINGS, st.sampled_from([(6, 2, 64), (2, 2, 16), (30, 1, 80)]))
def test_attention_equals_the_reference(rows, scoring, heads):
    shape = KVShape(1, *heads, torch.float32, torch.device("cpu"))
    assert_attends_like_the_reference(CpuAttention, shape, rows, scoring)


def test_logits_are_the_same_to_the_bit_however_a_row_is_cut_into_passes(tiny_model):
    model = load(tiny_model("qwen2")).backend.model
    tokens = np.random.default_rng(0).integers(300, size=200)

    def logits(size):
        cache = KVCache(model.shape, 13)
        pages = np.arange(13)[None]
        steps = (chain_step([tokens[at : at + size]], [at], pages) for at in range(0, len(tokens), size))
        return torch.cat([model.forward(cache, step) for step in steps])

    assert torch.equal(logits(1), logits(200)) and torch.equal(logits(7), logits(200))


def test_the_last_layer_skips_no_token_that_is_sampled(tiny_model):
    model = load(tiny_model("qwen2")).backend.model
    step = chain_step([range(90), range(50)], [0, 0], np.arange(12).reshape(2, 6))
    sampled = np.array([0, 35, 36, 89, 139], np.int32)
    every = model.forward(KVCache(model.shape, 12), step)
    assert torch.equal(model.forward(KVCache(model.shape, 12), step._replace(sampled=sampled)), every[sampled])


def test_logits_are_the_same_on_two_threads(tmp_path):
    model = load(save_model(tmp_path, "gemma3", tie_word_embeddings=True)).backend.model
    step = chain_step([range(90), range(50), [7]], [0, 0, 0], np.arange(18).reshape(3, 6))
    expected = model.forward(KVCache(model.shape, 18), step).clone()
    torch.set_num_threads(2)
    try:
        assert torch.equal(model.forward(KVCache(model.shape, 18), step).amax(1), expected.amax(1))
    finally:
        torch.set_num_threads(1)


def test_exp_is_exact_to_float32():
    points = np.linspace(-79, 79, 5001, dtype=np.float32)
    np.testing.assert_allclose([exp(point) for point in points], np.exp(points.astype(float)), rtol=3e-7)
    assert exp(np.float32(-1e30)) == 0
