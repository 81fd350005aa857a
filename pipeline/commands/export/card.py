"""A dataset card: a README.md that tells the Hugging Face Hub where the data is, and people how it was made.

It may be published. So it shows only settings that decide the text, and of a model's path only the last name.
"""

import glob
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa
import yaml

from ...errors import JobError, counted
from ...output.identity import Settings
from ...storage.files import Location
from ..lineage import Lineage, Run
from ..report.wording import escape_controls
from .parquet import PARTS_GLOB
from .selection import Selection
from .tables import csv_schema
from .target import Target

_NAME = "README.md"
_MARK = "<!-- Written by redraft export. -->"
_SHOWN_SECTIONS = ("prompt", "sampling", "editing", "chunking", "checks")
_SHOWN_KEYS = ("input.text_column", "input.on_too_long", "output.column", "output.extract")
_SHOWN_AS_MODEL = ("model.", "backend.")
_SHOWN_AS_PROMPTS = ("prompt.system", "prompt.examples", "prompt.user", "prompt.variants", "prompt.prefill")
_SIZES = ("1K", "10K", "100K", "1M", "10M", "100M", "1B", "10B")  # the Hub's size categories


def card_place(target: Target) -> Location:
    place = target.place
    return place.join(_NAME) if target.is_folder else place.at(f"{place.path.rpartition('/')[0]}/{_NAME}")


def require_free_card(target: Target, *, overwrite: bool) -> None:
    """A README that no export wrote may be a whole project's, so it is never replaced."""
    place = card_place(target)
    if not place.exists():
        return
    if not is_card(place):
        raise JobError(f"{place.url} exists, and is no card of an export. Put the data in a folder of its own.")
    if not overwrite:
        raise JobError(f"{place.url} exists. Choose another folder, or add --overwrite.")


def is_card(place: Location) -> bool:
    return place.kind() == "file" and _MARK.encode() in place.read()


def write_card(
    target: Target, schema: pa.Schema, lineage: Lineage, wanted: Selection, result: Mapping[str, Any]
) -> Location:
    """`result` is the export's account of its rows."""
    blocks = [
        f"---\n{_as_yaml(_metadata(target, schema, result['rows']))}---\n{_MARK}",
        "# Rewritten text",
        f"{counted(result['rows'], 'row')} that a language model wrote, made with Redraft.",
        *_describe_rows(wanted, result),
        "## Columns",
        _fenced("\n".join(f"{field.name}: {field.type}" for field in schema)),
    ]
    for number, run in enumerate(lineage.runs, 1):
        blocks += ["## How it was made" if len(lineage.runs) == 1 else f"## Step {number}", *_describe_run(run)]
    if lineage.lost:
        blocks.append("The input was the output of an earlier step, which this card doesn't describe.")
    place = card_place(target)
    place.publish(("\n\n".join(blocks) + "\n").encode())
    return place


def _metadata(target: Target, schema: pa.Schema, rows: int) -> dict[str, Any]:
    is_in_parts = target.format == "parquet" and target.is_folder
    path = PARTS_GLOB if is_in_parts else glob.escape(target.file.path.rpartition("/")[2])
    data = {"config_name": "default", "data_files": [{"split": "train", "path": path}]}
    above = sum(rows >= 1000 * 10**power for power in range(len(_SIZES) - 1))
    return {
        "configs": [data | _reader_options(target.format, schema)],
        "size_categories": [f"{_SIZES[above - 1]}<n<{_SIZES[above]}" if above else f"n<{_SIZES[0]}"],
        "tags": ["synthetic", "redraft"],
    }


def _reader_options(format: str, schema: pa.Schema) -> dict[str, Any]:
    """Left to guess the types from the first rows, `datasets` takes 007 for 7, and fails at the first error's text."""
    if format == "jsonl":
        return {"features": [{"name": field.name, **_feature(field.type)} for field in schema]}
    if format == "csv":  # all is text, since a column of integers couldn't have an empty cell
        features = [{"name": name, "dtype": "string"} for name in csv_schema(schema).names]
        return {"features": features, "keep_default_na": False, "na_values": [""]}
    return {}


def _feature(kind: pa.DataType) -> dict[str, Any]:
    """The type that a column has once it is JSON, in the notation of cards."""
    if pa.types.is_dictionary(kind):
        return _feature(kind.value_type)
    if pa.types.is_struct(kind):
        return {"struct": [{"name": field.name, **_feature(field.type)} for field in kind]}
    if pa.types.is_map(kind):  # pairs, whose two types may differ
        return {"dtype": "json"}
    if pa.types.is_nested(kind):
        [(form, inner)] = _feature(kind.value_type).items()
        return {"list": {form: inner} if form == "list" else inner}
    if pa.types.is_floating(kind) or pa.types.is_duration(kind):
        return {"dtype": "float64"}
    return {"dtype": str(kind) if pa.types.is_integer(kind) or pa.types.is_boolean(kind) else "string"}


