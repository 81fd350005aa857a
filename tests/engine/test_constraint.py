"""Answers in a fixed shape, from tiny models whose weights know nothing of it."""

import json
import re
from functools import cache

import jsonschema
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline import Engine
from pipeline.config.sections import Sampling
from pipeline.model.cpu import draws as cpu_draws
from pipeline.model.draws import draw_tokens
from pipeline.model.masks import apply_mask

from ..tiny import CHAT, TEXTS, make_tokenizer, save_model
from .harness import decode, load, oracle_for, results

SCHEMA = {
    "type": "object",
    "properties": {
        "title": {"type": "string", "maxLength": 9},
        "party": {"enum": ["tenant", "landlord", "the Café"]},
        "months": {"type": "array", "items": {"type": "integer", "minimum": 1, "maximum": 12}, "maxItems": 3},
    },
    "required": ["title", "party", "months"],
}
VARIANTS = [
    {},
    {"temperature": 1.2, "top_k": 12, "repetition_penalty": 1.2},
    {"editing": {"keep_bias": 5}},
]


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    """Its output layer is screened, and has more tokens than its tokenizer, whose own just fill a mask's last word."""
    tokenizer = make_tokenizer(added=["<a>", "<b>", "<c>", "<d>"])
    assert len(tokenizer) % 32 == 0
    return save_model(tmp_path_factory.mktemp("tied"), tokenizer=tokenizer, tie_word_embeddings=True, vocab_size=2000)


@cache
def loaded(folder, variant=0, kv="auto"):
    return load(folder, json_schema=SCHEMA, max_new_tokens=90, workers={"kv_cache_mb": kv}, **VARIANTS[variant])


def assert_all_fit(completions):
    for done in completions:
        assert (done.status, done.flags) == ("ok", ())
        jsonschema.validate(json.loads(done.text), SCHEMA | {"additionalProperties": False})


@settings(max_examples=18)
@given(
    texts=st.lists(st.text("abc de.", min_size=1, max_size=50).filter(str.strip), min_size=1, max_size=5, unique=True),
    variant=st.integers(0, len(VARIANTS) - 1),
    rows=st.integers(1, 5),
    pass_tokens=st.integers(8, 80),
    seed=st.integers(0, 3),
)
def test_answers_fit_whatever_the_drafts_the_batch_and_preemption(tied, texts, variant, rows, pass_tokens, seed):
    rewriter = loaded(tied, variant, kv=0.1)
    plain = decode(rewriter, texts, rows=1, seed=seed)
    assert_all_fit(plain)
    oracle = oracle_for(rewriter, texts, plain, mistakes=0.15, branches=0.5, seed=seed)
    with pytest.MonkeyPatch.context() as patch:
        if seed % 2:  # the oracle's trees then cross the forced tokens too
            patch.setattr("pipeline.engine.constraint.ForcedDrafter.draft", lambda *_: None)
        assert results(decode(rewriter, texts, oracle, rows=rows, pass_tokens=pass_tokens, seed=seed)) == results(plain)


def test_forced_tokens_are_drafts_that_are_always_accepted(tied):
    plain = decode(loaded(tied, 0, kv=0.1), TEXTS)
    drafted = decode(loaded(tied, 0, kv=0.1), TEXTS, strategies="suffix", budget="auto")
    assert results(drafted) == results(plain) and not any(done.drafted_tokens for done in plain)
    assert all(done.accepted_by_strategy["shape"] == done.drafted_by_strategy["shape"] > 10 for done in drafted)


def test_the_screened_output_layer_changes_no_token(tied, monkeypatch):
    rewriter = loaded(tied, 0, kv=0.1)
    screened = decode(rewriter, TEXTS)
    monkeypatch.setattr(rewriter.backend.model, "output_layer", None)
    assert results(decode(rewriter, TEXTS)) == results(screened)


def test_an_answer_that_is_cut_is_not_ok(tied, monkeypatch):
    rewriter = loaded(tied, 0, kv=0.1)
    monkeypatch.setattr(rewriter.codec.splitter, "_max_new_tokens", 20)
    assert {(done.status, done.output_tokens) for done in decode(rewriter, TEXTS, strategies="suffix")} == {
        ("truncated", 20)
    }


