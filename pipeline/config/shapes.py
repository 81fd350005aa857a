"""`sampling.json_schema` and `sampling.regex`: the shape that they give an answer, and whether it can be enforced."""

import copy
import json
import re
from collections.abc import Iterator
from difflib import get_close_matches
from fractions import Fraction
from typing import Any, Protocol

import jsonschema
import referencing
import regex
from llguidance import LLMatcher, LLTokenizer, regex_to_lark
from referencing.jsonschema import DRAFT202012, specification_with

from ..errors import JobError, brief, listing

# One spelling, that of `json.dumps`. Where white space is free, a model may write nothing else until its limit.
_SPELLING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_JOINING = {"allOf", "anyOf", "oneOf", "$ref"}
_NAMING_FIELDS = {"properties", "required"}
_ALLOWING_FIELDS = {"additionalProperties", "patternProperties", "minProperties"}
_PATTERN_SECONDS = 2.0


class AnswerShape(Protocol):
    rule: str  # the answer, in llguidance's dialect of Lark

    def misfit(self, text: str) -> str | None:
        """What is wrong with a whole answer, if anything."""

    def require_start(self, prefill: str) -> None:
        """Raises JobError if no answer can start like this."""


class RegexShape:
    def __init__(self, pattern: str) -> None:
        """Raises JobError if it can't be enforced."""
        self.rule = f"/{regex_to_lark(pattern)}/"
        self._matcher = _byte_matcher(self.rule)
        if self._matcher.is_error():
            raise JobError(
                f"sampling.regex can't be enforced: {cause_of(self._matcher)}. Write it without look-around, "
                r"back-references and \b, and put a backslash before a sign that is meant as typed."
            )

    def misfit(self, text: str) -> str | None:
        matcher = self._matcher.deep_copy()
        if not matcher.consume_tokens(list(text.encode(errors="replace"))) or not matcher.is_accepting():
            return f"it is {text[:80]!r}"
        return None

    def require_start(self, prefill: str) -> None:
        _require_start(self.rule, prefill, "sampling.regex", "Change or remove the prefill")


class JsonShape:
    def __init__(self, schema: dict[str, Any]) -> None:
        """Raises JobError if it can't be enforced."""
        dialect = {"$schema": str(schema.get("$schema"))}  # if it is no text, that is reported next
        kind = jsonschema.validators.validator_for(dialect, jsonschema.Draft202012Validator)
        _require_valid(schema, kind)
        self.enforced = _closed(schema)  # what a model is held to
        self.rule = f"%json {json.dumps(self.enforced | {'x-guidance': _SPELLING})}"
        if (matcher := _byte_matcher(self.rule)).is_error():
            raise JobError(f"sampling.json_schema can't be enforced: {_explained(cause_of(matcher))}.")
        exact = jsonschema.validators.extend(kind, {"multipleOf": _multiple_of, "pattern": _pattern})
        self._validator = exact(schema, registry=referencing.Registry())  # which fetches nothing

    def misfit(self, text: str) -> str | None:
        try:
            error = next(self._validator.iter_errors(json.loads(text, parse_constant=int)), None)
        except json.JSONDecodeError:
            return f"it is no JSON, but {text[:80]!r}"
        except (ValueError, RecursionError, TimeoutError, re.error, regex.error) as failure:
            return f"it can't be checked ({brief(failure)})"
        return f"at {error.json_path}, {error.message[:200]}" if error else None

    def require_start(self, prefill: str) -> None:
        fix = 'Write the fields in the order of the schema and on one line, as in {"a": 1, "b": 2}'
        _require_start(self.rule, prefill, "sampling.json_schema", fix)


def cause_of(matcher: LLMatcher) -> str:
    """llguidance's error, without its drawing of the grammar."""
    message = matcher.get_error().replace("NoExtensionBias", "no text fits it")
    if reason := re.search(r"^error: (.*)", message, re.MULTILINE):
        return reason[1]
    return re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", message.splitlines()[0])[:300]


