"""Valid YAML that doesn't say what its writer meant."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from .values import one_or_many

_TEXTS = ("prompt.user", "prompt.system", "sampling.stop")
_PATTERNS = ("checks.required", "checks.forbidden")
_UNQUOTED_HASH = re.compile(r"""\s*\w+:\s+[^\s"'|>\[{#][^#]* #\S""")
_NOT_DOUBLE_QUOTED = re.compile(r"""\s*\w+:\s+\[?\s*[^\s"|>\[].*?(?<!\\)\\n(?![a-z])""")  # unlike LaTeX's \newline


def slips_in(source: str, values: Mapping[str, Any], lines: Mapping[str, int]) -> Iterator[str]:
    typed = source.splitlines()
    for key in (key for key in (*_TEXTS, *_PATTERNS) if key in lines):
        section, _, name = key.partition(".")
        own = values.get(section)  # a dotted key typed at the top has a line too, and is refused later
        line, place = typed[lines[key] - 1], f"line {lines[key]}: {key}"
        value = own.get(name) if isinstance(own, Mapping) else None
        texts = [text for text in one_or_many(value) if isinstance(text, str)] if isinstance(value, str | list) else []
        if _UNQUOTED_HASH.match(line):
            yield f"{place} ends before the #, which starts a comment. To keep the rest, put the text in quotes."
        if key in _TEXTS and _NOT_DOUBLE_QUOTED.match(line) and any(r"\n" in text for text in texts):
            yield rf"{place} has a backslash and an n. For a line break, write \n within double quotes."
        if key in _PATTERNS and any("\b" in text for text in texts):
            yield rf"{place} has a backspace: that is \b within double quotes. Put patterns in single quotes."
