"""Checking typed values against the sections, with errors in the user's terms."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from ..errors import JobError, suggest
from . import sections

_SECTIONS: dict[str, type[sections.Section]] = {
    "input": sections.Input,
    "output": sections.Output,
    "model": sections.Model,
    "prompt": sections.Prompt,
    "sampling": sections.Sampling,
    "speculation": sections.Speculation,
    "cache": sections.Cache,
    "workers": sections.Workers,
}
_KEYS = [f"{name}.{key}" for name, section in _SECTIONS.items() for key in section.model_fields]

# Keys of features that aren't built yet, each with the values that ask for nothing.
_PLANNED: dict[str, tuple[Any, ...]] = {
    "speculation.p_split": (None,),
    "speculation.min_acceptance_rate": (0,),
    "speculation.ngram_size_n": (None,),
    "speculation.ngram_size_m": (None,),
    "speculation.filler_top_k": (None,),
    "speculation.draft_model": (None,),
    "speculation.eagle3_head": (None,),
    "chunking.max_tokens": (None,),
    "chunking.on_failure": (),
    "workers.max": (None,),
    "limits.max_failed_fraction": (),
    "limits.max_cut_fraction": (),
    "limits.max_worker_hours": (None,),
}
_PLANNED_SECTIONS = {key.partition(".")[0] for key in _PLANNED} - _SECTIONS.keys()
_SHORT_FORMS = {"input.paths": "--input", "output.path": "--output", "model.name": "--model", "prompt.user": "--prompt"}


def without_planned(values: Mapping[str, Any]) -> dict[str, Any]:
    """Refuse any key that asks for a feature which isn't built, and drop those that leave one off."""
    kept: dict[str, Any] = {}
    for name, section in values.items():
        if section is None and (name in _SECTIONS or name in _PLANNED_SECTIONS):
            continue
        if not isinstance(section, Mapping):
            kept[name] = section
            continue
        for key, value in section.items():
            dotted = f"{name}.{key}"
            if dotted in _PLANNED and value not in _PLANNED[dotted]:
                raise JobError(f"{dotted} isn't available in this version of Redraft yet. Remove it from the job.")
            if dotted not in _PLANNED and name in _PLANNED_SECTIONS:
                raise JobError(_unknown(dotted))
        if name not in _PLANNED_SECTIONS:
            kept[name] = {key: value for key, value in section.items() if f"{name}.{key}" not in _PLANNED}
    return kept


@contextmanager
def refusing_invalid() -> Iterator[None]:
    """Turn pydantic's report into a JobError with one line for each key at fault."""
    try:
        yield
    except ValidationError as error:
        by_key: dict[str, list[ErrorDetails]] = {}
        for detail in error.errors():
            by_key.setdefault(".".join(map(str, detail["loc"][:2])), []).append(detail)
        raise JobError("\n".join(_describe(key, details) for key, details in by_key.items())) from None


def _describe(key: str, details: list[ErrorDetails]) -> str:
    first = details[0]
    if first["type"] == "extra_forbidden":
        if len(first["loc"]) <= 2:
            return _unknown(key)
        setting = str(first["loc"][-1])
        if f"speculation.{setting}" in _PLANNED:
            return f"{key}: '{setting}' isn't available in this version of Redraft yet. Remove it from the job."
        return f"{key}: unknown key '{setting}'.{suggest(setting, sections.Strategy.model_fields)}"
    if first["type"] == "missing":
        if len(first["loc"]) > 2:
            return f"{key}: an entry lacks its '{first['loc'][-1]}'."
        key = next(required for required in _SHORT_FORMS if required.startswith(key))
        return f"{key} is required. Set it in the job file, or with {_SHORT_FORMS[key]}."
    if key == "input.on_changed" and first["input"] in ("redo", "keep"):
        return f"{key}: '{first['input']}' isn't available in this version of Redraft yet. Use 'refuse'."
    if first["type"] == "model_type" and key in _SECTIONS:
        return f"{key} is a section, with the keys {', '.join(_SECTIONS[key].model_fields)}; got {first['input']!r}."
    if key in _SECTIONS:
        return f"{key}: {_reason(first)}."
    # A list whose only entry is at fault is also reported as too short.
    reasons = dict.fromkeys(_reason(detail) for detail in details if detail is first or detail["type"] != "too_short")
    hint = " Put the text in quotes." if first["type"] == "string_type" and first["input"] is not None else ""
    return f"{key} {' or '.join(reasons)}; got {repr(first['input'])[:200]}.{hint}"


def _reason(detail: ErrorDetails) -> str:
    if detail["type"] in ("too_short", "string_too_short"):
        return "must not be empty"
    message = detail["msg"].removeprefix("Value error, ").replace("Input should", "must")
    return message.replace("a valid tuple", "a list").partition(", unable to parse")[0]


def _unknown(key: str) -> str:
    name = key.rpartition(".")[2]
    elsewhere = [known for known in _KEYS if known.endswith(f".{name}")]
    known = [*_KEYS, *_PLANNED] if "." in key else [*_SECTIONS, *_PLANNED_SECTIONS]
    hint = f" Did you mean '{elsewhere[0]}'?" if elsewhere else suggest(key, known)
    return f"Unknown key '{key}'.{hint}"
