"""Reasoning never lands in a row's text, whatever its tags, and whether a backend returns tokens or text."""

from datetime import date
from functools import cache
from typing import NamedTuple

import numpy as np
import pytest

from pipeline import JobError
from pipeline.config.fields import PromptTemplates
from pipeline.config.job import EngineSettings
from pipeline.requests import BackendInfo, FinishReason, Generation
from pipeline.rewrite.codec import RowCodec

from ..tiny import CHAT, make_tokenizer


class Family(NamedTuple):
    """`reply` is how such a model thinks "Hm." and answers "Yes."."""

    reply: str
    special: tuple[str, ...] = ()
    prompt_end: str = ""


HARMONY = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes."
MUSE = "to=self<|message|>Hm.<|eom|><|start|>assistant to=user<|message|>Yes."
FAMILIES = {
    "olmo": Family("\nHm.\n</think>\n\nYes.", prompt_end="<think>"),
    "exaone": Family("\nHm.\n</thought>\n\nYes.", prompt_end="<thought>"),
    "seed": Family("<seed:think>\nHm.\n</seed:think>\n\nYes.", ("<seed:think>", "</seed:think>")),
    "mistral": Family("[THINK]Hm.[/THINK]Yes.", ("[THINK]", "[/THINK]")),
    "gemma4": Family("<|channel>thought\nHm.\n<channel|>Yes.", ("<|channel>", "<channel|>")),
    "gpt-oss": Family(HARMONY, ("<|channel|>", "<|message|>", "<|start|>")),
    "muse": Family(MUSE, ("<|message|>", "<|eom|>", "<|start|>"), prompt_end="{# to=self<|message|> #}"),
    "inkling": Family("<|content_thinking|>Hm.<|content_text|>Yes.", ("<|content_thinking|>", "<|content_text|>")),
    "cohere": Family("<|START_THINKING|>Hm.<|END_THINKING|>Yes.", ("<|START_THINKING|>", "<|END_THINKING|>")),
    "apertus": Family("<|inner_prefix|>Hm.<|inner_suffix|>Yes.", ("<|inner_prefix|>", "<|inner_suffix|>")),
    "kimi": Family("◁think▷Hm.◁/think▷Yes.", prompt_end="{# ◁think▷ #}"),
}
PLAIN = Family("Yes.")
MAGISTRAL = FAMILIES["mistral"]._replace(prompt_end="Reason like this: [THINK]draft[/THINK]answer\n")
QWEN = Family("", ("<think>", "</think>"), "{% if not enable_thinking %}<think>\n\n</think>\n\n{% endif %}")


@cache
def tokenizer_of(family):
    tokenizer = make_tokenizer(CHAT + family.prompt_end)
    tokenizer.add_tokens(list(family.special), special_tokens=True)
    return tokenizer


def started(family, *, thinking, document="x", sends_messages=False, editing=None, **sampling):
    prompt = {"user": "{text}", "thinking": thinking}
    settings = EngineSettings(model={"name": "unused"}, prompt=prompt, sampling=sampling, editing=editing or {})
    templates = PromptTemplates.parse(None, "{text}", ["text"], "text")
    codec = RowCodec(
        settings, templates, tokenizer_of(family), 10**5, today=date.today(), sends_messages=sends_messages
    )
    backend = BackendInfo(batch_size=1, max_request_tokens=10**6, vocabulary=10**6)
    return codec, codec.encode([{"text": document}], [("", 0)], backend)


def outcome(family, reply, *, thinking=True, is_cut=False, as_text=False, reasoning=None, **options):
    codec, group = started(family, thinking=thinking, **options)
    tokens = tokenizer_of(family).encode(reply, add_special_tokens=False) + ([] if is_cut else [1])
    reason = FinishReason.LIMIT if is_cut else FinishReason.END_TOKEN
    group.record(
        Generation(group.requests[0].id, np.array(tokens), reason, reply if as_text else None, reasoning=reasoning)
    )
    [done] = codec.decode(group)
    return done.text, done.reasoning, done.status


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_reasoning_is_kept_apart_even_if_unasked_for_or_cut_off(family, as_text):
    assert outcome(family, family.reply, as_text=as_text) == ("Yes.", "Hm.", "ok")
    assert outcome(family, family.reply, as_text=as_text, thinking=False) == ("Yes.", None, "ok")
    unfinished = family.reply[: family.reply.index("Hm.") + 2]
    assert outcome(family, unfinished, as_text=as_text, is_cut=True) == (None, "Hm", "truncated")
    assert outcome(family, family.reply[:-1], as_text=as_text, is_cut=True) == ("Yes", "Hm.", "truncated")


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_a_stored_row_is_laid_out_again_as_the_model_wrote_it(family):
    codec, _ = started(family, thinking=True)
    assert codec.encoder.reasoning.join("Hm.", "Yes.").lstrip() == family.reply.lstrip()


