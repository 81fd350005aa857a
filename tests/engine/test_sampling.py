from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats

from pipeline.config.sections import Sampling
from pipeline.engine.sampling import greedy
from pipeline.model.draws import distribution, draw, draw_tokens
from pipeline.requests import row_key

from ..tiny import TEXTS, chat_tokens, stock
from .harness import Oracle, decode, load, prompts_of


def fits(observed, probs):
    """The p-value of a chi-square test, with the rare tokens pooled."""
    counts, expected = np.bincount(observed, minlength=len(probs)), probs.double().numpy() * len(observed)
    common = expected >= 5
    counts, expected = (np.append(values[common], values[~common].sum()) for values in (counts, expected))
    assert not counts[expected == 0].any()
    return stats.chisquare(counts[expected > 0], expected[expected > 0], sum_check=False).pvalue


def test_a_drafted_token_of_probability_one_half_appears_half_of_the_time(llama):
    model, prompt = stock(llama)[0], chat_tokens(llama, "Short.")
    logits = model(torch.tensor([prompt])).logits[0, -1]
    favourite = int(logits.argmax())
    temperature = optimize.brentq(lambda value: float((logits / value).softmax(-1).max()) - 0.5, 0.01, 10)
    after = model(torch.tensor([[*prompt, favourite]])).logits[0, -1]
    rewriter = load(llama, temperature=temperature, max_new_tokens=3)
    oracle = Oracle({prompts_of(rewriter, ["Short."])[0]: [favourite, int(after.argmax())]})

    completions = decode(rewriter, ["Short."] * 4000, oracle, rows=64)

    assert all(done.drafted_tokens for done in completions)
    firsts = [done.tokens[0] for done in completions]
    assert stats.binomtest(Counter(firsts)[favourite], 4000, 0.5).pvalue > 0.001
    assert fits(firsts, (logits / temperature).softmax(-1)) > 0.001
    seconds = [done.tokens[1] for done in completions if done.tokens[0] == favourite]
    assert fits(seconds, (after / temperature).softmax(-1)) > 0.001


def test_draws_follow_the_weights_across_blocks_of_the_vocabulary():
    probs = torch.randn(1000, generator=torch.Generator().manual_seed(0)).mul(2).softmax(-1)
    assert fits(draw(3 * probs.expand(30000, -1), torch.arange(30000)).numpy(), probs) > 0.001


@given(
    temperature=st.floats(0.2, 3),
    top_k=st.sampled_from([0, 1, 7, 300, 5000]),
    top_p=st.sampled_from([1.0, 0.01, 0.5, 0.9]),
    seed=st.integers(0, 100),
)
def test_filters_match_those_of_transformers(temperature, top_k, top_p, seed):
    logits = expected = 2 * torch.randn(3, 900, generator=torch.Generator().manual_seed(seed))
    warpers = [transformers.TemperatureLogitsWarper(temperature)]
    warpers += [transformers.TopKLogitsWarper(top_k)] if top_k else []
    warpers += [transformers.TopPLogitsWarper(top_p)] if top_p < 1 else []
    for warper in warpers:
        expected = warper(None, expected)
    weights = distribution(logits, Sampling(temperature=temperature, top_k=top_k, top_p=top_p))
    torch.testing.assert_close(weights / weights.sum(-1, keepdim=True), expected.softmax(-1))


def test_seed_and_row_each_change_the_text(llama):
    rewriter = load(llama, temperature=1.0, max_new_tokens=12)
    texts = [done.text for seed in (0, 1) for done in decode(rewriter, ["Short."] * 2, seed=seed)]
    assert len(set(texts)) == 4


def test_stored_runs_keep_their_draws():
    states = torch.tensor([row_key(7, "a.parquet", row) % 2**63 for row in range(4)])
    assert draw(torch.ones(4, 1000), states).tolist() == [38, 262, 518, 413]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("broken", [torch.nan, torch.inf])
def test_scores_that_are_no_numbers_give_no_token(dtype, broken):
    logits = torch.tensor([[0, broken, 1], [0, 1, 30]], dtype=dtype)
    assert greedy(logits).tolist() == [-1, 2]
    assert draw(distribution(logits, Sampling(temperature=1)), torch.arange(2)).tolist() == [-1, 2]


def test_a_nucleus_wider_than_the_sorted_tokens_gives_the_same_tokens(llama, monkeypatch):
    rewriter = load(llama, temperature=1.5, top_p=0.8, repetition_penalty=1.3, max_new_tokens=30)
    expected = [done.tokens for done in decode(rewriter, TEXTS)]
    monkeypatch.setattr(rewriter.backend, "_draw", draw_tokens)  # the CPU's kernel leaves no row undecided
    for max_sorted in 2, 100:
        monkeypatch.setattr("pipeline.engine.sampling._LIKELY_NUCLEUS", max_sorted)
        monkeypatch.setattr("pipeline.engine.sampling._CHUNK_LOGITS", 1000)
        assert [done.tokens for done in decode(rewriter, TEXTS)] == expected
