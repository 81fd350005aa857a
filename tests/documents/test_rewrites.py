"""Several rewrites of a row, and the keys that steer an answer."""

from datetime import date

import numpy as np
import pytest

from pipeline import Engine, Job, JobError
from pipeline.config.fields import PromptTemplates
from pipeline.config.job import EngineSettings, load_job
from pipeline.driver.plan import lint_job
from pipeline.requests import BackendInfo, FinishReason, Generation, row_key
from pipeline.rewrite.codec import RowCodec

from ..tiny import CHAT, TEXTS, make_tokenizer
from .scripted import scripted

VARIANTS = {"faq": "{text}\n\nAsk.", "brief": "{text}\n\nShorten it for {reader}."}
BACKEND = BackendInfo(batch_size=1, max_request_tokens=1000, vocabulary=10**6)
REST = {"input.paths": "in", "output.path": "out", "model.name": "a/b"}


def codec_for(prompt, tokenizer=None, **sections):
    settings = EngineSettings(model={"name": "unused"}, prompt=prompt, **sections)
    templates = PromptTemplates.parse(settings.prompt.system, settings.prompt.users_by_key, ["text", "reader"], "text")
    return RowCodec(settings, templates, tokenizer or make_tokenizer(), 500, today=date(2020, 1, 1))


def test_the_first_rewrite_is_that_of_the_lone_prompt_and_the_others_differ(llama):
    sampling = {"temperature": 1, "max_new_tokens": 12}
    rows = [{"text": text, "reader": "children"} for text in TEXTS[:3]]
    alone = Engine(llama, VARIANTS["faq"], sampling=sampling).generate(rows)
    engine = Engine(llama, {"variants": VARIANTS}, sampling=sampling | {"n": 2}, fields=["text", "reader"])

    every = engine.generate(rows)

    assert [(own.prompt, own.sample) for own in every] == [("faq", 0), ("faq", 1), ("brief", 0), ("brief", 1)] * 3
    assert [own.tokens for own in every[::4]] == [own.tokens for own in alone]
    assert len({own.tokens for own in every}) == 12 and alone[0].prompt is alone[0].sample is None
    assert row_key(1, "a", 2, 3) == row_key(1, "a", 2, 3, 0, 0) != row_key(1, "a", 2, 3, 0, 1)


def test_the_rewrites_of_a_piece_start_together_and_a_missing_field_fails_only_its_variant():
    codec = codec_for({"variants": VARIANTS}, sampling={"n": 2}, chunking={"by": "paragraph", "max_tokens": 99})
    rows = [{"text": "One.\n\nA much longer one.", "reader": "us"}, {"text": "Middling.", "reader": None}]
    group = codec.encode(rows, [("", 0), ("", 1)], BACKEND)

    order = [request.messages[-1]["content"].partition("\n")[0] for request in group.in_starting_order()]
    assert order == ["A much longer one."] * 4 + ["Middling."] * 2 + ["One."] * 4
    for request in group.requests:
        group.record(Generation(request.id, np.zeros(1, np.int32), FinishReason.END_TOKEN, "Done."))
    assert [own.status for own in codec.decode(group)] == ["ok"] * 6 + ["invalid_input"] * 2


def test_examples_are_turns_of_the_chat_and_part_of_the_shared_prefix():
    tokenizer = make_tokenizer()
    examples = [{"user": "Fix: teh {braces}", "assistant": "the {braces}"}, {"user": "Fix: 1", "assistant": 1}]
    codec = codec_for({"system": "Be brief.", "user": "Fix: {text}", "examples": examples}, tokenizer)
    [request] = codec.encode([{"text": "adn"}], [("", 0)], BACKEND).requests

    contents = ["Be brief.", "Fix: teh {braces}", "the {braces}", "Fix: 1", "1", "Fix: adn"]
    roles = ["system", "user", "assistant", "user", "assistant", "user"]
    assert request.messages == [{"role": role, "content": text} for role, text in zip(roles, contents, strict=True)]
    expected = tokenizer.apply_chat_template(request.messages, add_generation_prompt=True, tokenize=False)
    assert tokenizer.decode(request.prompt) == expected
    assert "the {braces}" in tokenizer.decode(codec.encoder.prefix)


