"""What a caller passes to an `Engine`, as rows of the fields that its prompt uses."""

import logging
import re
from collections.abc import Mapping, Sequence, Sized
from dataclasses import replace
from typing import Any

from rapidfuzz.distance import OSA

from ..config.fields import PromptTemplates, find_column
from ..config.lint import lint_fields
from ..config.sections import Checks, Prompt
from ..errors import JobError, listing
from .tables import Table, as_table, column_values, is_column, is_missing

log = logging.getLogger(__name__)

_NAME = re.compile(r"""\{\{|\}\}|\{([^\W\d](?:[^{}"':=,;\\\n]*[^{}"':=,;\\\s])?)\}""")  # unlike JSON or code
_WORD = re.compile(r"[\w.-]+")


class RowMaker:
    """A job parses its prompt against its input's columns. An engine loads before it has seen any.

    So without `fields`, each word in braces is a field. Several words, as in {Variant Price}, are one only for a table
    that has such a column, and otherwise stay as they are typed.
    """

    def __init__(self, prompt: Prompt, checks: Checks, fields: Sequence[str] | None) -> None:
        self._prompt, self._checks = prompt, checks
        self._messages = [prompt.system or "", *prompt.users.values()]
        self._are_declared = fields is not None
        names = list(fields) if fields is not None else _fields_in(self._messages)
        self._text_field = names[0]
        self._optional = [] if self._are_declared else [name for name in names[1:] if not _WORD.fullmatch(name)]
        templates = PromptTemplates.parse(prompt.system, prompt.users_by_key, names, self._text_field)
        self.templates = replace(templates, checked=checks.fields(names))
        for warning in lint_fields(prompt, checks, [name for name in names if name not in self._optional]):
            log.warning(warning)

    def rows_of(self, data: Any) -> list[Mapping[str, Any]]:
        """Raises JobError."""
        as_typed = {name: f"{{{name}}}" for name in self._optional}
        if table := as_table(data):
            self._require_known_columns(table)
            names = [name for name in self.templates.fields if name not in as_typed or table.has(name)]
            columns = map(table.values, names)
            return [as_typed | dict(zip(names, values, strict=True)) for values in zip(*columns, strict=True)]
        if isinstance(data, str | bytes | Mapping):
            raise JobError("generate takes a list of texts or of rows, or a table. For one text, pass [text].")
        items = column_values(data) if is_column(data) else list(data)
        for item in items:  # such as the rows of `itertuples`, whose repr would be rewritten
            if isinstance(item, Sized) and not isinstance(item, str | bytes | Mapping):
                kind = type(item).__name__
                raise JobError(f"A row must be a text or a mapping of fields; got {kind}. Pass a table as it is.")
        if any(isinstance(item, str | bytes) for item in items):
            self._require_text_alone()
        rows = (item if isinstance(item, Mapping) else {self._text_field: item} for item in items)
        return [{name: _value_in(row, name, as_typed.get(name)) for name in self.templates.fields} for row in rows]

    def _require_known_columns(self, table: Table) -> None:
        """No column that the prompt seems to name may reach the model as a name in braces."""
        for name in table.names:
            is_named = any(re.search(rf"(?<!\{{)\{{{re.escape(name)}\}}", message) for message in self._messages)
            if is_named and find_column(name, self.templates.fields) is None:
                raise JobError(f"For {{{name}}} to stand for the table's column, name it in the Engine's `fields`.")
        lint_fields(self._prompt, self._checks, table.names)  # raises for a name that is nearly a column's

    def _require_text_alone(self) -> None:
        others = [name for name in self.templates.fields[1:] if name not in self._optional]
        if others and not self._are_declared:
            raise JobError(
                f"The prompt also uses {listing(f'{{{name}}}' for name in others)}, which a text alone can't fill. "
                f"Pass a table or mappings of fields. For literal braces, write {{{{{others[0]}}}}}."
            )


def _value_in(row: Mapping[Any, Any], field: str, default: Any = None) -> Any:
    """A mapping's keys match as a table's columns do."""
    if (key := find_column(field, [key for key in row if isinstance(key, str)])) is not None:
        return None if is_missing(row[key]) else row[key]
    first, dot, rest = field.partition(".")
    inner = _value_in(row, first) if dot else None
    return _value_in(inner, rest, default) if isinstance(inner, Mapping) else default


def _fields_in(messages: Sequence[str]) -> list[str]:
    """The text first: `text`, or else the last word in braces, since a document mostly ends its prompt."""
    found = [name for message in messages for name in _NAME.findall(message) if name]
    candidates = [name for name in found if _WORD.fullmatch(name)] or found
    if not found or any(find_column("text", [name]) for name in found):
        return ["text", *(name for name in dict.fromkeys(found) if not find_column("text", [name]))]
    if typo := next((name for name in found if OSA.distance(name.casefold(), "text") == 1), None):
        raise JobError(f"The prompt has {{{typo}}}. Did you mean 'text'? If not, name it in the Engine's `fields`.")
    if len(set(found)) > 1:
        log.warning(f"Taking {{{candidates[-1]}}} for the text, which checks and limits go by. Choose with `fields`.")
    return list(dict.fromkeys([candidates[-1], *found]))
