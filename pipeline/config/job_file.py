"""Reads job files and `--set` overrides into plain values with absolute paths, ready for validation."""

import codecs
import json
import logging
import os
import re
import shlex
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from ..errors import JobError, brief
from .lint import lint_yaml
from .sections import PROMPT_FILES
from .validation import InvalidKeys, with_line_numbers

log = logging.getLogger(__name__)

_MAX_FILE_BYTES = 4 << 20
_MAX_VALUES = 100_000
_MAX_DEPTH = 32

_PLAIN_INT = re.compile(r"[-+]?(0|[1-9]\d{0,99}|[1-9]\d{0,2}(_\d{3}){1,30}|0x[\da-fA-F_]{1,99})")
_VARIABLE = re.compile(r"\$\{(\w+)\}")
_SECRET = re.compile(
    r"(\w+)://(?:[^/@:]*:(?!\d+/)[^@]*@|.*[?&;](?:sig|signature|x-amz-\w+|x-goog-\w+|\w*token|\w*key|password)=)",
    re.IGNORECASE,
)


class JobFile(NamedTuple):
    values: dict[str, Any]
    lines: dict[str, int]  # by dotted key
    relative_inputs: frozenset[str]  # the input.paths that were typed as relative paths, now absolute


def read_job_file(path: Path) -> JobFile:
    source = _read_text(path, "job file")
    try:
        values, lines = parse_yaml(source)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = f"{error.context}, {error.problem}" if str(error.problem).startswith("but") else error.problem
        raise JobError(f"{path}{line}: {problem}.{_syntax_hint(error, source)}") from None
    except yaml.reader.ReaderError as error:
        number = source.count("\n", 0, error.position) + 1
        raise JobError(f"{path} is not a YAML job file: line {number} has an {brief(error)}.") from None
    if not isinstance(values, dict):
        raise JobError(
            f"{path} must hold a job's sections (input, output, model, prompt), each with its keys. "
            "If it is a document, give it an --input of its own, or put the glob in quotes."
        )
    values = {str(name): section for name, section in values.items()}
    for warning in lint_yaml(source, values, lines):
        log.warning(f"{path}, {warning}")
    with with_line_numbers(path, lines):
        resolved = resolve_paths(values, path.absolute().parent)
    pairs = zip(_input_paths(values), _input_paths(resolved), strict=True)
    return JobFile(resolved, lines, frozenset(absolute for typed, absolute in pairs if _is_relative(typed)))


def parse_assignment(assignment: str) -> tuple[str, Any]:
    """Split `section.key=value`, where the value is YAML."""
    key, equals, text = assignment.partition("=")
    if not equals:
        raise JobError(f"--set takes section.key=value; got '{assignment}'.")
    try:
        return key.strip(), parse_yaml(text)[0]
    except _RefusedYaml as error:
        raise JobError(f"--set {key}: {error.problem}.") from None
    except yaml.YAMLError:
        raise JobError(f"--set {key}: {text!r} is not valid YAML. Put text in quotes: {key}='\"...\"'.") from None


