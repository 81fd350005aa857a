from datetime import date

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline import JobError
from pipeline.config.fields import PromptTemplates
from pipeline.config.job import EngineSettings
from pipeline.requests import BackendInfo, FinishReason, Generation
from pipeline.rewrite.codec import RowCodec
from pipeline.rewrite.outputs import OutputDecoder
from pipeline.rewrite.reasoning import ReasoningParser

from ..tiny import CHAT, TEXTS, make_tokenizer

THINK = ["<think>", "</think>"]
SWITCHABLE = CHAT + "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
ALWAYS_THINKING = CHAT + "<think>\n"


def codec_for(tokenizer, user="Fix: {text}", *, stop=(), truncate=False, **prompt):
    settings = EngineSettings(model={"name": "unused"}, prompt={"user": user, **prompt}, sampling={"stop": stop})
    templates = PromptTemplates.parse(settings.prompt.system, user, ["text", "more"], "text")
    return RowCodec(settings, templates, tokenizer, 200, today=date(2020, 2, 29), truncate=truncate)


def encoded(codec, text, more=""):
    backend = BackendInfo(batch_size=1, max_request_tokens=1000, vocabulary=10**6)
    return codec.encode([{"text": text, "more": more}], [("", 0)], backend)


def prompt_of(codec, text, more=""):
    return encoded(codec, text, more).requests[0].prompt.tolist()


def completed(codec, tokenizer, output, text="x"):
    tokens = [*tokenizer.encode(output, add_special_tokens=False), 1]
    group = encoded(codec, text)
    group.record(Generation(group.requests[0].id, np.array(tokens), FinishReason.END_TOKEN, steps=1))
    return codec.decode(group)[0]


def test_a_request_has_its_prompt_as_messages_too_with_the_document_as_it_is():
    document = "An <|end|> of {text}."
    [request] = encoded(codec_for(make_tokenizer(), system="Be brief."), document).requests
    assert request.messages == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": f"Fix: {document}"},
    ]


def test_a_backends_text_loses_its_reasoning_and_ends_at_a_stop_string_as_tokens_do():
    codec = codec_for(make_tokenizer(ALWAYS_THINKING, added=THINK), thinking=True, stop=["STOP"])
    group = encoded(codec, "x")
    text = "Hm.\n</think>\n\nDone.STOP And more."
    group.record(Generation(group.requests[0].id, np.zeros(9, np.int32), FinishReason.STOP_STRING, text))
    [done] = codec.decode(group)
    assert (done.reasoning, done.text, done.status, done.output_tokens) == ("Hm.", "Done.", "ok", 9)


@pytest.mark.parametrize("pieces", ["bytes", "spaces"])
def test_a_chat_prompt_equals_that_of_transformers_and_has_one_bos(pieces):
    tokenizer = make_tokenizer(pieces=pieces)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"Fix: {TEXTS[0]}"}]
    prompt = prompt_of(codec_for(tokenizer, system="Be brief."), TEXTS[0])
    assert prompt == tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert prompt.count(0) == 1


@pytest.mark.parametrize("user", ["{text}", "<|begin|>{text}"])
def test_a_base_models_prompt_has_one_bos(user):
    assert prompt_of(codec_for(make_tokenizer(None), user), "a").count(0) == 1


@pytest.mark.parametrize("template", [SWITCHABLE, None])
@pytest.mark.parametrize("pieces", ["bytes", "spaces"])
def test_control_tokens_and_braces_in_a_document_stay_text(template, pieces):
    tokenizer = make_tokenizer(template, added=THINK, pieces=pieces)
    codec, controls = codec_for(tokenizer, "Fix: {text}{more}"), set(tokenizer.added_tokens_decoder)
    clean = prompt_of(codec, "x")

    @given(
        st.lists(
            st.sampled_from(["<|end|>", "<|turn|>", "</think>", "{text}", "{{", " a", "\n", "<|", "end|>"]), max_size=6
        ),
        st.integers(0, 30),
    )
    def check(parts, cut):
        document = "x" + "".join(parts)
        prompt = prompt_of(codec, document[: cut + 1], document[cut + 1 :])
        assert [token for token in prompt if token in controls] == [token for token in clean if token in controls]
        assert tokenizer.decode(prompt) == tokenizer.decode(clean).replace("Fix: x", f"Fix: {document}")

    check()


def test_added_tokens_that_are_ordinary_text_are_kept():
    tokenizer = make_tokenizer(added=["<table>"])
    assert tokenizer.convert_tokens_to_ids("<table>") in prompt_of(codec_for(tokenizer), "<table>")


def test_a_template_gets_its_arguments_and_the_runs_date():
    tokenizer = make_tokenizer("{{ tone }} {{ strftime_now('%d %B') }}" + CHAT)
    assert tokenizer.decode(prompt_of(codec_for(tokenizer, template_kwargs={"tone": "dry"}), "a")).startswith(
        "dry 29 February"
    )


