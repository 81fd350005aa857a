from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline import JobError
from pipeline.drafting.protocol import History
from pipeline.engine.keep_bias import KeepBias
from pipeline.requests import Request

from ..tiny import TEXTS, chat_tokens, stock
from .harness import decode, load, oracle_for, results

END = "$"
BIAS = 5  # with it, the tiny model copies about half of the time
SAMPLINGS = [{}, {"temperature": 0.9, "top_k": 12, "repetition_penalty": 1.2}]


@cache
def loaded(folder, bias, sampling=0, kv="auto"):
    return load(
        folder, editing={"keep_bias": bias}, max_new_tokens=60, workers={"kv_cache_mb": kv}, **SAMPLINGS[sampling]
    )


def favoured_after(source, reply):
    """With a character for a token: the favoured token, and the one that the drafters are pointed to."""
    prompt, source, reply = (np.array(list(text.encode()), np.int32) for text in (f"<<{source}>>", source, reply))
    history = History.of_one_row(np.append(prompt, reply), len(prompt) + len(reply), len(prompt))
    keep_bias, logits = KeepBias(2.5, ord(END), 1), torch.zeros(1, 128)
    keep_bias.begin(history, np.zeros(1, np.int32), [Request(0, prompt, 99, source=source)])
    keep_bias.apply_to_row(logits, 0)
    assert logits.sum() == logits.max() == 2.5
    return chr(logits.argmax()), chr(prompt[history.places[0]])


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("", "a"),
        ("abc", "d"),
        ("abc12", "d"),  # an insertion
        ("abc1e", "f"),  # a replacement
        ("abcg", "h"),  # a deletion
        ("abcx", "d"),  # one token says too little to jump far
        ("abcvwx", "y"),  # a dropped sentence
        ("12h3a", "b"),  # a preamble that happens to use a word of the source
        ("abcjd", "e"),  # an inserted word that also comes later
        ("abcdefghiabc", "d"),
    ],
)
def test_the_place_is_found_again_after_an_edit(reply, expected):
    assert favoured_after("abcdefghijklmnopqrstuvwxyz", reply) == (expected, expected)


def test_of_two_equal_passages_the_next_is_taken():
    assert favoured_after("abc1xyzabc2xyzabc3", "abc1xyz-abc")[0] == "2"


def test_the_end_is_favoured_after_the_source_and_stays_so():
    assert [favoured_after("abcd", reply)[0] for reply in ("abcd", "abcd12")] == [END, END]


def test_a_large_bias_copies_the_source_and_the_drafter_knows_where_it_is(llama):
    texts = [text for text in TEXTS if len(text) < 60]
    copies = decode(loaded(llama, 100), texts, strategies="suffix")
    assert [(done.text, done.status) for done in copies] == [(text, "ok") for text in texts]
    assert all(done.steps <= 2 + done.output_tokens // 8 for done in copies)


def test_the_bias_is_added_to_the_stock_model_s_logit(llama):
    model, tokenizer = stock(llama)
    for text in TEXTS:
        with torch.no_grad():
            logits = model(torch.tensor([chat_tokens(llama, text)])).logits[0, -1]
        first = tokenizer.encode(text, add_special_tokens=False)[0]
        gap = float(logits.max() - logits[first])
        rewriter = loaded(llama, 100)
        for bias, expected in (gap - 0.01, logits.argmax()), (gap + 0.01, first):
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(rewriter.backend, "_bias", bias)
                assert decode(rewriter, [text])[0].tokens[0] == expected


@settings(max_examples=30)
@given(
    texts=st.lists(st.text("abc de.", min_size=1, max_size=50).filter(str.strip), min_size=1, max_size=5, unique=True),
    sampling=st.integers(0, len(SAMPLINGS) - 1),
    rows=st.integers(1, 5),
    pass_tokens=st.integers(8, 80),
    seed=st.integers(0, 3),
)
def test_text_depends_on_neither_drafts_nor_batching(llama, texts, sampling, rows, pass_tokens, seed):
    plain = decode(loaded(llama, BIAS, sampling), texts, rows=1, seed=seed)
    rewriter = loaded(llama, BIAS, sampling, kv=0.1)
    oracle = oracle_for(rewriter, texts, plain, mistakes=0.15, branches=0.5, seed=seed)
    assert results(decode(rewriter, texts, oracle, rows=rows, pass_tokens=pass_tokens, seed=seed)) == results(plain)


def test_a_server_refuses_a_bias_but_takes_minimal_edits(job_with):
    server = {"backend.name": "endpoint", "backend.url": "http://127.0.0.1:1/v1", "editing.minimal": True}
    assert job_with(server).editing.minimal
    with pytest.raises(JobError, match=r"editing\.keep_bias doesn't work with the backend endpoint"):
        job_with(server | {"editing.keep_bias": 2})
