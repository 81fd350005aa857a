"""Turns pydantic's validation errors into messages that name the key, its line and the fix."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from ..errors import JobError, suggest
from . import sections
from .backend import Backend
from .sections import Section
from .speculation import Speculation, Strategy

_SECTIONS: dict[str, type[Section]] = {
    "input": sections.Input,
    "output": sections.Output,
    "model": sections.Model,
    "backend": Backend,
    "prompt": sections.Prompt,
    "sampling": sections.Sampling,
    "speculation": Speculation,
    "cache": sections.Cache,
    "chunking": sections.Chunking,
    "editing": sections.Editing,
    "checks": sections.Checks,
    "workers": sections.Workers,
    "limits": sections.Limits,
}
_KEYS = [f"{name}.{key}" for name, section in _SECTIONS.items() for key in section.model_fields]
_KEYS += [f"prompt.{key}" for key in sections.PROMPT_FILES]

_SHORT_FORMS = {"input.paths": "--input", "output.path": "--output", "model.name": "--model", "prompt.user": "--prompt"}


class InvalidKeys(JobError):
    """One message for each key at fault."""

    def __init__(self, messages: Mapping[str, str]) -> None:
        super().__init__(messages)
        self.messages = messages  # by dotted key

    def __str__(self) -> str:
        return "\n".join(self.messages.values())


@contextmanager
def with_line_numbers(path: object, lines: Mapping[str, int]) -> Iterator[None]:
    """Say where in the job file each key at fault is, if it is there."""
    try:
        yield
    except InvalidKeys as error:
        prefixes = {key: f"{path}, line {line}: " for key, line in lines.items()}
        raise InvalidKeys({key: prefixes.get(key, "") + message for key, message in error.messages.items()}) from None


def without_empty_sections(values: Mapping[str, Any]) -> dict[str, Any]:
    """YAML reads a heading with nothing under it as null."""
    return {name: section for name, section in values.items() if section is not None or name not in _SECTIONS}


@contextmanager
def wrap_validation_errors() -> Iterator[None]:
    """Turn pydantic's report into a JobError with one line for each key at fault."""
    try:
        yield
    except ValidationError as error:
        by_key: dict[str, list[ErrorDetails]] = {}
        for detail in error.errors():
            by_key.setdefault(".".join(map(str, detail["loc"][:2])), []).append(detail)
        raise InvalidKeys({key: _describe(key, details) for key, details in by_key.items()}) from None


def _describe(key: str, details: list[ErrorDetails]) -> str:
    first = details[0]
    if first["type"] == "extra_forbidden":
        if len(first["loc"]) <= 2:
            return _describe_unknown_key(key)
        setting = str(first["loc"][-1])
        entry = sections.Example if key == "prompt.examples" else Strategy
        return f"{key}: unknown key '{setting}'.{suggest(setting, entry.model_fields)}"
    if first["type"] == "missing":
        if len(first["loc"]) > 2:
            return f"{key}: an entry lacks its '{first['loc'][-1]}'."
        key = next(required for required in _SHORT_FORMS if required.startswith(key))
        return f"{key} is required. Set it in the job file, or with {_SHORT_FORMS[key]}."
    if first["type"] == "model_type" and key in _SECTIONS:
        keys = ", ".join(_SECTIONS[key].model_fields)
        return f"{key} is a section, with the keys {keys}; got {repr(first['input'])[:200]}."
    if key in _SECTIONS:
        return f"{key}: {_reason(first)}."
    if key == "prompt.variants" and first["type"] == "dict_type":
        return f'{key} must give each prompt a name, as in faq: "{{text}} ..."; got {repr(first["input"])[:200]}.'
    if key == "prompt.examples" and first["type"] in ("tuple_type", "model_type"):
        return f"{key} must be a list whose entries have 'user' and 'assistant'; got {repr(first['input'])[:200]}."
    inner_path = first["loc"][2:]
    if inner_path and isinstance(inner_path[0], int):  # one entry of a list at a time
        details = [detail for detail in details if detail["loc"][2:3] == inner_path[:1]]
        if len(inner_path) > 1 and inner_path[1] in Strategy.model_fields and inner_path[1] != "name":
            key = f"{key}: {inner_path[1]} of entry {inner_path[0] + 1}"
    # A list whose only entry is at fault is also reported as too short.
    reasons = dict.fromkeys(_reason(detail) for detail in details if detail is first or detail["type"] != "too_short")
    hint = ""
    if first["type"] in ("string_type", "tuple_type") and first["input"] is not None:
        hint = """ Put the text in quotes; with --set, as key='"text"'."""
    return f"{key} {' or '.join(reasons)}; got {repr(first['input'])[:200]}.{hint}"


def _reason(detail: ErrorDetails) -> str:
    if detail["type"] in ("too_short", "string_too_short"):
        return "must not be empty"
    message = detail["msg"].removeprefix("Value error, ").replace("Input should", "must")
    return message.replace("a valid tuple", "a list").partition(", unable to parse")[0]


def _describe_unknown_key(key: str) -> str:
    name = key.rpartition(".")[2]
    if name != name.lstrip():
        return f"Unknown key {key!r}. Indent with plain spaces: text copied from a web page may have others."
    if key in _KEYS:
        return f"Unknown key '{key}'. In a job file, write '{name}:' indented below '{key.partition('.')[0]}:'."
    return f"Unknown key '{key}'.{_suggest_key(key)}"


def _suggest_key(key: str) -> str:
    """Prefer a similar key of the same section, then the same name in another section, then anything similar."""
    name = key.rpartition(".")[2]
    if "." in key:
        prefix = key.removesuffix(name)
        siblings = [known.partition(".")[2] for known in _KEYS if known.startswith(prefix)]
        if nearest := get_close_matches(name, siblings, n=1, cutoff=0.8):
            return f" Did you mean '{prefix}{nearest[0]}'?"
    if elsewhere := [known for known in _KEYS if known.endswith(f".{name}")]:
        return f" Did you mean '{elsewhere[0]}'?"
    return suggest(key, _KEYS if "." in key else _SECTIONS)