def _describe_rows(wanted: Selection, result: Mapping[str, Any]) -> Iterator[str]:
    yield "## Rows"
    counts = {
        "rows": result["rows"],
        **{f"by {kind}": result[f"rows_by_{kind}"] for kind in ("status", "variant") if result[f"rows_by_{kind}"]},
        "flagged": result["rows_flagged"],
        **({"by flag": result["rows_by_flag"]} if result["rows_by_flag"] else {}),
        "left out": result["rows_left_out"],
    }
    yield _fenced(_as_yaml(counts), "yaml")
    yield (
        "A row's status says how its reply ended, and its flags say which automatic checks it failed."
        + (" Flagged rows were left out." if wanted.unflagged else "")
        + ("" if result["complete"] else " The run was unfinished when it was exported.")
    )


def _describe_run(run: Run) -> Iterator[str]:
    first, *later = run.manifest.settings
    shown = _shown_settings(first, run.manifest.job)
    yield from _describe_settings(_in_use(shown))
    for number, settings in enumerate(later, 1):
        own = _shown_settings(settings, settings.job or run.manifest.job)
        yield f"### Retry {number}"
        yield f"Rows whose source has `settings` {number} were made again, with these changes."
        yield from _describe_settings({key: value for key, value in own.items() if value != shown[key]}, "####")


def _shown_settings(settings: Settings, job: Mapping[str, Any]) -> dict[str, Any]:
    decisive = settings.decisive
    served = job.get("backend", {}).get("model")
    is_on_hub = decisive["model.name"] is not None
    return {
        "model.name": _public_name(job["model"]["name"]),
        "model.revision": decisive["model.revision"] if is_on_hub else None,
        **{key: decisive[key] for key in ("model.dtype", "model.quantize", "model.max_context", "backend.name")},
        "backend.model": served and _public_name(served),
        **{key: value for key, value in decisive.items() if key.startswith(_SHOWN_SECTIONS) or key in _SHOWN_KEYS},
    }


def _in_use(shown: Mapping[str, Any]) -> dict[str, Any]:
    """Without the keys that are unset, and those of chunking if it is off."""
    return {
        key: value
        for key, value in shown.items()
        if value not in (None, [], {}) and (shown["chunking.max_tokens"] or not key.startswith("chunking."))
    }


def _public_name(model: str) -> str:
    """A name on the Hub as it is, and of a path or a URL only its end."""
    is_hub_name = re.fullmatch(r"\w[\w.-]*(/[\w.:-]+)?", model)
    return model if is_hub_name else model.partition("?")[0].rstrip("/").rpartition("/")[2]


def _describe_settings(shown: Mapping[str, Any], level: str = "###") -> Iterator[str]:
    if model := {key: value for key, value in shown.items() if key.startswith(_SHOWN_AS_MODEL) and value is not None}:
        yield from (f"{level} Model", _fenced(_as_yaml(model), "yaml"))
    if prompts := list(_prompts(shown)):
        yield f"{level} Prompts"
        for title, text in prompts:
            yield from (f"{title}:", _fenced(text))
    if others := {
        key: value for key, value in shown.items() if not key.startswith(_SHOWN_AS_MODEL + _SHOWN_AS_PROMPTS)
    }:
        yield from (f"{level} Settings", _fenced(_as_yaml(others), "yaml"))


def _prompts(shown: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Each with a title, in the order in which the model saw them. A variant's name holds no backtick."""
    examples: Sequence[Mapping[str, str]] = shown.get("prompt.examples") or ()
    texts = [
        ("System", shown.get("prompt.system")),
        *((f"Example {at}, {role}", text) for at, own in enumerate(examples, 1) for role, text in own.items()),
        ("User", shown.get("prompt.user")),
        *((f"User, variant `{name}`", text) for name, text in (shown.get("prompt.variants") or {}).items()),
        ("The answer starts with", shown.get("prompt.prefill")),
    ]
    return ((title, text) for title, text in texts if text)


def _as_yaml(values: Mapping[str, Any]) -> str:
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True, width=120)


def _fenced(text: str, language: str = "text") -> str:
    """In a fence that nothing within it can close, so that a user's text is never read as Markdown or HTML."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return "\n".join([fence + language, escape_controls(text).removesuffix("\n"), fence])
