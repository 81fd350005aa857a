"""Every strategy in the real loop."""

from collections import Counter
from datetime import date
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare

from pipeline import Engine, JobError
from pipeline.backends.native import load_native
from pipeline.config.fields import PromptTemplates
from pipeline.config.job import EngineSettings
from pipeline.config.speculation import REGISTRY, Speculation
from pipeline.drafting.models.cost import PassCost
from pipeline.drafting.protocol import DraftPrices
from pipeline.engine import speculator

from ..heads import train_head
from ..tiny import TEXTS, chat_tokens, make_tokenizer, save_model, save_relative, stock
from .harness import decode, results

# A bonus for tokens that have stood before makes a random model repeat itself, which lookups need.
SAMPLINGS = [{}, {"presence_penalty": -6}, {"temperature": 0.6, "top_k": 20, "presence_penalty": -6}]
SMALL_NGRAMS = {"ngram_size_n": 2, "ngram_size_m": 3}
CHAINS = [
    *([name] for name in REGISTRY),
    [{"name": "nasd", "storage": "one-level", "stop_if_unknown": True, "filler_top_k": 1}],
    ["ngram-map-k4v", "ngram-mod", "eagle3"],
    ["ngram-simple", "draft", "suffix"],
    ["auto"],
]


@pytest.fixture(scope="module")
def models(llama, tmp_path_factory):
    return {
        "draft_model": str(save_relative(tmp_path_factory.mktemp("relative"), llama, noise=0.01)),
        "eagle3_head": str(train_head(tmp_path_factory.mktemp("head"), llama)),
    }


def load(folder, speculation, kv="auto", **sampling):
    sections = EngineSettings(
        model={"name": folder},
        prompt={"user": "Follow each of these instructions with care:\n{text}"},
        sampling={"stop_loops": False, "max_new_tokens": 40, **sampling},
        speculation=speculation,
        workers={"kv_cache_mb": kv, "batch_size": 8},
    )
    templates = PromptTemplates.parse(None, sections.prompt.user, ["text"], "text")
    return load_native(sections, templates, torch.device("cpu"), today=date.today())


def accepted(completions):
    return sum((Counter(done.accepted_by_strategy) for done in completions), Counter())


def acceptance(completions):
    return sum(done.accepted_tokens for done in completions) / sum(done.drafted_tokens for done in completions)


def test_every_strategy_chain_and_tree_gives_the_text_of_plain_decoding(llama, models):
    loaded = cache(lambda sampling, kv: load(llama, models, kv, **SAMPLINGS[sampling]))
    totals = [Counter() for _ in CHAINS]

    @settings(max_examples=10)
    @given(
        texts=st.lists(st.text("abc de.\n", min_size=1, max_size=60).filter(str.strip), min_size=1, max_size=5),
        sampling=st.sampled_from([1, 2, 0]),
        kv=st.sampled_from(["auto", 0.13]),  # 16 pages: rows must wait and be preempted
        rows=st.integers(1, 5),
        pass_tokens=st.integers(8, 80),
        limit=st.sampled_from([40, 23, 7, 2, 1]),
        shape=st.fixed_dictionaries(
            {
                "n_max": st.sampled_from([6, 1, 12]),
                "p_min": st.sampled_from([0.0, 0.2]),
                "p_split": st.sampled_from([0.1, 0.0, 1.0]),
                "min_acceptance_rate": st.sampled_from([0.0, 0.6]),
                "budget": st.sampled_from(["off", "auto"]),
            }
        ),
    )
    def check(texts, sampling, kv, rows, pass_tokens, limit, shape):
        rewriter = loaded(sampling, kv)
        plain = decode(loaded(sampling, "auto"), texts, rows=1, limit=limit)
        for chain, total in zip(CHAINS, totals, strict=True):
            own = {"strategies": chain, "n_min": 0, **SMALL_NGRAMS, **models, **shape}
            drafted = decode(rewriter, texts, rows=rows, pass_tokens=pass_tokens, limit=limit, **own)
            assert results(drafted) == results(plain)
            assert all(done.output_tokens == done.steps + done.accepted_tokens for done in drafted)
            total += accepted(drafted)

    check()
    assert all(totals) and set().union(*totals[: len(REGISTRY)]) == set(REGISTRY)
    assert all(len(total) > 1 for total in totals[-3:])


