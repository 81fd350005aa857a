"""Prefix caching saves work, and never changes a token."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline import Engine
from pipeline.config.speculation import Speculation
from pipeline.drafting.chain import Chain, ChainEntry
from pipeline.drafting.protocol import DraftPrices
from pipeline.model.step import PAGE, pages_for
from pipeline.requests import FinishReason, Request

from ..tiny import TEXTS, chat_tokens, stock
from .harness import Oracle, check_pages, related_prompts, run_prompts
from .test_eagle3 import plain_draft, save_head, target  # noqa: F401
from .test_memory import failing_at

NEW = 12
SAMPLING = {"stop_loops": False}


@cache
def plain_tokens(folder, prompt):
    """By transformers, which shares nothing between prompts."""
    tokens = torch.tensor([prompt])
    mask = torch.ones_like(tokens)
    output = stock(folder)[0].generate(tokens, attention_mask=mask, do_sample=False, max_new_tokens=NEW)
    return output[0, len(prompt) :].tolist()


def backend_of(folder, **speculation):
    return Engine(folder, sampling=SAMPLING, speculation=speculation)._rewriter.backend


@pytest.mark.parametrize(
    ("family", "strategy"), [("llama", "oracle"), ("gemma3", "oracle"), ("llama", "draft"), ("llama", "eagle3")]
)
def test_shared_prefixes_in_a_tiny_pool_give_the_text_of_plain_decoding(tiny_model, tmp_path, family, strategy):
    folder = tiny_model(family)
    own = {"strategies": "none" if strategy == "oracle" else strategy, "budget": "off"}
    if strategy == "draft":
        own |= {"draft_model": str(folder), "p_min": 0}
    if strategy == "eagle3":
        save_head(tmp_path, folder, "specforge", eagle_aux_hidden_state_layer_ids=[0, 1, 1])
        own |= {"eagle3_head": str(tmp_path), "p_min": 0}
    backend = backend_of(folder, **own)
    capacity, forward = backend.capacity, backend.runner.forward
    seen = {"saved": 0, "recomputed": 0, "drafted": 0}

    @settings(max_examples=12)
    @given(
        prompts=related_prompts(),
        rows=st.integers(1, 6),
        spare_pages=st.integers(0, 8),
        pass_tokens=st.integers(8, 120),
        failing=st.sets(st.integers(0, 20), max_size=1),
    )
    def check(prompts, rows, spare_pages, pass_tokens, failing):
        expected = {tuple(prompt): plain_tokens(folder, tuple(prompt)) for prompt in prompts}
        pages = pages_for(max(map(len, prompts)) + NEW) + spare_pages
        backend.capacity = replace(capacity, pages=pages, pass_tokens=pass_tokens)
        backend.runner.forward = failing_at(failing, forward)
        oracle = Oracle(expected, mistakes=0.1, branches=0.4)
        chain = Chain([ChainEntry("oracle", oracle)], rows) if strategy == "oracle" else None
        backend.loop = backend.new_loop(Speculation(**own), rows, chain)

        for _ in range(2):  # the second time, on what the first has left
            generations = run_prompts(backend, prompts, NEW)
            assert [done.tokens.tolist() for done in generations] == [expected[tuple(prompt)] for prompt in prompts]
            table = backend.loop._scheduler.block_table
            check_pages(table)
            assert not table.pool.references.any()
            for prompt, done in zip(prompts, generations, strict=True):
                seen["saved"] += done.prefill_tokens < len(prompt) - PAGE
                seen["drafted"] += sum(done.drafted_by_strategy.values())
        seen["recomputed"] += any(done.prefill_tokens > 1 for done in generations)  # only after an eviction
        if strategy != "oracle":
            check_pages(backend.loop._chain._entries[0].drafter._pages._block_table)

    check()
    assert all(seen.values()), seen


def variants_of(folder, document):
    return [chat_tokens(folder, f"{document}\n{task}") for task in ("Shorten it.", "Explain it.") for _ in range(2)]


def test_prefill_tokens_are_those_that_the_model_computed(llama, monkeypatch):
    backend = backend_of(llama, strategies="none")
    computed, forward = [], backend.runner.forward
    monkeypatch.setattr(backend.runner, "forward", lambda step: computed.append(len(step.tokens)) or forward(step))
    prompts = variants_of(llama, " ".join(TEXTS))
    backend.loop.forget_prefixes()

    generations = run_prompts(backend, prompts, 3)

    common = next(at for at, (one, other) in enumerate(zip(prompts[0], prompts[2], strict=False)) if one != other)
    assert [done.prefill_tokens for done in generations] == [len(prompts[0]), 1, len(prompts[2]) - common, 1]
    assert sum(computed) == sum(done.prefill_tokens + len(done.tokens) - 1 for done in generations)


def test_a_draft_model_computes_a_shared_document_once_too(llama, monkeypatch):
    own = {"strategies": "draft", "draft_model": str(llama), "p_min": 0, "p_split": 1, "n_max": 2, "budget": "off"}
    backend = backend_of(llama, **own)
    [model] = backend.speculator._draft_models.values()
    computed, forward = [], model.forward
    monkeypatch.setattr(model, "forward", lambda step: computed.append(len(step.tokens)) or forward(step))
    prompts = variants_of(llama, " ".join(TEXTS * 2))

    generations = run_prompts(backend, prompts, 3)

    assert all(done.accepted_by_strategy == {"draft": 2} for done in generations)
    assert sum(computed) < 1.5 * len(prompts[0])


@pytest.mark.parametrize("head_has_them", [True, False])
def test_a_head_drafts_from_the_states_of_a_prefix_that_another_row_computed(tmp_path, target, head_has_them):  # noqa: F811
    weights = save_head(tmp_path, target, "specforge")
    own = {"strategies": "eagle3", "eagle3_head": str(tmp_path), "budget": "off"}
    own |= {"n_max": 4, "p_min": 0, "p_split": 1}
    backend = backend_of(target, **own)
    [model] = backend.speculator._draft_models.values()
    model.states.fill_(torch.nan)
    model.pass_tokens = 10
    loop = backend.loop
    prompts = variants_of(target, TEXTS[0] + TEXTS[3])
    run_prompts(backend, prompts[:1], 2)
    if not head_has_them:
        loop._chain = backend.speculator.new_chain(Speculation(**own), backend.capacity.rows)

    loop.add(Request(0, np.array(prompt, np.int32), 50) for prompt in prompts)
    for _ in range(2):
        loop.step()

    history, slots, drafts = loop._rows.history, loop._rows.live, loop._chain._buffer
    assert (loop._rows.counters.prefill_tokens[slots] < len(prompts[0]) - 2 * PAGE).all()
    loop._chain._entries[0].drafter.draft(history, slots, np.full(4, 9, np.int32), DraftPrices(), drafts)
    for row, slot in enumerate(slots):
        known = history.tokens[slot, : history.lengths[slot]].tolist()
        assert drafts.tokens[row, :4].tolist() == plain_draft(weights, target, known, (2, 4, 5), False, 0, False)


def test_a_row_that_overflows_leaves_no_spoilt_prefix_to_others(llama):
    backend = backend_of(llama)
    backend.model.module.get_input_embeddings().weight[300] = torch.inf
    sound = [*range(10, 40), 5]
    broken, done = run_prompts(backend, [[*sound[:-1], 300], sound], NEW)
    assert broken.finish_reason == FinishReason.NOT_A_NUMBER
    assert done.tokens.tolist() == plain_tokens(llama, tuple(sound))


def test_looking_for_near_ties_leaves_no_stale_prefix(llama):
    backend = backend_of(llama)
    prompt = list(range(10, 50))
    run_prompts(backend, [prompt], 1)
    backend.near_ties(Request(0, np.arange(100, 300, dtype=np.int32), 1), [])
    [done] = run_prompts(backend, [prompt], NEW)
    assert done.tokens.tolist() == plain_tokens(llama, tuple(prompt))


def test_only_a_row_that_shares_a_prefix_is_said_to_save_time_by_it(llama):
    backend = backend_of(llama, strategies="none")
    first, second = run_prompts(backend, [[*range(5, 60), last] for last in (7, 8)], NEW)
    assert first.saved_seconds == {"prefixes": 0, "drafts": 0}
    assert second.saved_seconds["prefixes"] > 0 == second.saved_seconds["drafts"]
