from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ..tiny import TEXTS, chat_tokens, generate, save_model, stock
from .harness import decode, load, oracle_for, results

SAMPLINGS = [
    {},
    {"temperature": 0.8},
    {"temperature": 1.3, "top_k": 12, "top_p": 0.8},
    {"repetition_penalty": 1.7, "presence_penalty": 0.6},
    {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.3},
]
loaded = cache(
    lambda folder, index, kv: load(folder, max_new_tokens=40, workers={"kv_cache_mb": kv}, **SAMPLINGS[index])
)


@settings(max_examples=60)
@given(
    texts=st.lists(
        st.text("abc de.\n", min_size=1, max_size=60).filter(str.strip), min_size=1, max_size=6, unique=True
    ),
    sampling=st.integers(0, len(SAMPLINGS) - 1),
    kv=st.sampled_from(["auto", 0.1]),  # 0.1 MB is 12 pages: rows must wait and be preempted
    rows=st.integers(1, 6),
    pass_tokens=st.integers(8, 80),
    branches=st.sampled_from([0.0, 0.5]),
    seed=st.integers(0, 3),
)
def test_text_depends_on_neither_drafts_nor_batching_nor_memory(
    llama, texts, sampling, kv, rows, pass_tokens, branches, seed
):
    plain = decode(loaded(llama, sampling, "auto"), texts, rows=1, seed=seed)
    rewriter = loaded(llama, sampling, kv)
    oracle = oracle_for(rewriter, texts, plain, mistakes=0.15, branches=branches, seed=seed)

    drafted = decode(rewriter, texts, oracle, rows=rows, pass_tokens=pass_tokens, seed=seed)

    assert results(drafted) == results(plain)
    assert all(done.output_tokens == done.steps + done.accepted_tokens for done in drafted)
    assert sum(done.accepted_tokens for done in drafted) > 0 or max(done.output_tokens for done in plain) < 8


def test_a_right_draft_is_accepted_whole(llama):
    rewriter = loaded(llama, 0, "auto")
    plain = decode(rewriter, TEXTS)
    for done in decode(rewriter, TEXTS, oracle_for(rewriter, TEXTS, plain, depth=9)):
        assert done.accepted_tokens == done.drafted_tokens
        assert done.steps == -(-done.output_tokens // 10)


def test_a_side_branch_is_accepted_as_far_as_the_first(llama):
    rewriter = loaded(llama, 0, "auto")
    plain = decode(rewriter, TEXTS)
    for done in decode(rewriter, TEXTS, oracle_for(rewriter, TEXTS, plain, depth=4, branches=1.0)):
        assert done.steps == -(-done.output_tokens // 5)
        assert done.drafted_tokens > done.accepted_tokens


def test_penalties_act_on_every_accepted_token(llama):
    rewriter = load(llama, max_new_tokens=60, repetition_penalty=1.8)
    expected = [generate(llama, text, 60, repetition_penalty=1.8) for text in TEXTS]
    oracle = oracle_for(rewriter, TEXTS, decode(rewriter, TEXTS), depth=39)
    assert [list(done.tokens) for done in decode(rewriter, TEXTS, oracle)] == expected
    assert expected != [generate(llama, text, 60) for text in TEXTS]


def test_a_large_presence_penalty_forbids_repeats_of_the_output_only(llama):
    rewriter = load(llama, max_new_tokens=100, presence_penalty=1000)
    completions = decode(rewriter, TEXTS, oracle_for(rewriter, TEXTS, decode(rewriter, TEXTS), depth=39))
    assert all(len(set(done.tokens)) == len(done.tokens) for done in completions)
    assert set(completions[0].tokens) & set(chat_tokens(llama, TEXTS[0]))


class TestEndsInsideAnAcceptedDraft:
    """The oracle drafts straight past each end."""

    text = TEXTS[0]

    @pytest.fixture
    def endless(self, llama):
        [done] = decode(loaded(llama, 0, "auto"), [self.text])
        assert done.output_tokens == 40
        return done

    def both_ways(self, rewriter, endless):
        [plain] = decode(rewriter, [self.text])
        [drafted] = decode(rewriter, [self.text], oracle_for(rewriter, [self.text], [endless], depth=39))
        assert results([drafted]) == results([plain])
        assert drafted.steps == 1 < plain.steps
        return drafted

    def test_any_end_of_text_token(self, tmp_path, endless):
        at = next(at for at in range(8, 40) if endless.tokens[at] not in endless.tokens[:at])
        later = next(token for token in endless.tokens[at:] if token not in endless.tokens[: at + 1])
        folder = save_model(tmp_path, eos_token_id=[1, later, endless.tokens[at]])
        done = self.both_ways(load(folder, max_new_tokens=40), endless)
        assert (done.tokens, done.status) == (endless.tokens[: at + 1], "ok")
        assert done.text == stock(folder)[1].decode(endless.tokens[:at], skip_special_tokens=True)

    def test_a_stop_string_of_several_tokens(self, llama, endless):
        tokenizer = stock(llama)[1]
        stop = tokenizer.decode(endless.tokens[12:16])[1:]
        done = self.both_ways(load(llama, max_new_tokens=40, stop=["never there", stop]), endless)
        assert (done.text, done.status) == (endless.text[: endless.text.index(stop)], "ok")
        assert stop in tokenizer.decode(done.tokens) and stop not in tokenizer.decode(done.tokens[:-1])

    def test_the_token_limit(self, llama, endless):
        done = self.both_ways(load(llama, max_new_tokens=13), endless)
        assert (done.tokens, done.status) == (endless.tokens[:13], "truncated")

    def test_the_context_limit(self, llama, endless):
        done = self.both_ways(load(llama, model={"max_context": endless.prompt_tokens + 7}), endless)
        assert (done.tokens, done.status) == (endless.tokens[:7], "truncated")
        assert "context" in done.error
