import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.engine.sampling import greedy
from pipeline.model.cpu import screen
from pipeline.model.cpu.linear import PanelLinear
from pipeline.model.cpu.screen import ScreenedOutput
from pipeline.model.cpu.simd import HAS_AVX2

from ..engine.harness import decode, load
from ..tiny import TEXTS, generate, save_model

pytestmark = pytest.mark.skipif(not HAS_AVX2, reason="the screen needs AVX2")


def layers(weight, margin=0.0):
    exact = PanelLinear(weight, None)
    return ScreenedOutput(weight, exact, margin), exact


@settings(max_examples=40)
@given(st.integers(1, 20), st.integers(1, 3), st.sampled_from([0.0, 2.0]), st.booleans())
def test_logits_within_the_margin_are_exact_and_the_others_stay_below(samples, runs, margin, has_outliers):
    torch.manual_seed(samples)
    weight = torch.randn(3001, 64 * runs) * torch.rand(3001, 1)
    weight[1500:1510] = weight[:10] * (1 + 1e-5 * torch.randn(10, 64 * runs))  # ties that int8 can't tell apart
    hidden = torch.randn(samples, 64 * runs) + weight[torch.arange(samples) % 10]
    if has_outliers:
        hidden[:, 5] *= 30
    screened, exact = layers(weight, margin)

    actual, expected = screened(hidden), exact(hidden)

    floor = expected.amax(1, keepdim=True) - margin
    assert torch.equal(actual >= floor, expected >= floor)
    assert torch.equal(actual[expected >= floor], expected[expected >= floor])
    assert (actual != expected).float().mean() > 0.5  # or it has screened nothing


@pytest.mark.parametrize("allowed_share", [0.002, 0.3, 0.9])
@pytest.mark.parametrize("margin", [0.0, 2.0, 1000.0])  # with the last, a sample's logits are all computed anew
def test_under_a_mask_the_same_holds_among_the_allowed_tokens(allowed_share, margin):
    torch.manual_seed(0)
    screened, exact = layers(torch.randn(3001, 64), margin)
    hidden = torch.randn(12, 64)
    allowed = torch.rand(12, 3008) < allowed_share
    expected = exact(hidden).masked_fill(~allowed[:, :3001], -torch.inf)

    actual = screened(hidden)
    screened.apply_mask(actual, np.packbits(allowed.numpy(), axis=1, bitorder="little").view(np.int32))

    floor = expected.amax(1, keepdim=True) - margin
    assert torch.equal(actual >= floor, expected >= floor) and torch.equal(actual.isinf(), expected.isinf())
    assert torch.equal(actual[expected >= floor], expected[expected >= floor])


@pytest.mark.parametrize("spike", [0, 1, 5, 63])
def test_the_bound_holds_where_the_16_bit_sums_are_largest(spike):
    """After the rotation, these vectors are flat or have one peak. Each is also multiplied with itself."""
    peak = screen._ROTATION[:, spike]
    pair = screen._ROTATION[:, :2].sum(1)
    weight = torch.stack([torch.eye(64)[spike], peak, pair, screen._ROTATION[:, :32].sum(1)])
    weight = torch.cat([weight, -weight])
    screened, exact = layers(weight)
    estimates, _ = screened._estimate(weight)
    norms = weight.norm(dim=1)
    assert ((torch.from_numpy(estimates[:, :8]) - exact(weight)).abs() < 0.05 * norms * norms[:, None]).all()


def test_a_token_wins_although_rounding_took_all_of_its_lead():
    """The rounding error of the winner's weights points straight along the hidden state, as the bound allows."""
    rotated = torch.zeros(640, 64)
    rotated[:, 0] = 127  # sets each scale to 1
    rotated[7, 1:] = 0.49  # is rounded to zeros
    rotated[9, 1:31] = 1
    rotated[10:, 1:] = -3
    hidden = torch.ones(1, 64)
    hidden[0, 0] = 0
    screened, _ = layers(rotated @ screen._ROTATION)
    hidden = hidden @ screen._ROTATION
    assert screened._estimate(hidden)[0].argmax() == 9
    assert screened(hidden).argmax() == 7


def test_states_that_are_no_numbers_give_no_token_and_spoil_no_other():
    torch.manual_seed(0)
    screened, exact = layers(torch.randn(700, 64))
    hidden = torch.randn(4, 64)
    hidden[0, 3], hidden[1, 9], hidden[2] = torch.nan, torch.inf, 0
    assert greedy(screened(hidden)).tolist() == [-1, -1, 0, int(exact(hidden)[3].argmax())]


def test_screening_pauses_while_it_rules_out_too_little(monkeypatch):
    torch.manual_seed(0)
    screened, exact = layers(torch.randn(700, 64), margin=1000)
    passes = []
    estimate = screened._estimate
    monkeypatch.setattr(screened, "_estimate", lambda hidden: passes.append(1) or estimate(hidden))
    for hidden in torch.randn(100, 40, 64):
        assert torch.equal(screened(hidden), exact(hidden))
    assert 2 < len(passes) < 6


@pytest.mark.parametrize("family", ["llama", "granite4", "gemma3"])
def test_a_screened_model_writes_the_tokens_of_generate(tmp_path, family, caplog):
    folder = save_model(tmp_path, family, tie_word_embeddings=True)
    rewriter = load(folder, max_new_tokens=16)
    assert isinstance(rewriter.backend.model.output_layer, ScreenedOutput) and "failed" not in caplog.text
    assert [list(done.tokens) for done in decode(rewriter, TEXTS)] == [generate(folder, text, 16) for text in TEXTS]


@pytest.mark.parametrize("sampling", [{"temperature": 0.5}, {"repetition_penalty": 1.2}, {"presence_penalty": 1}])
def test_a_job_that_may_choose_any_token_is_not_screened(tmp_path, sampling):
    assert load(save_model(tmp_path, tie_word_embeddings=True), **sampling).backend.model.output_layer is None