@pytest.mark.parametrize(
    ("name", "reply", "expected"),
    [
        ("gpt-oss", "<|channel|>final<|message|>Yes.", ("Yes.", "", "ok")),
        ("gpt-oss", "analysisHm.assistantfinalYes.", ("Yes.", "Hm.", "ok")),  # a server dropped the special tokens
        ("gpt-oss", "analysis of a rent", ("analysis of a rent", None, "ok")),
        ("gemma4", "thought\nHm.Yes.", (None, "Hm.Yes.", "truncated")),  # here, that leaves no border
        ("gemma4", "<|channel>thought\n<channel|>Yes.", ("Yes.", "", "ok")),
        ("mistral", "Yes, [THINK]Hm.[/THINK]and [THINK]Ah.[/THINK]no.", ("Yes, and no.", "Hm.\n\nAh.", "ok")),
        ("olmo", "Hm, a <think> tag.</think>Yes.", ("Yes.", "Hm, a <think> tag.", "ok")),
    ],
)
def test_less_regular_replies(name, reply, expected):
    assert outcome(FAMILIES[name], reply, as_text=True) == expected


def test_tags_that_a_document_holds_stay_in_its_rewrite():
    for family, document in [(FAMILIES["mistral"], "Use [THINK]a[/THINK]."), (PLAIN, "<think>a</think> is XML.")]:
        assert outcome(family, document, document=document, thinking=False) == (document, None, "ok")


@pytest.mark.parametrize("name", ["mistral", "gemma4", "gpt-oss"])
def test_reasoning_is_found_although_the_tokenizer_declares_no_tags(name):
    for reply in FAMILIES[name].reply, "<think>Hm.</think>Yes.":
        assert outcome(PLAIN, reply, thinking=False, as_text=True) == ("Yes.", None, "ok")
        unfinished = reply[: reply.index("Hm.")]
        assert outcome(PLAIN, unfinished, thinking=False, as_text=True, is_cut=True) == (None, None, "truncated")


def test_with_thinking_off_an_open_block_is_closed_unless_a_server_applies_the_template():
    olmo = FAMILIES["olmo"]
    _, group = started(olmo, thinking=False)
    assert tokenizer_of(olmo).decode(group.requests[0].prompt).endswith("<think>\n</think>\n\n")
    assert outcome(olmo, "Ye", thinking=False, is_cut=True) == ("Ye", None, "truncated")
    assert outcome(olmo, "Hm", thinking=False, is_cut=True, sends_messages=True) == (None, None, "truncated")
    assert outcome(olmo, "Yes.", thinking=False, sends_messages=True) == ("Yes.", None, "ok")


def test_a_server_may_have_taken_the_reasoning_off_already():
    olmo = FAMILIES["olmo"]
    assert outcome(olmo, "\n\nYes.STOP no", as_text=True, reasoning="Hm.\n", stop=["STOP"]) == ("Yes.", "Hm.", "ok")
    assert outcome(olmo, "", as_text=True, reasoning="Hm", is_cut=True) == (None, "Hm", "truncated")


@pytest.mark.parametrize(
    ("family", "options", "limit"),
    [
        (QWEN, {"thinking": False}, 130),
        (QWEN, {"thinking": True}, 8452),
        (QWEN, {"thinking": True, "max_new_tokens": 50}, 50),
        (FAMILIES["mistral"], {"thinking": False}, 130),
        (MAGISTRAL, {"thinking": False}, 8452),
        (FAMILIES["gpt-oss"], {"thinking": False}, 8452),
        (FAMILIES["olmo"], {"thinking": False}, 130),
        (FAMILIES["olmo"], {"thinking": False, "sends_messages": True}, 8452),
    ],
)
def test_the_automatic_limit_leaves_room_where_the_model_will_reason(family, options, limit):
    assert started(family, **options)[1].requests[0].max_new_tokens == limit


def test_reasoning_gets_no_bias_towards_the_source():
    for thinking in True, False:
        _, group = started(QWEN, thinking=thinking, editing={"minimal": True})
        assert (group.requests[0].source is None) == thinking
    with pytest.raises(JobError, match="keep_bias doesn't work with a model that reasons"):
        started(QWEN, thinking=True, editing={"keep_bias": 1})
