"""Job files and overrides, as plain values with absolute paths."""

import codecs
import logging
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from ..errors import JobError, brief
from .credentials import refuse_credentials
from .parsing import MOST_BYTES, Refused, parse_yaml
from .sections import PROMPT_FILES
from .slips import slips_in
from .validation import InvalidKeys, naming_lines

log = logging.getLogger(__name__)

_VARIABLE = re.compile(r"\$\{(\w+)\}")


class JobFile(NamedTuple):
    values: dict[str, Any]
    lines: dict[str, int]  # by dotted key
    relative_inputs: frozenset[str]  # those of its input.paths, now absolute, that start at its folder


def read_job_file(path: Path) -> JobFile:
    source = _read_text(path, "job file")
    try:
        values, lines = parse_yaml(source)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = f"{error.context}, {error.problem}" if str(error.problem).startswith("but") else error.problem
        raise JobError(f"{path}{line}: {problem}.{_advice(error, source)}") from None
    except yaml.reader.ReaderError as error:
        number = source.count("\n", 0, error.position) + 1
        raise JobError(f"{path} is not a YAML job file: line {number} has an {brief(error)}.") from None
    if not isinstance(values, dict):
        raise JobError(
            f"{path} must hold a job's sections (input, output, model, prompt), each with its keys. "
            "If it is a document, give it an --input of its own, or put the glob in quotes."
        )
    values = {str(name): section for name, section in values.items()}
    for slip in slips_in(source, values, lines):
        log.warning(f"{path}, {slip}")
    with naming_lines(path, lines):
        whole = resolved(values, path.absolute().parent)
    pairs = zip(_input_paths(values), _input_paths(whole), strict=True)
    return JobFile(whole, lines, frozenset(now for typed, now in pairs if _is_relative(typed)))


def _input_paths(values: Mapping[str, Any]) -> list[str]:
    paths = values["input"].get("paths") if isinstance(values.get("input"), Mapping) else []
    return list(map(str, paths if isinstance(paths, list | tuple) else [paths]))


def _is_relative(path: str) -> bool:
    path = os.path.expanduser(os.path.expandvars(path))
    return "://" not in path and not os.path.isabs(path)


def _advice(error: yaml.MarkedYAMLError, source: str) -> str:
    if isinstance(error, Refused):
        return ""
    at = error.problem_mark.index if error.problem_mark else 0
    if source[at - 1 : at + 1] == "${":
        return ' Within brackets, a path with a variable needs quotes: ["${NAME}/..."].'
    if "alias" in f"{error.context} {error.problem}":
        return " Text that starts with * needs quotes."
    if "single document" in str(error.context):
        return " Remove that --- line."
    if r"'\t'" in str(error.problem):
        return " Indent with spaces, not tabs."
    if "double-quoted" in str(error.context) and "escape" in str(error.problem):
        return " Put text with backslashes in single quotes."
    return " Check the indentation. Text with a colon or braces needs quotes."


def _read_text(path: Path, what: str) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
    except FileNotFoundError:
        raise JobError(f"The {what} {path} doesn't exist.") from None
    except OSError as error:
        hint = " A folder of documents goes after --input." if path.is_dir() and what == "job file" else ""
        raise JobError(f"Can't read the {what} {path}: {error.strerror}.{hint}") from None
    if len(data) > MOST_BYTES:
        raise JobError(f"{path} is over {MOST_BYTES >> 20} MB, the limit for a {what}. Documents go in input.paths.")
    try:
        return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise JobError(f"{path}, line {line}: the {what} is not UTF-8 text. Save it as UTF-8.") from None


def parse_assignment(assignment: str) -> tuple[str, Any]:
    """Split `section.key=value`, where the value is YAML."""
    key, equals, text = assignment.partition("=")
    if not equals:
        raise JobError(f"--set takes section.key=value; got '{assignment}'.")
    try:
        return key.strip(), parse_yaml(text)[0]
    except Refused as error:
        raise JobError(f"--set {key}: {error.problem}.") from None
    except yaml.YAMLError:
        raise JobError(f"--set {key}: {text!r} is not valid YAML. Put text in quotes: {key}='\"...\"'.") from None


