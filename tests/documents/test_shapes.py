"""Which shapes a job takes, where in a reply they apply, and what becomes of an answer that doesn't fit."""

import json

import pytest

from pipeline import JobError
from pipeline.config.job import EngineSettings
from pipeline.config.shapes import JsonShape
from pipeline.rewrite.grammar import reply_matcher

from .scripted import scripted
from .test_reasoning import FAMILIES, QWEN, started, tokenizer_of

FIELD = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}


def settings_with(sampling, **sections):
    return EngineSettings(**{"model": {"name": "any"}, "prompt": {"user": "{text}"}, "sampling": sampling, **sections})


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "text"}, r"at \$.type, 'text' is not one of"),
        ({"type": ["string", None]}, 'the type null in quotes, as "null"'),
        ({"$schema": 3}, "3 is not of type 'string'"),
        ({"name": "answer", "schema": FIELD}, "allows any answer, since it has only the keys name, schema"),
        ({"items": {"maxlength": 3}}, "Did you mean 'maxLength'"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems.*Remove"),
        ({"type": "string", "format": "phone"}, "Unknown format: phone. Remove it"),
        ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, "Write anyOf instead"),
        ({"$ref": "address.json"}, r"Copy that into \$defs"),
        ({"maximum": float("inf")}, "such as NaN or Infinity"),
        ({"$ref": "#"}, "no text fits it"),
        ({"type": "integer", "minimum": 3, "maximum": 2}, r"minimum \(3\) is greater than maximum"),
        ({"type": "string", "pattern": "(?=a)"}, "look-around"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused(schema, message):
    with pytest.raises(JobError, match=f"^sampling.json_schema .*{message}"):
        settings_with({"json_schema": schema})


@pytest.mark.parametrize(
    ("sampling", "sections", "message"),
    [
        ({"regex": r"(a)\1"}, {}, "backreferences are not supported. Write it without"),
        ({"regex": "(a"}, {}, "unclosed group"),
        ({"regex": "a", "stop": "b"}, {}, "with sampling.stop"),
        ({"regex": "a"}, {"chunking": {"by": "paragraph"}}, "with chunking"),
        ({"regex": "a"}, {"editing": {"minimal": True}}, "with editing.minimal"),
        ({"regex": "a"}, {"checks": {"on_flag": "keep_source"}}, "with checks.on_flag"),
        ({"regex": "ab"}, {"prompt": {"user": "{text}", "prefill": "ac"}}, "none that starts with 'ac'"),
        ({"json_schema": FIELD}, {"prompt": {"user": "{text}", "prefill": "{\n"}}, "on one line"),
    ],
)
def test_a_pattern_or_a_setting_that_would_break_the_shape_is_refused(sampling, sections, message):
    with pytest.raises(JobError, match=message):
        settings_with(sampling, **sections)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_schema_file_is_known_by_its_content(tmp_path, encoding):
    schema = {"enum": ["Café", "日本語"]}
    text = json.dumps(schema, indent=2, ensure_ascii=False)
    (tmp_path / "schema.json").write_text(text, encoding, newline="\r\n")
    assert settings_with({"json_schema": tmp_path / "schema.json"}) == settings_with({"json_schema": schema})


def test_an_object_has_only_its_listed_fields_unless_the_schema_says_otherwise():
    closed = FIELD | {"additionalProperties": False}
    assert JsonShape({"items": {"$ref": "#/$defs/x"}, "$defs": {"x": FIELD}}).enforced["$defs"]["x"] == closed
    assert JsonShape({"properties": FIELD["properties"], "required": ["a"]}).enforced == closed
    for schema in (
        FIELD | {"additionalProperties": True},
        FIELD | {"required": ["b"]},
        {"allOf": [FIELD, {"properties": {"b": {}}, "required": ["b"]}]},
        {"type": "object"},
        {"const": FIELD},
    ):
        assert JsonShape(schema).enforced == schema


@pytest.mark.parametrize(
    ("sampling", "reply", "error"),
    [
        ({"json_schema": FIELD}, '{\n  "a": 7\n}', None),
        ({"json_schema": FIELD}, '{"a": "7"}', "at $.a, '7' is not of type 'integer'"),
        ({"json_schema": FIELD}, "Sure!", "it is no JSON, but 'Sure!'"),
        ({"json_schema": {"type": "number"}}, "NaN", "it can't be checked"),
        ({"json_schema": {"multipleOf": 0.01}}, "0.07", None),
        ({"json_schema": {"multipleOf": 0.01}}, "0.075", "not a multiple"),
        ({"json_schema": {"pattern": r"^\p{Lu}"}}, '"É"', None),
        ({"json_schema": {"pattern": r"^\p{Lu}"}}, '"é"', "does not match"),
        ({"regex": "```\n.+\n```"}, "```\né\n```", None),
        ({"regex": "a+"}, "aab", "it is 'aab'"),
    ],
)
def test_only_an_answer_that_fits_is_ok_and_it_stays_as_written(sampling, reply, error):
    done = scripted(sampling=sampling, files=True)("Pay 30 dollars by March 4, 2031, at www.example.com.\n" * 3, reply)
    if error:
        assert (done.status, done.text) == ("error", None) and error in done.error
    else:
        assert (done.status, done.text, done.flags) == ("ok", reply, ())


def test_a_check_that_the_job_names_still_applies():
    complete = scripted(sampling={"json_schema": FIELD}, checks={"numbers": True})
    assert complete("Pay 30 dollars. " * 9, '{"a": 31}').flags == ("number_lost", "number_invented")


def test_json_from_prose_must_parse_and_need_not_be_a_rewrite():
    complete = scripted(checks={"parses": "json"})
    source = "Pay 30 dollars within 14 days. " * 9
    assert complete(source, '{"a": 30}').flags == ()
    assert complete(source, '{"a": 31,}').flags == ("number_invented", "invalid_json")
    assert complete('{"a": 30, "b": 14}', '{"a": 30}').flags == ("number_lost",)
    assert scripted(checks={"parses": "json", "min_length_ratio": 0.2})(source, "{}").flags == ("much_shorter",)


def takes(family, reply, *, thinking=True):
    """Whether the grammar of a job whose answers are "Yes." takes this whole reply."""
    codec, _ = started(family, thinking=thinking, regex=r"Yes\.")
    tokenizer = tokenizer_of(family)
    end = tokenizer.pad_token_id  # since gpt-oss goes on after <|end|>
    matcher = reply_matcher(codec._settings, codec.encoder, tokenizer, [end])
    return matcher.consume_tokens(tokenizer.encode(reply, add_special_tokens=False)) and matcher.is_accepting()


@pytest.mark.parametrize("name", FAMILIES)
def test_the_reasoning_is_free_and_the_answer_is_not(name):
    family = FAMILIES[name]
    assert takes(family, family.reply)
    assert not takes(family, family.reply.replace("Yes.", "No."))
    assert not takes(family, family.reply.replace("Hm.", "Yes.").removesuffix("Yes."))


def test_a_model_may_skip_its_reasoning_and_must_if_thinking_is_off():
    assert takes(QWEN, "Yes.") and takes(QWEN, "Yes.", thinking=False)
    assert takes(QWEN, "<think>Hm.</think>Yes.") and not takes(QWEN, "<think>Hm.</think>Yes.", thinking=False)