@pytest.mark.parametrize("sampling", [{}, {"repetition_penalty": 1.5}, {"temperature": 1.0, "top_p": 0.9}])
def test_the_target_as_its_own_draft_model_is_always_right(llama, sampling):
    own = {"strategies": "draft", "draft_model": str(llama), "p_min": 0, "p_split": 1}
    completions = decode(load(llama, own, **sampling), TEXTS * 2, rows=3, pass_tokens=30, **own)
    assert acceptance(completions) == 1.0
    assert sum(done.steps for done in completions) < sum(done.output_tokens for done in completions) / 5


def test_each_branch_of_a_tree_goes_on_as_the_draft_model_would(llama):
    own = {"strategies": "draft", "draft_model": str(llama), "p_min": 0, "p_split": 0.11, "n_max": 30}
    rewriter = load(llama, own)
    loop = rewriter.backend.new_loop(Speculation(**own, budget="off"), 2)
    loop.add(rewriter.prepare([{"text": text} for text in TEXTS[:2]], [("", 0)] * 2).requests)
    loop.step()
    history, slots = loop._rows.history, loop._rows.live
    drafts, _ = loop._chain.draft(history, slots, np.array([9, 9], np.int32), DraftPrices())
    for row, slot in enumerate(slots):
        tokens, depths = drafts.tokens[row, : drafts.counts[row]].tolist(), drafts.depths[row].tolist()
        path, known, checked = [], history.tokens[slot, : history.lengths[slot]].tolist(), []
        for node, token in enumerate(tokens):
            if depths[node] > len(path):  # a first child
                assert token == stock(llama)[0](torch.tensor([known + path])).logits[0, -1].argmax()
                checked.append(node + 1 != depths[node])
            path[depths[node] - 1 :] = [token]
        assert any(checked) and len(tokens) <= 30, depths


def test_branches_gain_where_the_draft_model_is_often_wrong(llama, tmp_path):
    own = {"strategies": "draft", "draft_model": str(save_relative(tmp_path, llama, noise=0.03)), "p_min": 1}
    rewriter = load(llama, own)
    chain, tree = (sum(done.steps for done in decode(rewriter, TEXTS, p_split=split, **own)) for split in (1, 0.05))
    assert tree < 0.95 * chain


def test_sampling_with_another_draft_model_keeps_the_targets_distribution(llama, tmp_path):
    draft = str(save_relative(tmp_path, llama, noise=0.01))
    own = {"strategies": "draft", "draft_model": draft, "p_min": 0, "budget": "off"}
    sampling = {"temperature": 1.0, "top_k": 3, "max_new_tokens": 3}
    completions = Engine(llama, sampling=sampling, speculation=own).generate([TEXTS[1]] * 1500)

    def followers(path):
        top = stock(llama)[0](torch.tensor([chat_tokens(llama, TEXTS[1]) + list(path)])).logits[0, -1].topk(3)
        return zip(top.indices.tolist(), top.values.double().softmax(0).tolist(), strict=True)

    expected = {(first, second): p * q for first, p in followers([]) for second, q in followers([first])}
    seen = Counter(done.tokens[:2] for done in completions)
    assert chisquare([seen[pair] for pair in expected], [1500 * share for share in expected.values()]).pvalue > 0.001
    assert 0.1 < acceptance(completions) < 0.9


@pytest.mark.parametrize("padded", ["target", "draft"])
def test_vocabularies_may_differ_in_padding(llama, tmp_path, padded):
    wider = save_relative(tmp_path, llama, extra_tokens=200)
    target, draft = (wider, llama) if padded == "target" else (llama, wider)
    own = {"strategies": "draft", "draft_model": str(draft), "p_min": 0, "n_max": 3}
    rewriter = load(target, own, presence_penalty=0.5)
    completions = decode(rewriter, TEXTS, **own)
    assert results(completions) == results(decode(rewriter, TEXTS)) and accepted(completions)


