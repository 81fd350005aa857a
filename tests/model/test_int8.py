import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.model import int8

from ..engine.harness import decode, load, results
from ..tiny import TEXTS, chat_tokens, stock

CPU = torch.device("cpu")


@pytest.mark.parametrize("has_vnni", [int8.HAS_VNNI, False])
@settings(max_examples=25)
@given(st.integers(1, 40), st.sampled_from([64, 192, 576]), st.integers(8, 70))
def test_a_layer_is_close_despite_a_huge_channel_and_the_same_in_any_batch(has_vnni, tokens, inputs, outputs):
    torch.manual_seed(0)
    weight = torch.randn(outputs, inputs)
    bias = torch.randn(outputs)
    rows = torch.randn(tokens, inputs)
    rows[:, 3] = 100
    weight[:, 3] = 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(int8, "HAS_VNNI", has_vnni)
        product = int8.checked_product.__wrapped__(CPU)
    layer = int8.Int8Linear(product, weight, bias)
    expected = torch.nn.functional.linear(rows, weight, bias)
    assert (layer(rows) - expected).norm() < 0.25 * expected.norm()
    assert torch.equal(layer(torch.cat([rows, 1000 * rows]))[0], layer(rows[:1])[0])


@pytest.mark.parametrize("width", [7, 96, 576])
def test_the_cpu_kernel_rounds_as_torch_does(width):
    rows = torch.randn(9, width)
    rotation = int8.hadamard({7: 1, 96: 32, 576: 64}[width])
    integers, scales = int8.quantize(rows, rotation, 127)
    expected = int8.quantize_in_torch(rows, rotation, 127)
    torch.testing.assert_close(scales, expected[1])
    assert (integers.int() - expected[0]).abs().max() <= 1
    assert int8.quantize(rows.index_fill(1, torch.tensor(2), torch.nan), rotation, 127)[1].isnan().all()


def test_a_wrong_integer_product_is_not_used(monkeypatch, caplog):
    for name in "_int_mm", "_onednn":
        monkeypatch.setattr(int8, name, lambda weight: lambda rows: (rows.int() @ weight.int().T).clamp(max=32767))
    assert int8.checked_product.__wrapped__(CPU).prepare is int8._in_float and "failed its check" in caplog.text


@pytest.mark.parametrize("family", ["llama-biases", "gpt2"])
def test_a_model_picks_nearly_the_best_tokens_whatever_the_batch(tiny_model, family, caplog):
    folder = tiny_model(family)
    rewriter = load(folder, model={"quantize": "int8"}, max_new_tokens=30)
    alone = decode(rewriter, TEXTS, rows=1)
    assert isinstance(rewriter.backend.model.module.lm_head, int8.Int8Linear) and "failed" not in caplog.text
    assert results(decode(rewriter, TEXTS, strategies="suffix", pass_tokens=29)) == results(alone)
    for text, done in zip(TEXTS, alone, strict=True):
        tokens = torch.tensor([[*chat_tokens(folder, text), *done.tokens[:-1]]])
        logits = stock(folder)[0](tokens).logits[0, -done.output_tokens :]
        assert (logits.amax(-1) - logits[range(done.output_tokens), done.tokens]).mean() < 0.15
