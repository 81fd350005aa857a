"""The fields of a row: how their names match columns, and the prompt templates that they fill."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from rapidfuzz import fuzz

from ..errors import JobError, listing, suggest

MOST_ROW_BYTES = 32 << 20

_BRACES = re.compile(r"\{\{|\}\}|\{([^{}]*)\}|[{}]")
_PLAIN_WORD = re.compile(r"[^\W\d][\w-]*(\.[\w-]+)*")
_CODE_MARKS = frozenset("\"':=,;\\")  # within braces, they show JSON, CSS or a pattern
_NEAR_SCORE = 75  # of 100, as for one wrong letter in four


class Unusable(NamedTuple):
    """Takes the place of a value that can't be read, and gives its row a status."""

    status: str
    cause: str


def oversized(what: str) -> Unusable:
    limit = f"the limit of {MOST_ROW_BYTES >> 20} MB, which holds with chunking.max_tokens too"
    return Unusable("too_long", f"{what} is over {limit}; split the document")


def normalize_name(name: str) -> str:
    """A column name without case or white space, for comparing."""
    return "".join(name.split()).casefold()


def find_column(name: str, columns: Collection[str]) -> str | None:
    """The column of this name, or else the only one that differs from it just by case or spaces."""
    if name in columns:
        return name
    alike = [column for column in columns if normalize_name(column) == normalize_name(name)]
    return alike[0] if len(alike) == 1 else None


class Fragment(NamedTuple):
    """Part of a template: literal text, or a field."""

    text: str
    is_field: bool


@dataclass(frozen=True)
class Template:
    """Text with `{fields}`. Doubled braces are literal, and so are those that hold no plain name, as in JSON."""

    pieces: tuple[Fragment, ...]

    @classmethod
    def parse(cls, text: str, columns: Collection[str], key: str, text_field: str | None = None) -> Self:
        """Split the value of the job's `key`. `columns` has every name that can be a field, dotted paths too."""
        return cls(tuple(piece for piece in _split(text, columns, key, text_field) if piece.text))

    @property
    def fields(self) -> list[str]:
        return [piece.text for piece in self.pieces if piece.is_field]

    def fill(self, values: Mapping[str, str]) -> list[Fragment]:
        """The pieces with each field's value in its place. Values are never read for braces."""
        return [Fragment(values[piece.text], True) if piece.is_field else piece for piece in self.pieces]


@dataclass(frozen=True)
class PromptTemplates:
    """A job's system and user prompts, parsed against its input."""

    system: Template | None
    user: Template  # of the first variant
    text_field: str
    checked: tuple[str, ...] = ()  # the fields that the patterns of `checks` use
    texts_are_files: bool = False  # each row is a whole text file, and not a table's cell
    later_users: tuple[Template, ...] = ()  # of the other variants

    @classmethod
    def parse(
        cls, system: str | None, user: str | Mapping[str, str], columns: Collection[str], text_field: str
    ) -> Self:
        """`user` is one message, or each variant's by its dotted key."""
        system_template = None if system is None else Template.parse(system, columns, "prompt.system", text_field)
        users = []
        for key, text in ({"prompt.user": user} if isinstance(user, str) else user).items():
            users.append(Template.parse(text, columns, key, text_field))
            if not users[-1].fields and not (system_template and system_template.fields):
                raise JobError(
                    f"{key} has no field, so every row would get the same prompt. "
                    f"Put {{{text_field}}} where the document belongs."
                )
        return cls(system_template, users[0], text_field, later_users=tuple(users[1:]))

    @property
    def variants(self) -> list[Self]:
        """Each variant, as if it were the job's only prompt."""
        return [replace(self, user=user, later_users=()) for user in (self.user, *self.later_users)]

    @property
    def fields(self) -> list[str]:
        """Every field that a row must supply, the text first."""
        prompted = [name for own in (self.system, self.user, *self.later_users) if own for name in own.fields]
        return list(dict.fromkeys([self.text_field, *prompted, *self.checked]))


def near_misses(text: str, columns: Collection[str]) -> Iterator[tuple[str, str]]:
    """What stands in braces that a template takes as literal although it is like a column, each with that column."""
    for match in _BRACES.finditer(text):
        name = match[1]
        if not name or not any(map(str.isalpha, name)) or _column_of(name, columns):
            continue
        if _PLAIN_WORD.fullmatch(name):  # a template refuses it
            continue
        marks = _CODE_MARKS.intersection(name)
        scores = {column: _likeness(name, column) for column in columns if marks.issubset(column)}
        if scores and scores[nearest := max(scores, key=scores.__getitem__)] >= _NEAR_SCORE:
            yield name, nearest


def looks_like_code(name: str) -> bool:
    """Whether it is one word with space on both sides, as in JavaScript's `const { text } = row`."""
    return name[0].isspace() and name[-1].isspace() and len(name.split()) == 1


def no_such_field(key: str, name: str, hint: str, columns: Collection[str]) -> JobError:
    return JobError(
        f"{key} has the field {{{name}}}, but the input has no such column.{hint}\n"
        f"Its columns are: {listing(columns)}. For literal braces, write {{{{{name}}}}}."
    )


def _likeness(name: str, column: str) -> float:
    in_any_order = fuzz.token_sort_ratio(name.casefold(), column.casefold())
    return max(fuzz.ratio(normalize_name(name), normalize_name(column)), in_any_order)


def _column_of(name: str, columns: Collection[str]) -> str | None:
    is_padded = name not in columns and name != name.strip()  # `{ text }` is more likely code
    return None if is_padded else find_column(name, columns)


def _split(text: str, columns: Collection[str], key: str, text_field: str | None) -> Iterator[Fragment]:
    done = 0
    unclosed = 0  # single opening braces: in a JSON example, `}}` closes two of them and is no escape
    for match in _BRACES.finditer(text):
        yield Fragment(text[done : match.start()], False)
        done = match.end()
        braces, name = match.group(0, 1)
        if name is not None and (column := _column_of(name, columns)):
            yield Fragment(column, True)
        elif name is not None and _PLAIN_WORD.fullmatch(name):
            hint = suggest(name, columns)
            if text_field and normalize_name(name) == "text":
                hint = f" Did you mean '{text_field}'? The documents are in that column, so write {{{text_field}}}."
            raise no_such_field(key, name, hint, columns)
        elif braces == "{{" or (braces == "}}" and not unclosed):
            yield Fragment(braces[0], False)
        else:
            unclosed = max(0, unclosed + braces.count("{") - braces.count("}"))
            yield Fragment(braces, False)
    yield Fragment(text[done:], False)