def test_a_draft_model_takes_no_pages_from_the_longest_row(llama):
    own = {"strategies": "draft", "draft_model": str(llama)}
    plain, drafted = (load(llama, speculation, kv=0.1) for speculation in ({}, own))
    assert results(decode(drafted, TEXTS, **own)) == results(decode(plain, TEXTS))
    assert drafted.backend.capacity.pages == plain.backend.capacity.pages


def test_another_tokenizer_is_refused(llama, tmp_path):
    save_model(tmp_path, tokenizer=make_tokenizer(pieces="words"))
    with pytest.raises(JobError, match="another tokenizer"):
        load(llama, {"draft_model": str(tmp_path)})


def test_a_row_that_outgrows_the_draft_model_goes_on_without_it(llama, tmp_path):
    own = {"strategies": "draft", "p_min": 0, "p_split": 1}
    own["draft_model"] = str(save_relative(tmp_path, llama, max_position_embeddings=75))
    rewriter = load(llama, own)
    short, long = completions = decode(rewriter, [TEXTS[1], TEXTS[0] * 3], **own)
    assert results(completions) == results(decode(rewriter, [TEXTS[1], TEXTS[0] * 3]))
    assert 0 < short.accepted_tokens == short.drafted_tokens <= 76 - short.prompt_tokens < 40
    assert not long.drafted_tokens


def test_a_poor_strategy_pauses_and_is_tried_again(llama):
    own = {"strategies": "nasd", "budget": "off", "min_acceptance_rate": 0.9}
    rewriter = load(llama, own, max_new_tokens=100)
    rewriter.backend.reconfigure(Speculation(**own), 1)
    [paused] = rewriter.rewrite([{"text": TEXTS[0]}], [("", 0)])
    pauses = rewriter.backend.stats().pauses_by_strategy
    [free] = decode(rewriter, TEXTS[:1], strategies="nasd")
    assert pauses["nasd"] >= 2
    assert 64 <= paused.drafted_tokens < free.drafted_tokens / 2


class TestAuto:
    def run(self, llama, cost):
        own = {"draft_model": str(llama), "p_min": 0}
        rewriter = load(llama, own)
        [draft_model] = rewriter.backend.speculator._draft_models.values()
        draft_model.cost = cost
        rewriter.backend.reconfigure(Speculation(**own), 1)
        completions = rewriter.rewrite([{"text": text} for text in TEXTS], [("", 0)] * 5)
        return accepted(completions), rewriter.backend.stats().strategy_notes

    def test_it_takes_a_model_that_is_right_and_cheap(self, llama):
        counts, notes = self.run(llama, PassCost(0, 0))
        assert counts["draft"] > 100 and notes["draft"].startswith("asked in") and "suffix" in notes

    @pytest.mark.parametrize("cost", [PassCost(100, 0), PassCost(0, 0, key=1)])
    def test_it_leaves_one_that_costs_more_than_it_could_gain(self, llama, cost):
        counts, notes = self.run(llama, cost)
        assert not counts["draft"] and notes["draft"].startswith("not used")

    def test_it_asks_only_for_the_rows_that_the_models_kv_cache_holds(self, llama):
        own = {"draft_model": str(llama), "p_min": 0}
        rewriter = load(llama, own)
        [draft_model] = rewriter.backend.speculator._draft_models.values()
        draft_model.cost = PassCost(0, 0)
        draft_model.runner.pages = 10  # for one row of the eight
        completions = decode(rewriter, [TEXTS[0]] * 8, strategies="auto", budget="auto", **own)
        selector = rewriter.backend.loop._chain._entries[1].selector
        assert accepted(completions)["draft"] and selector._asked < selector._eligible / 2

    def test_it_leaves_one_that_does_not_fit_but_a_named_one_is_refused(self, llama, monkeypatch):
        monkeypatch.setattr(speculator, "memory_left", lambda *_: 1000)
        own = {"draft_model": str(llama)}
        assert "memory" in load(llama, own).backend.new_loop(Speculation(**own)).notes()["draft"]
        with pytest.raises(JobError, match="doesn't fit"):
            load(llama, {"strategies": "draft", **own})