def with_overrides(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """`values` with each dotted key of `overrides` set."""
    merged = dict(values)
    for dotted, value in overrides.items():
        *parents, last = dotted.split(".")
        section = merged
        for parent in parents:
            inner = {} if section.get(parent) is None else section[parent]
            if not isinstance(inner, Mapping):
                raise JobError(f"Can't set {dotted}: '{parent}' holds {inner!r}, not keys.")
            section[parent] = dict(inner)
            section = section[parent]
        section[last] = value
    return merged


def resolve_paths(values: Mapping[str, Any], base: Path) -> dict[str, Any]:
    """`values` with absolute paths, and with the content of each prompt or schema that has its own file."""
    if isinstance(values.get("backend"), str):  # the short form, spelt out so that overrides can add to it
        values = {**values, "backend": {"name": values["backend"]}}
    values = _with_absolute_paths(values, base)
    if isinstance(values.get("prompt"), Mapping):
        prompt = values["prompt"] = dict(values["prompt"])
        for key, target in PROMPT_FILES.items():
            path = prompt.pop(key, None)
            if path is None:
                continue
            with _errors_under_key(f"prompt.{key}"):
                if prompt.get(target) is not None:
                    raise JobError(f"prompt.{target} is set too. Keep one of them.")
                # Editors end a file with a line break, which is no part of the prompt.
                prompt[target] = _read_text(Path(str(path)), "prompt file").replace("\r\n", "\n").removesuffix("\n")
    if isinstance(values.get("sampling"), Mapping) and isinstance(path := values["sampling"].get("json_schema"), str):
        with _errors_under_key("sampling.json_schema"):
            values = with_overrides(values, {"sampling.json_schema": _read_schema(Path(path))})
    return values


def _read_schema(path: Path) -> Any:
    source = _read_text(path, "schema file")
    try:
        return parse_yaml(source)[0] if path.suffix.lower() in (".yaml", ".yml") else json.loads(source)
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        fix = "Save the schema alone, without a code fence, and in JSON without comments or a comma before a bracket"
        raise JobError(f"{path} holds no JSON Schema: {brief(error)}. {fix}.") from None


def refuse_credentials(urls: Any) -> None:
    """Raises JobError if a URL, or any in a list of them, holds a secret."""
    for url in _as_list(urls):
        if match := _SECRET.search(str(url)):
            raise JobError(
                f"A {match[1]}:// URL holds a password, key or signature, which would be stored with the run. "
                "Take it out, and give it to the storage driver instead, as with AWS_SECRET_ACCESS_KEY."
            )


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
        is_path = isinstance(name, os.PathLike) or str(name).startswith((".", "~")) or str(name).endswith(".gguf")
        return anchor(name) if is_path or os.path.isdir(base / str(name)) else name

    def anchor_served_model(name: Any) -> Any:
        is_label = values["backend"].get("name") not in ("vllm", "llama-server")  # even if it looks like a path
        return name if is_label else anchor_model(name)

    def anchor_program(command: Any) -> Any:
        """As in a shell, a program whose name has no slash is left for PATH to find."""
        if isinstance(command, str | os.PathLike):
            try:
                command = [command] if os.path.isfile(anchor(command)) else shlex.split(os.fspath(command))
            except ValueError:
                return command
        if isinstance(command, list | tuple) and command and "/" in str(command[0]):
            return [anchor(command[0]), *command[1:]]
        return command

    def anchor_entries(entries: Any) -> Any:
        if isinstance(entries, list | tuple):
            return [anchor_entries(entry) for entry in entries]
        if not isinstance(entries, Mapping):
            return entries
        return _with_absolute_paths({"speculation": entries}, base)["speculation"]

    path_keys = (
        ("input", "paths", anchor),
        ("output", "path", anchor),
        *(("prompt", key, anchor) for key in PROMPT_FILES),
        ("sampling", "json_schema", anchor),
        ("cache", "url", anchor),
        ("cache", "lookup_static", anchor),
        ("cache", "lookup_dynamic", anchor),
        ("model", "name", anchor_model),
        ("backend", "model", anchor_served_model),
        ("backend", "command", anchor_program),
        ("speculation", "draft_model", anchor_model),
        ("speculation", "eagle3_head", anchor_model),
        ("speculation", "strategies", anchor_entries),
    )
    changes = {}
    for section, key, resolve in path_keys:
        if isinstance(values.get(section), Mapping) and key in values[section]:
            with _errors_under_key(f"{section}.{key}"):
                value = _expand_variables(values[section][key], base)
                refuse_credentials(value)
                changes[f"{section}.{key}"] = resolve(value)
    return with_overrides(values, changes)


def _expand_variables(path: Any, base: Path) -> Any:
    """Replace each `${NAME}` with its environment variable, unless the path exists as typed."""

    def value(match: re.Match[str]) -> str:
        if not os.environ.get(match[1]):  # an empty one would turn ${DATA}/in into /in
            raise JobError(f"the environment variable {match[1]} is not set. Set it, or write the path out.")
        return os.environ[match[1]]

    if isinstance(path, list | tuple):
        return [_expand_variables(entry, base) for entry in path]
    return _VARIABLE.sub(value, path) if isinstance(path, str) and not os.path.exists(base / path) else path


@contextmanager
def _errors_under_key(key: str) -> Iterator[None]:
    """Attribute a JobError to `key`, so that its message can name the line."""
    try:
        yield
    except JobError as error:
        raise InvalidKeys({key: f"{key}: {error}"}) from None


def _input_paths(values: Mapping[str, Any]) -> list[str]:
    paths = values["input"].get("paths") if isinstance(values.get("input"), Mapping) else []
    return [str(path) for path in _as_list(paths)]


def _is_relative(path: str) -> bool:
    path = os.path.expanduser(os.path.expandvars(path))
    return "://" not in path and not os.path.isabs(path)


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _read_text(path: Path, what: str) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except FileNotFoundError:
        raise JobError(f"The {what} {path} doesn't exist.") from None
    except OSError as error:
        hint = " A folder of documents goes after --input." if path.is_dir() and what == "job file" else ""
        raise JobError(f"Can't read the {what} {path}: {error.strerror}.{hint}") from None
    if len(data) > _MAX_FILE_BYTES:
        raise JobError(
            f"{path} is over {_MAX_FILE_BYTES >> 20} MB, the limit for a {what}. Documents go in input.paths."
        )
    try:
        return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise JobError(f"{path}, line {line}: the {what} is not UTF-8 text. Save it as UTF-8.") from None


def _syntax_hint(error: yaml.MarkedYAMLError, source: str) -> str:
    if isinstance(error, _RefusedYaml):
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


def parse_yaml(source: str | bytes) -> tuple[Any, dict[str, int]]:
    """The values, and the line of each section and of each dotted key in one. Raises yaml.YAMLError."""
    loader = _Loader(source)
    root = loader.get_single_node()
    try:
        values = root and loader.construct_document(root)
    except (ValueError, KeyError) as error:  # from a tag, as in `!!float x`
        raise _RefusedYaml(problem=f"a value doesn't fit its tag: {error}") from None
    lines = {}
    for section, keys in _pairs(root):
        lines[str(section.value)] = section.start_mark.line + 1
        lines |= {f"{section.value}.{key.value}": key.start_mark.line + 1 for key, _ in _pairs(keys)}
    return values, lines


def _pairs(node: yaml.Node | None) -> list[tuple[yaml.Node, yaml.Node]]:
    return node.value if isinstance(node, yaml.MappingNode) else []


class _RefusedYaml(yaml.MarkedYAMLError):
    """Valid YAML that a job may not hold."""


class _Size(NamedTuple):
    """Of a YAML node, with its aliases expanded."""

    values: int
    characters: int
    depth: int


class _Loader(yaml.SafeLoader):
    """Limits a file's size with its aliases expanded, and refuses a repeated key, where PyYAML drops the first."""

    def __init__(self, source: str | bytes) -> None:
        super().__init__(source)
        self._values = 0
        self._characters = 0
        self._depth = 0
        self._max_depth = 0  # reached within the node that is being composed
        self._sizes: dict[str, _Size] = {}  # by anchor

    def fetch_more_tokens(self) -> None:
        # The scanner looks ahead of the composer, in time that grows with the square of the open brackets.
        if self.flow_level > _MAX_DEPTH:
            self._count(_Size(0, 0, self.flow_level), self.get_mark())
        super().fetch_more_tokens()

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        event: Any = self.peek_event()
        mark = event.start_mark
        if isinstance(event, yaml.AliasEvent):
            if event.anchor in self.anchors and event.anchor not in self._sizes:
                raise _RefusedYaml(problem=f"*{event.anchor} lies within itself", problem_mark=mark)
            self._count(self._sizes.get(event.anchor or "", _Size(1, 0, 1)), mark)
            return super().compose_node(parent, index)
        before = _Size(self._values, self._characters, self._max_depth)
        self._max_depth = 0
        self._count(_Size(1, len(getattr(event, "value", "")), 1), mark)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if event.anchor:
            self._sizes[event.anchor] = _Size(
                self._values - before.values, self._characters - before.characters, self._max_depth - self._depth
            )
        self._max_depth = max(self._max_depth, before.depth)
        return node

    def _count(self, size: _Size, mark: Any) -> None:
        self._values += size.values
        self._characters += size.characters
        self._max_depth = max(self._max_depth, self._depth + size.depth)
        if self._max_depth > _MAX_DEPTH:
            raise _RefusedYaml(problem=f"a job may nest at most {_MAX_DEPTH} levels deep", problem_mark=mark)
        if self._values > _MAX_VALUES or self._characters > _MAX_FILE_BYTES:
            problem = (
                f"a job may hold {_MAX_VALUES:,} values and {_MAX_FILE_BYTES >> 20} MB, with its aliases written out. "
                "Name a folder or a glob rather than each file"
            )
            raise _RefusedYaml(problem=problem, problem_mark=mark)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise _RefusedYaml(problem=f"the key '{key.value}' appears twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def _construct_int(loader: yaml.SafeLoader, node: yaml.ScalarNode) -> int | str:
    """YAML would read the folder `007` as 7, `2024_01` as 202401, and `12:30` as 750.

    These stay text. Validation still converts them for a key that wants a number.
    """
    return loader.construct_yaml_int(node) if _PLAIN_INT.fullmatch(node.value) else node.value


class _TypedFloat(float):
    """A float whose `str` is what was typed: the folder `2024.10` is not `2024.1`."""

    typed: str

    def __str__(self) -> str:
        return self.typed


def _construct_float(loader: yaml.SafeLoader, node: yaml.ScalarNode) -> float:
    number = _TypedFloat(loader.construct_yaml_float(node))
    number.typed = node.value
    return number


_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)
_Loader.add_constructor("tag:yaml.org,2002:int", _construct_int)
_Loader.add_constructor("tag:yaml.org,2002:float", _construct_float)
