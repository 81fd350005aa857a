"""Job files and overrides, as plain values with absolute paths."""

import os
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import yaml

from ..errors import JobError, brief
from .credentials import refuse_credentials


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, where PyYAML would drop the first silently, and leaves dates as text."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"the key '{key.value}' appears twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)


def read_job_file(path: Path) -> dict[str, Any]:
    try:
        values = yaml.load(path.read_bytes(), _Loader)
    except FileNotFoundError:
        raise JobError(f"The job file {path} doesn't exist.") from None
    except OSError as error:
        raise JobError(f"Can't read the job file {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise JobError(f"{path}{line}: {error.problem}. Text with a colon or braces needs quotes.") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise JobError(f"{path} is not a YAML job file: {brief(error)}.") from None
    if not isinstance(values, dict):
        raise JobError(f"{path} must hold a job's sections (input, output, model, prompt), each with its keys.")
    return with_absolute_paths({str(name): section for name, section in values.items()}, path.absolute().parent)


def parse_assignment(assignment: str) -> tuple[str, Any]:
    """Split `section.key=value`, where the value is YAML."""
    key, equals, text = assignment.partition("=")
    if not equals:
        raise JobError(f"--set takes section.key=value; got '{assignment}'.")
    try:
        return key.strip(), yaml.load(text, _Loader)
    except (yaml.YAMLError, RecursionError):
        raise JobError(f"--set {key}: {text!r} is not valid YAML. Put text in quotes: {key}='\"...\"'.") from None


def with_overrides(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """`values` with each dotted key of `overrides` set."""
    merged = dict(values)
    for dotted, value in overrides.items():
        *parents, last = dotted.split(".")
        place = merged
        for parent in parents:
            inner = place.get(parent) or {}
            if not isinstance(inner, Mapping):
                raise JobError(f"Can't set {dotted}: '{parent}' holds {inner!r}, not keys.")
            place[parent] = dict(inner)
            place = place[parent]
        place[last] = value
    return merged


def with_absolute_paths(values: Mapping[str, Any], base: Path) -> dict[str, Any]:
    """Anchor relative paths at `base`. Values of the wrong shape are left for validation to name."""

    def anchor(path: Any) -> Any:
        if isinstance(path, list | tuple):
            return [anchor(entry) for entry in path]
        if isinstance(path, bool) or not isinstance(path, str | os.PathLike | int) or path == "" or "://" in str(path):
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
        return with_absolute_paths({"speculation": entries}, base)["speculation"]

    changes = {}
    for section, key, resolve in (
        ("input", "paths", anchor),
        ("output", "path", anchor),
        ("cache", "url", anchor),
        ("cache", "lookup_static", anchor),
        ("cache", "lookup_dynamic", anchor),
        ("model", "name", anchor_model),
        ("speculation", "draft_model", anchor_model),
        ("speculation", "eagle3_head", anchor_model),
        ("speculation", "strategies", anchor_entries),
    ):
        if isinstance(values.get(section), Mapping) and key in values[section]:
            refuse_credentials(values[section][key])
            changes[f"{section}.{key}"] = resolve(values[section][key])
    return with_overrides(values, changes)
