from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pipeline.drafting.protocol import empty_drafts
from pipeline.engine import cost as probing
from pipeline.engine.budget import DraftBudget, DraftCut, prune
from pipeline.engine.cost import StepCost, StepSize

GRAPHS = [(tokens, tokens) for tokens in (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 640, 768, 1024, 2048)]


def fitted(seconds_for, graph_sizes=()):
    cost = StepCost(graph_sizes)
    for tokens in 2 ** np.arange(12):
        cost.add_probe(StepSize(int(tokens), int(tokens), 0, 0), seconds_for(tokens))
    return cost


def tokens_sent(cost, rows):
    """For each row, out of a chain of 16 whose `accept_probs` fall by a fifth at each token."""
    drafts = empty_drafts(rows, 16)
    drafts.counts[:] = 16
    drafts.depths[:] = np.arange(1, 17)
    drafts.accept_probs[:] = 0.8 ** np.arange(1, 17)
    budget = DraftBudget(cost)
    size = StepSize(rows, rows, 0, 0)
    cut = budget.cut(drafts, size, rows, budget.prices(size, rows), 10_000)
    prune(drafts, cut, np.zeros(1, bool), 10_000)
    return drafts.counts.mean()


def test_drafts_shrink_as_the_batch_becomes_bound_by_arithmetic():
    cost = fitted(lambda tokens: 0.03 + 0.002 * tokens)
    assert tokens_sent(cost, 1) > 8 > tokens_sent(cost, 16) > tokens_sent(cost, 512) == 0


def test_savings_are_what_the_cost_model_would_have_charged():
    cost = fitted(lambda tokens: 0.03 + 0.002 * tokens)
    # A step costs each of two rows 0.015 and its tokens. One has three of four drafts accepted, the other none of two.
    saved = cost.saved_by_drafts(StepSize(8, 8, 0, 0), np.array([4, 2]), np.array([4, 1]), drafting_seconds=0.002)
    assert saved == pytest.approx([3 * 0.017 - 4 * 0.002 - 0.001, -2 * 0.002 - 0.001], rel=0.05)

    prefill = StepCost()
    for tokens in 1, 8, 64, 512:
        prefill.add_probe(StepSize(tokens, 0, 0, 0), 0.03 + 0.002 * tokens)
    assert prefill.saved_by_prefixes(np.array([0, 100]), 512) == pytest.approx([0, 0.2], rel=0.05)


def test_a_spared_step_is_bound_by_memory_although_the_step_with_drafts_is_not():
    cost = fitted(lambda tokens: 0.01 * max(1, tokens / 256))
    # All of 7 drafts are accepted in each of 64 rows: one step of 0.02 stands for eight of 0.01.
    saved = cost.saved_by_drafts(StepSize(512, 512, 0, 0), np.full(64, 7), np.full(64, 8), drafting_seconds=0)
    assert saved.sum() == pytest.approx(8 * 0.01 - 0.02, rel=0.05)


def test_drafts_fill_a_pass_whose_time_is_flat():
    cost = fitted(lambda tokens: 0.01 * max(1, tokens / 256))
    assert tokens_sent(cost, 8) >= 12
    assert tokens_sent(cost, 512) == 0


@pytest.mark.parametrize(("rows", "drafted"), [(512, 0), (513, 127), (600, 40), (640, 0), (700, 68)])
def test_drafts_that_would_not_pay_fill_a_graphs_padding_and_no_more(rows, drafted):
    def seconds_for(tokens):
        return 0.03 + 0.002 * tokens

    assert tokens_sent(fitted(seconds_for), rows) == 0
    assert tokens_sent(fitted(seconds_for, GRAPHS), rows) * rows == pytest.approx(drafted)


def test_drafts_fill_only_as_many_samples_as_the_graph_has():
    cost = StepCost([(128, 32), (128, 128), (160, 160)])
    assert cost.filled(StepSize(100, 20, 0, 0), np.array([0, 12, 13, 29, 61])).tolist() == [12, 12, 28, 60, 61]


def test_padding_makes_strategies_draft_further_but_leaves_a_tokens_price():
    budget = DraftBudget(fitted(lambda tokens: 0.03 + 0.002 * tokens, GRAPHS))
    full, padded = (budget.prices(StepSize(rows, rows, 0, 0), rows) for rows in (512, 513))
    assert padded.min_accept_prob < 0.1 < 0.5 < full.min_accept_prob
    assert padded.token_price == pytest.approx(full.token_price, rel=0.01)


@given(st.integers(1, 700), st.integers(0, 300), st.integers(0, 99))
def test_a_cut_keeps_the_likeliest_drafts_and_leaves_no_padding_that_another_could_fill(rows, max_tokens, seed):
    probs = np.random.default_rng(seed).uniform(0.05, 1, (rows, 2)).astype(np.float32).cumprod(1)
    drafts = empty_drafts(rows, 2)
    drafts.counts[:] = 2
    drafts.depths[:] = [1, 2]
    drafts.accept_probs[:] = probs
    budget = DraftBudget(fitted(lambda tokens: 0.03 + 0.002 * tokens, GRAPHS))
    size = StepSize(rows, rows, 0, 0)

    cut = budget.cut(drafts, size, rows, budget.prices(size, rows), max_tokens)
    prune(drafts, cut, np.zeros(1, bool), max_tokens)

    is_kept = np.arange(2) < drafts.counts[:, None]
    assert is_kept.sum() in {max_tokens, probs.size, *(tokens - rows for tokens, _ in GRAPHS)}
    assert probs[is_kept].min(initial=1) > probs[~is_kept].max(initial=0) - 1 / 64


def test_the_cost_follows_the_steps_that_run_but_not_one_disturbed_step():
    cost = fitted(lambda tokens: 0.03 + 0.002 * tokens)
    size = StepSize(32, 32, 20_000, 20_000)
    for _ in range(100):
        cost.add_step(size, 0.2)
    cost.add_step(size, 30.0)
    assert cost.with_extra(size, np.zeros(1, int), 0.0)[0] == pytest.approx(0.2, rel=0.05)


def test_slow_prompts_do_not_make_drafts_look_free(monkeypatch):
    clock = SimpleNamespace(now=0.0)

    def forward(step):  # bound by memory at first, and reading the cache is free
        clock.now += 0.02 + 0.001 * len(step.tokens) + 0.001 * max(0, len(step.tokens) - 64)
        return torch.zeros(len(step.sampled), 2)

    monkeypatch.setattr(probing, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    cost = probing.probe_cost(SimpleNamespace(forward=forward, pages=1000, graph_sizes=[]), 512, 2048)
    for rows in range(2, 12):
        cost.add_step(StepSize(512, rows, 340 * rows, 130_000), 0.98)
    size = StepSize(28, 28, 8192, 8192)
    assert cost.with_extra(size, np.zeros(1, int), 0.0)[0] == pytest.approx(0.048, rel=0.25)
    assert DraftBudget(cost).prices(size, 28).token_price > 0.45


def test_pruning_a_node_takes_its_subtree_and_spares_its_siblings():
    drafts = empty_drafts(1, 6)
    drafts.counts[0] = 6
    drafts.tokens[0] = [5, 1, 6, 7, 8, 9]
    drafts.depths[0] = [1, 2, 3, 2, 1, 2]
    drafts.accept_probs[0] = [0.9, 0.8, 0.7, 0.6, 0.1, 0.1]
    prune(drafts, DraftCut(0.5), np.arange(10) == 1, 100)
    assert drafts.tokens[0, : drafts.counts[0]].tolist() == [5, 7]
    assert drafts.depths[0, :2].tolist() == [1, 2]