def test_a_template_that_refuses_a_system_message_is_explained():
    template = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}" + CHAT
    with pytest.raises(JobError, match=r"No system role.*prompt\.user"):
        codec_for(make_tokenizer(template), system="Hello")


def test_a_template_that_drops_the_system_message_is_refused():
    tokenizer = make_tokenizer(CHAT.replace("in messages", "in messages if message.role != 'system'"))
    assert "Fix: a" in tokenizer.decode(prompt_of(codec_for(tokenizer), "a"))
    with pytest.raises(JobError, match=r"leaves out the system message.*prompt\.user"):
        codec_for(tokenizer, system="Hello")


def test_a_template_that_takes_only_parts_gets_the_text_as_one():
    parts = "{% for part in message.content %}{{ part.text }}{% endfor %}"
    codec = codec_for(make_tokenizer(CHAT.replace("{{ message.content }}", parts)), system="Hello")
    assert prompt_of(codec, "a") == prompt_of(codec_for(make_tokenizer(), system="Hello"), "a")


def test_a_truncated_document_keeps_its_start_the_prompts_end_and_room_to_answer():
    tokenizer = make_tokenizer()
    codec, text = codec_for(tokenizer, "{text} Now fix it.", truncate=True), TEXTS[0] * 500
    [request] = encoded(codec, text).requests
    prompt = tokenizer.decode(request.prompt)
    assert TEXTS[0] in prompt and prompt.endswith(" Now fix it.<|end|>\n<|turn|>assistant\n")
    assert "input_truncated" in completed(codec, tokenizer, "a", text).flags and request.max_new_tokens > 80


@pytest.mark.parametrize("more", ["", "a " * 50])
def test_a_document_that_only_just_fits_is_truncated_too(more):
    tokenizer = make_tokenizer()
    codec = codec_for(tokenizer, "{more}{text}", truncate=True)
    room = (200 - len(codec.encoder.encode([{"text": "", "more": more}])[0])) // 2
    for words in range(1, 220, 3):
        group = encoded(codec, " a" * words, more)
        [whole] = codec.encoder.encode([{"text": " a" * words, "more": more}])
        assert group.requests[0].max_new_tokens >= room
        assert group.rows[0].pieces[0].is_shortened == (len(whole) > 200 - room)


@pytest.mark.parametrize("template", [SWITCHABLE, ALWAYS_THINKING])
def test_thinking_is_off_unless_asked_for(template):
    tokenizer = make_tokenizer(template, added=THINK)
    assert tokenizer.decode(prompt_of(codec_for(tokenizer), "a")).split()[-2:] == THINK
    assert "</think>" not in tokenizer.decode(prompt_of(codec_for(tokenizer, thinking=True), "a"))


@pytest.mark.parametrize(
    ("template", "thinking", "output", "expected"),
    [
        (SWITCHABLE, True, "<think>\nHm. STOP\n</think>\n\n Yes. STOP no", (" Yes. ", "Hm. STOP", "ok")),
        (ALWAYS_THINKING, True, "Hm.\n</think>\n\nYes.", ("Yes.", "Hm.", "ok")),
        (SWITCHABLE, False, "<think>Hm.</think>Yes.", ("Yes.", None, "ok")),
        (SWITCHABLE, True, "<think>Hm.", (None, "Hm.", "truncated")),
        (SWITCHABLE, True, "\nNo need. ", ("\nNo need. ", None, "ok")),
    ],
)
def test_reasoning_never_lands_in_the_text(template, thinking, output, expected):
    tokenizer = make_tokenizer(template, added=THINK)
    done = completed(codec_for(tokenizer, thinking=thinking, stop=["STOP"]), tokenizer, output)
    assert (done.text, done.reasoning, done.status) == expected


def test_a_model_that_does_not_reason_may_write_about_it():
    tokenizer = make_tokenizer()
    assert completed(codec_for(tokenizer), tokenizer, "<think> is a tag").text == "<think> is a tag"
    with pytest.raises(JobError, match=r"prompt\.thinking"):
        codec_for(tokenizer, thinking=True)


@pytest.mark.parametrize("pieces", ["bytes", "spaces"])
def test_a_stop_string_is_seen_at_the_token_that_completes_it(pieces):
    tokenizer, text = make_tokenizer(pieces=pieces), TEXTS[4] + " ☃ " * (pieces == "bytes") + TEXTS[2]
    tokens = np.array(tokenizer.encode(text, add_special_tokens=False))

    @given(st.integers(0, len(text) - 1), st.integers(1, 30))
    def check(start, length):
        stop = text[start : start + length]
        decoder = OutputDecoder(tokenizer, [stop], ReasoningParser())
        suspects, ends = decoder.stop_suspects(len(tokenizer)), range(1, len(tokens) + 1)
        seen = next(end for end in ends if suspects[tokens[end - 1]] and decoder.has_stopped(tokens[:end]))
        assert seen == next(end for end in ends if stop in tokenizer.decode(tokens[:end]))
        assert decoder.decode(tokens[:seen].tolist()).text == text[: text.index(stop)]

    check()