def resolved(values: Mapping[str, Any], base: Path) -> dict[str, Any]:
    """`values` with absolute paths, and with the text of each prompt that has its own file."""
    values = _with_absolute_paths(values, base)
    if isinstance(values.get("prompt"), Mapping):
        prompt = values["prompt"] = dict(values["prompt"])
        for key, target in PROMPT_FILES.items():
            if (path := prompt.pop(key, None)) is None:
                continue
            with _blaming(f"prompt.{key}"):
                if prompt.get(target) is not None:
                    raise JobError(f"prompt.{target} is set too. Keep one of them.")
                # An editor ends a file with a line break that its writer didn't mean.
                prompt[target] = _read_text(Path(str(path)), "prompt file").replace("\r\n", "\n").removesuffix("\n")
    return values


@contextmanager
def _blaming(key: str) -> Iterator[None]:
    try:
        yield
    except JobError as error:
        raise InvalidKeys({key: f"{key}: {error}"}) from None


def with_overrides(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """`values` with each dotted key of `overrides` set."""
    merged = dict(values)
    for dotted, value in overrides.items():
        *parents, last = dotted.split(".")
        place = merged
        for parent in parents:
            inner = {} if place.get(parent) is None else place[parent]
            if not isinstance(inner, Mapping):
                raise JobError(f"Can't set {dotted}: '{parent}' holds {inner!r}, not keys.")
            place[parent] = dict(inner)
            place = place[parent]
        place[last] = value
    return merged


def _with_absolute_paths(values: Mapping[str, Any], base: Path) -> dict[str, Any]:
    """Anchor relative paths at `base`. Values of the wrong shape are left for validation to name."""

    def anchor(path: Any) -> Any:
        if isinstance(path, list | tuple):
            return [anchor(entry) for entry in path]
        if isinstance(path, bool) or not isinstance(path, str | os.PathLike | int | float):
            return path
        if path == "" or "://" in str(path):
            return path
        return os.path.normpath(base / os.path.expanduser(str(path)))

    def anchor_model(name: Any) -> Any:
        is_folder = isinstance(name, os.PathLike) or str(name).startswith((".", "~")) or os.path.isdir(base / str(name))
        return anchor(name) if is_folder else name

    def anchor_entries(entries: Any) -> Any:
        if isinstance(entries, list | tuple):
            return [anchor_entries(entry) for entry in entries]
        if not isinstance(entries, Mapping):
            return entries
        return _with_absolute_paths({"speculation": entries}, base)["speculation"]

    changes = {}
    for section, key, resolve in (
        ("input", "paths", anchor),
        ("output", "path", anchor),
        *(("prompt", key, anchor) for key in PROMPT_FILES),
        ("cache", "url", anchor),
        ("cache", "lookup_static", anchor),
        ("cache", "lookup_dynamic", anchor),
        ("model", "name", anchor_model),
        ("speculation", "draft_model", anchor_model),
        ("speculation", "eagle3_head", anchor_model),
        ("speculation", "strategies", anchor_entries),
    ):
        if isinstance(values.get(section), Mapping) and key in values[section]:
            with _blaming(f"{section}.{key}"):
                value = _expanded(values[section][key], base)
                refuse_credentials(value)
                changes[f"{section}.{key}"] = resolve(value)
    return with_overrides(values, changes)


def _expanded(path: Any, base: Path) -> Any:
    """With the value of each `${NAME}`, unless the path exists as typed."""

    def value(match: re.Match[str]) -> str:
        if not os.environ.get(match[1]):  # an empty one would turn ${DATA}/in into /in
            raise JobError(f"the environment variable {match[1]} is not set. Set it, or write the path out.")
        return os.environ[match[1]]

    if isinstance(path, list | tuple):
        return [_expanded(entry, base) for entry in path]
    return _VARIABLE.sub(value, path) if isinstance(path, str) and not os.path.exists(base / path) else path
