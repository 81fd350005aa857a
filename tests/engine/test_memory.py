"""Running out of memory costs time, and never a row or its text."""

from dataclasses import replace
from itertools import count

import pytest
import torch

from pipeline import Engine
from pipeline.drafting.lookup.nasd import Nasd
from pipeline.drafting.models.eagle3 import Eagle3Head
from pipeline.engine.backoff import MemoryBackoff
from pipeline.model.step import PAGE

from ..tiny import TEXTS
from .harness import decode, load, oracle_for, results
from .test_eagle3 import save_head, target  # noqa: F401


def failing_at(calls, function):
    counter = count()

    def call(*arguments):
        if next(counter) in calls:
            raise torch.OutOfMemoryError
        return function(*arguments)

    return call


def watch_steps(rewriter, monkeypatch):
    steps, forward = [], rewriter.backend.runner.forward
    monkeypatch.setattr(rewriter.backend.runner, "forward", lambda step: steps.append(step) or forward(step))
    return steps


def test_the_pass_grows_back_after_one_failure(llama, monkeypatch):
    rewriter = load(llama, max_new_tokens=40, presence_penalty=-50)
    texts = [f"{number} {text}" for number, text in enumerate(TEXTS * 8)]
    expected = decode(rewriter, texts)
    runner = rewriter.backend.runner
    monkeypatch.setattr(runner, "forward", failing_at({5}, runner.forward))
    steps = watch_steps(rewriter, monkeypatch)
    assert results(decode(rewriter, texts)) == results(expected)
    assert len(steps[6].tokens) == 4 and max(len(step.tokens) for step in steps[6:]) >= 32


def test_a_lasting_shortage_wastes_ever_fewer_steps_and_warns_once_for_each_size(caplog):
    backoff = MemoryBackoff(2048)
    limits = []
    for _ in range(20_000):
        limits.append(backoff.limit)
        if backoff.limit > 600:
            backoff.note_failure(backoff.limit)
        else:
            backoff.note_success()
    assert min(limits) == 512 and 2 < sum(limit > 600 for limit in limits) < 15
    assert caplog.text.count("Out of memory") == 2


def test_a_failed_copy_of_the_prefixs_last_page_is_made_again(llama, monkeypatch, caplog):
    engine = Engine(llama, "Follow each of these instructions with care:\n{text}", sampling={"max_new_tokens": 9})
    expected = engine.generate(TEXTS)
    runner, prefix = engine._rewriter.backend.runner, engine._rewriter.backend.prefix
    assert len(prefix) % PAGE
    engine._rewriter.backend.loop.forget_prefixes()
    runner._cache.values.normal_()  # or they would still hold the earlier copies
    monkeypatch.setattr(runner, "copy_pages", failing_at({0}, runner.copy_pages))
    assert results(engine.generate(TEXTS)) == results(expected) and "Out of memory" in caplog.text


@pytest.mark.parametrize("failing", [{2}, range(10**6)])
def test_a_head_that_runs_out_of_memory_costs_only_its_drafts(tmp_path, target, monkeypatch, caplog, failing):  # noqa: F811
    save_head(tmp_path, target, "specforge")
    speculation = {"strategies": ["eagle3", "nasd"], "eagle3_head": tmp_path, "budget": "off"}
    engine = Engine(target, sampling={"max_new_tokens": 9}, speculation=speculation)
    expected = engine.generate(TEXTS[:2])
    monkeypatch.setattr(Eagle3Head, "store", failing_at(failing, Eagle3Head.store))
    observed, observe = [], Nasd.observe
    monkeypatch.setattr(Nasd, "observe", lambda *arguments: observed.append(observe(*arguments)))

    completions = engine.generate(TEXTS[:2])

    assert results(completions) == results(expected) and caplog.text.count("strategy ran out of memory") == 1
    assert len(observed) == max(done.steps for done in completions)


def test_drafts_keep_to_the_room_for_logits(llama, monkeypatch):
    rewriter = load(llama, max_new_tokens=20)
    plain = decode(rewriter, TEXTS)
    rewriter.backend.capacity = replace(rewriter.backend.capacity, samples=12)
    steps = watch_steps(rewriter, monkeypatch)
    assert results(decode(rewriter, TEXTS, oracle_for(rewriter, TEXTS, plain))) == results(plain)
    assert max(len(step.sampled) for step in steps) == 12
