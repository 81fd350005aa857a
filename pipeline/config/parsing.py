"""YAML as people type it, within limits that keep a refusal quick."""

import re
from collections.abc import Hashable
from typing import Any, NamedTuple

import yaml

MOST_BYTES = 4 << 20
_MOST_VALUES = 100_000
_DEEPEST = 32
_PLAIN_WHOLE = re.compile(r"[-+]?(0|[1-9]\d{0,99}|[1-9]\d{0,2}(_\d{3}){1,30}|0x[\da-fA-F_]{1,99})")


class Refused(yaml.MarkedYAMLError):
    """It is YAML, but no job."""


class _Extent(NamedTuple):
    values: int
    characters: int
    depth: int


class _Loader(yaml.SafeLoader):
    """Counts an alias as all that it stands for, and refuses a repeated key, where PyYAML would drop the first."""

    def __init__(self, source: str | bytes) -> None:
        super().__init__(source)
        self._values = self._characters = self._depth = self._deepest = 0
        self._extents: dict[str, _Extent] = {}  # by anchor

    def fetch_more_tokens(self) -> None:
        # The scanner looks ahead of the composer, in time that grows with the square of the open brackets.
        if self.flow_level > _DEEPEST:
            self._count(_Extent(0, 0, self.flow_level), self.get_mark())
        super().fetch_more_tokens()

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        event: Any = self.peek_event()
        mark = event.start_mark
        if isinstance(event, yaml.AliasEvent):
            if event.anchor in self.anchors and event.anchor not in self._extents:
                raise Refused(problem=f"*{event.anchor} lies within itself", problem_mark=mark)
            self._count(self._extents.get(event.anchor or "", _Extent(1, 0, 1)), mark)
            return super().compose_node(parent, index)
        before, self._deepest = _Extent(self._values, self._characters, self._deepest), 0
        self._count(_Extent(1, len(getattr(event, "value", "")), 1), mark)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if event.anchor:
            self._extents[event.anchor] = _Extent(
                self._values - before.values, self._characters - before.characters, self._deepest - self._depth
            )
        self._deepest = max(self._deepest, before.depth)
        return node

    def _count(self, extent: _Extent, mark: Any) -> None:
        self._values += extent.values
        self._characters += extent.characters
        self._deepest = max(self._deepest, self._depth + extent.depth)
        if self._deepest > _DEEPEST:
            raise Refused(problem=f"a job may nest at most {_DEEPEST} levels deep", problem_mark=mark)
        if self._values > _MOST_VALUES or self._characters > MOST_BYTES:
            problem = (
                f"a job may hold {_MOST_VALUES:,} values and {MOST_BYTES >> 20} MB, with its aliases written out. "
                "Name a folder or a glob rather than each file"
            )
            raise Refused(problem=problem, problem_mark=mark)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise Refused(problem=f"the key '{key.value}' appears twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def _whole(loader: yaml.SafeLoader, node: yaml.ScalarNode) -> int | str:
    """YAML would read the folder `007` as 7, `2024_01` as 202401, and `12:30` as 750.

    A key that wants a number reads the text as one.
    """
    return loader.construct_yaml_int(node) if _PLAIN_WHOLE.fullmatch(node.value) else node.value


class _Real(float):
    """As text it is what was typed: the folder `2024.10` is not `2024.1`."""

    typed: str

    def __str__(self) -> str:
        return self.typed


def _real(loader: yaml.SafeLoader, node: yaml.ScalarNode) -> float:
    number = _Real(loader.construct_yaml_float(node))
    number.typed = node.value
    return number


_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)
_Loader.add_constructor("tag:yaml.org,2002:int", _whole)
_Loader.add_constructor("tag:yaml.org,2002:float", _real)


def parse_yaml(source: str | bytes) -> tuple[Any, dict[str, int]]:
    """The values, and the line of each section and of each dotted key in one. Raises yaml.YAMLError."""
    loader = _Loader(source)
    root = loader.get_single_node()
    try:
        values = root and loader.construct_document(root)
    except (ValueError, KeyError) as error:  # from a tag, as in `!!float x`
        raise Refused(problem=f"a value doesn't fit its tag: {error}") from None
    lines = {}
    for section, keys in _pairs(root):
        lines[str(section.value)] = section.start_mark.line + 1
        lines |= {f"{section.value}.{key.value}": key.start_mark.line + 1 for key, _ in _pairs(keys)}
    return values, lines


def _pairs(node: yaml.Node | None) -> list[tuple[yaml.Node, yaml.Node]]:
    return node.value if isinstance(node, yaml.MappingNode) else []