def _byte_matcher(rule: str) -> LLMatcher:
    """Its tokens are bytes, so it needs no model."""
    matcher = LLMatcher(LLTokenizer("byte"), f"start: {rule}", log_level=0)
    matcher.compute_bitmask()  # some grammars fail only now, such as one that nothing fits
    return matcher


def _require_start(rule: str, prefill: str, key: str, fix: str) -> None:
    data = prefill.encode()
    fitting = _byte_matcher(rule).validate_tokens(list(data))
    if fitting < len(data):
        start = data[: fitting + 1].decode(errors="replace")
        raise JobError(f"prompt.prefill starts the answer, but {key} allows none that starts with {start!r}. {fix}.")


def _explained(cause: str) -> str:
    fixes = {
        "oneOf": "the choices of a oneOf may overlap. Write anyOf instead",
        "Unimplemented keys": f"{cause}. Remove those keywords",
        "Unknown format": f"{cause}. Remove it, or give a pattern instead",
        "no text fits it": f"{cause}. Look for a $ref that only leads to itself",
        'failed to parse "%json"': "it has a value that JSON lacks, such as NaN or Infinity. Remove that",
        "Resource": "a $ref points to another file. Copy that into $defs, and refer to it as #/$defs/NAME",
    }
    otherwise = f"{cause}. Correct or simplify that part"
    return next((fix for start, fix in fixes.items() if cause.startswith(start)), otherwise)


def _require_valid(schema: dict[str, Any], kind: Any) -> None:
    """The standard ignores unknown keywords, so a mistake would go unseen and allow any answer."""
    if error := jsonschema.exceptions.best_match(kind(kind.META_SCHEMA).iter_errors(schema)):
        error = error.context[0] if error.context else error  # for `type`, that one lists the names
        hint = ' In YAML, write the type null in quotes, as "null".' if "None is not one of" in error.message else ""
        raise JobError(f"sampling.json_schema is no JSON Schema: at {error.json_path}, {error.message[:200]}.{hint}")
    if schema and kind.VALIDATORS.keys().isdisjoint(schema):
        raise JobError(
            f"sampling.json_schema allows any answer, since it has only the keys {listing(schema)}. Give the schema "
            "itself, as in {type: object, properties: {title: {type: string}}, required: [title]}."
        )
    for part in _parts(schema):
        for word in part.keys() - kind.VALIDATORS.keys():
            if meant := get_close_matches(word, kind.VALIDATORS, n=1, cutoff=0.8):
                raise JobError(f"sampling.json_schema has the unknown keyword '{word}'. Did you mean '{meant[0]}'?")


def _closed(schema: dict[str, Any]) -> dict[str, Any]:
    """A copy whose objects have only the fields that they list. The standard allows any more, and models make them up.

    Where several parts describe one object, no part knows all of its fields, so such a schema stays as it is.
    """
    schema = copy.deepcopy(schema)
    parts = list(_parts(schema))
    if any(
        len(part.get("allOf", ())) > 1 or (_JOINING & part.keys() and _NAMING_FIELDS & part.keys()) for part in parts
    ):
        return schema
    for part in parts:
        listed = part.get("properties")
        if listed and _ALLOWING_FIELDS.isdisjoint(part) and listed.keys() >= set(part.get("required", ())):
            part["additionalProperties"] = False
            part.setdefault("type", "object")  # or any number or string would fit too
    return schema


def _parts(schema: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The schema and all those within it."""
    specification = specification_with(schema.get("$schema", ""), DRAFT202012)
    waiting: list[Any] = [schema]
    while waiting:
        if isinstance(part := waiting.pop(), dict):
            yield part
            waiting += specification.subresources_of(part)


def _multiple_of(validator: Any, step: float, value: Any, schema: Any) -> Iterator[Exception]:
    """In decimals, since as floats 0.07 is no multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield jsonschema.ValidationError(f"{value} is not a multiple of {step}")


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[Exception]:
    r"""With `regex`, since `re` lacks classes such as \p{L}."""
    if validator.is_type(value, "string") and not regex.search(pattern, value, timeout=_PATTERN_SECONDS):
        yield jsonschema.ValidationError(f"{value!r} does not match {pattern!r}")