def test_near_ties_are_sought_among_the_allowed_tokens(tied):
    rewriter = loaded(tied, 0, kv=0.1)
    [done] = decode(rewriter, TEXTS[:1])
    [request] = rewriter.prepare([{"text": TEXTS[0]}], [("", 0)]).requests
    for at, token in enumerate(done.tokens):
        assert rewriter.backend.near_ties(request, done.tokens[:at]) == {token}


def test_a_prefill_starts_the_shape_on_a_model_with_stock_layers(tiny_model):
    prompt = {"user": "{text}", "prefill": '{"title": "A'}
    engine = Engine(tiny_model("gpt2"), prompt, sampling={"json_schema": SCHEMA})
    assert engine._rewriter.backend.info.kernels["layers"] == "stock"
    completions = engine.generate(TEXTS)
    assert_all_fit(completions)
    assert all(json.loads(done.text)["title"].startswith("A") for done in completions)


def test_a_pattern_holds_with_leading_spaces_in_the_tokens(tmp_path):
    pattern = r" (tenant|the landlord) pays \d{2,4}/[a-z ]{1,6}\n"
    folder = save_model(tmp_path, tokenizer=make_tokenizer(pieces="words"))
    completions = Engine(folder, sampling={"regex": pattern, "temperature": 1}).generate(TEXTS)
    assert all(done.status == "ok" and re.fullmatch(pattern, done.text) for done in completions)


def test_the_shape_begins_after_the_reasoning(tmp_path):
    folder = save_model(tmp_path, tokenizer=make_tokenizer(CHAT + "<think>", added=["<think>", "</think>"]))
    sampling = {"json_schema": SCHEMA, "temperature": 5, "max_new_tokens": 300}
    rewriter = Engine(folder, {"user": "{text}", "thinking": True}, sampling=sampling)._rewriter
    texts = [f"Row {number}" for number in range(8)]
    plain = decode(rewriter, texts)
    answered = [done for done in plain if done.status != "truncated"]
    assert_all_fit(answered)
    assert answered and all(done.reasoning for done in answered)
    oracle = oracle_for(rewriter, texts, plain, mistakes=0.1, branches=0.5)
    assert results(decode(rewriter, texts, oracle)) == results(plain)


def test_a_row_whose_matcher_gives_up_is_an_error_and_spoils_no_other(tied, monkeypatch, caplog):
    rewriter = loaded(tied, 0, kv=0.1)
    expected = decode(rewriter, TEXTS[:2])
    constraint = rewriter.backend.loop._constraint
    mask_tree = constraint._mask_tree

    def give_up(matcher, *arguments):
        monkeypatch.undo()
        matcher.consume_token(0)
        mask_tree(matcher, *arguments)

    monkeypatch.setattr(constraint, "_mask_tree", give_up)
    failed, other = rewriter.rewrite([{"text": text} for text in TEXTS[:2]], [("", 0), ("", 1)])
    assert (failed.status, failed.text) == ("error", None) and "too complex" in caplog.text
    assert results([other]) == results(expected[1:])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])  # the second takes the path of a GPU
@pytest.mark.parametrize("vocabulary", [70, 96, 130])
def test_a_mask_leaves_exactly_its_tokens(dtype, vocabulary):
    allowed = np.random.default_rng(0).random((3, 160)) < [[0.1], [0.5], [2]]
    allowed[:, 96:] = False
    logits = torch.randn(3, vocabulary).to(dtype)
    expected = logits.masked_fill(~torch.from_numpy(allowed[:, :vocabulary]), -torch.inf)
    apply_mask(logits, np.packbits(allowed[:, :96], axis=1, bitorder="little").view(np.int32))
    assert torch.equal(logits, expected)


@pytest.mark.parametrize("options", [{}, {"top_k": 20}, {"top_p": 0.999}])
def test_no_draw_takes_a_forbidden_token_although_fewer_are_left_than_top_k(options):
    logits = torch.full((200, 600), -torch.inf)
    logits[:, [7, 300, 599]] = 0
    arguments = logits, Sampling(temperature=2, **options), torch.arange(200), 512
    assert set(draw_tokens(*arguments).tolist()) == {7, 300, 599}
    assert torch.equal(cpu_draws.draw_tokens(*arguments), draw_tokens(*arguments))