@pytest.mark.parametrize("pieces", ["bytes", "spaces"])
def test_a_prefill_ends_the_prompt_and_starts_the_output(pieces):
    tokenizer = make_tokenizer(pieces=pieces)
    codec = codec_for({"user": "{text}", "prefill": "In short:"}, tokenizer, sampling={"stop": [":", "!"]})
    group = codec.encode([{"text": "Some text."}], [("", 0)], BACKEND)
    [request] = group.requests
    start, whole = (
        tokenizer.encode(text, add_special_tokens=False) for text in ("In short:", "In short: the rent! No")
    )
    group.record(Generation(request.id, np.array(whole[len(start) :]), FinishReason.STOP_STRING))

    assert tokenizer.decode(request.prompt).endswith("In short:")
    assert codec.decode(group)[0].text == "In short: the rent"


def test_a_prefill_is_refused_where_the_model_reasons_first():
    tokenizer = make_tokenizer()
    tokenizer.chat_template = CHAT + "<think>\n"
    with pytest.raises(JobError, match="reasons before"):
        codec_for({"user": "{text}", "prefill": "So", "thinking": True}, tokenizer)


@pytest.mark.parametrize(
    ("pattern", "reply", "expected", "flags"),
    [
        ("<a>(.*?)</a>", "Sure! Here it is: <a>Two\nlines.</a> <a>More.</a>", "Two\nlines.", ()),
        ("Two.*", "Well. Two words.", "Two words.", ()),
        ("<a>(.*?)</a>", "No tags.", "No tags.", ("not_extracted",)),
        ("<a>(.*?)</a>", "<a> </a>", "<a> </a>", ("not_extracted",)),
        ("(x)?tags", "No tags.", "No tags.", ("not_extracted",)),
    ],
)
def test_extract_takes_the_first_group_or_keeps_and_flags_the_reply(pattern, reply, expected, flags):
    done = scripted(output={"extract": pattern}, checks={"structure": False})("Two lines.", reply)
    assert (done.text, done.flags, done.status) == (expected, flags, "ok")


def test_extract_applies_to_each_piece():
    sections = {"chunking": {"by": "paragraph"}, "checks": {"on_flag": "keep_source"}}
    complete = scripted(output={"extract": "Text: (.*)"}, **sections)
    done = complete("One.\n\nTwo.", lambda piece: "Text: First." if piece == "One." else "Second.")
    assert (done.text, done.flags) == ("First.\n\nTwo.", ("source_kept", "not_extracted"))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"prompt": {"user": "{text}", "variants": VARIANTS}}, "takes the place of user"),
        ({"prompt.variants": ["{text}"]}, "give each prompt a name"),
        ({"prompt.variants": {"a/b": "{text}"}}, "plain names"),
        ({"prompt.variants": {"a": "{text}", "A": "{text}"}}, "more than their case"),
        ({"prompt.variants": {}}, "must not be empty"),
        ({"prompt": {"system": "Hi."}}, "prompt.user is required"),
        ({"prompt": {"user": "{text}", "examples": [{"user": "a", "asistant": "b"}]}}, "lacks its 'assistant'"),
        ({"prompt": {"user": "{text}", "examples": ["a"]}}, "have 'user' and 'assistant'"),
        ({"prompt.user": "{text}", "output.extract": "(a"}, "output.extract must be a regular expression"),
        ({"prompt.user": "{text}", "sampling.n": 0}, "sampling.n must"),
    ],
)
def test_a_wrong_key_is_named_with_its_fix(overrides, message):
    with pytest.raises(JobError, match=message):
        Job.load(None, REST | overrides)


def test_one_way_of_giving_the_prompt_overrides_the_other(tmp_path):
    (tmp_path / "job.yaml").write_text("model: {name: a/b}\nprompt:\n  variants: {b: '{text}', a: 'Fix {text}'}")
    assert load_job(tmp_path / "job.yaml", {}, ["input", "output", "prompt"]).rewrites == [("b", 0), ("a", 0)]
    assert not Job.load(tmp_path / "job.yaml", REST | {"prompt.user": "{text}"}).has_several_rewrites


def test_a_job_is_told_when_its_rewrites_cost_more_than_they_need_to():
    def warnings(overrides):
        return " ".join(lint_job(Job.load(None, REST | overrides)))

    assert "Start each variant with {text}" in warnings({"prompt.variants": {"a": "Ask: {text}", "b": "Sum: {text}"}})
    assert "greedy samples" in warnings({"prompt.variants": VARIANTS, "sampling.n": 2})
    assert not warnings({"prompt.variants": VARIANTS, "sampling": {"n": 2, "temperature": 1}})
