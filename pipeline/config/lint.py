"""Speculation settings that do nothing in their job, or keep a strategy from drafting."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from .sections import Cache, one_or_many
from .speculation import REGISTRY, DraftSettings, Settled, Speculation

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


def remarks_on(speculation: Speculation, cache: Cache, *, is_chain: bool = True) -> list[str]:
    """Strategies that are only compared with each other are no chain."""
    return list(dict.fromkeys([*_remarks(speculation, cache), *(_repeats(speculation) if is_chain else ())]))


def _repeats(speculation: Speculation) -> Iterator[str]:
    names, parts = ", ".join(entry.name for entry in speculation.strategies), speculation.parts()
    for at, part in enumerate(parts):
        if part in parts[:at] and not part.min_acceptance_rate:
            yield f"'{part.name}' is in [{names}] twice with the same settings, so the second adds nothing."


def _remarks(speculation: Speculation, cache: Cache) -> Iterator[str]:
    entries = list(zip(speculation.strategies, speculation.chain(), strict=False))
    names, parts = ", ".join(entry.name for entry in speculation.strategies), speculation.parts()
    for key in _changed(speculation):
        users = [own for own, entry in entries if entry.uses(key)]
        if not users:
            yield f"speculation.{key} has no effect, since [{names}] doesn't use it.{_users_of(key)}"
        elif all(key in own.model_fields_set for own in users):
            yield f"speculation.{key} has no effect, since each strategy that uses it has its own."
    for own, entry in entries:
        yield from (
            f"{key} has no effect on '{own.name}'.{_users_of(key)}" for key in _changed(own) if not entry.uses(key)
        )
    if not any(REGISTRY[part.name].reads_caches for part in parts):
        files = (key for key in ("lookup_static", "lookup_dynamic") if getattr(cache, key))
        yield from (f"cache.{key} gives no drafts, since [{names}] reads no cache." for key in files)
    elif cache.lookup_dynamic and not cache.dynamic_mb:
        yield "cache.dynamic_mb is 0, which leaves the dynamic level no room for cache.lookup_dynamic."
    if speculation.budget == "off" and any(len(entry.parts()) > 1 for _, entry in entries):
        yield "With speculation.budget off, 'auto' takes its models for free, and asks them even where that is slower."
    yield from (f"'{part.name}' never drafts, since {reason}." for part in parts if (reason := _silencer(part)))


def _changed(settings: DraftSettings) -> list[str]:
    return [key for key, value in settings.given.items() if value != DraftSettings.model_fields[key].default]


def _users_of(key: str) -> str:
    users = [name for name, own in REGISTRY.items() if key in own.defaults or key == own.needs]
    return f" It is for {', '.join(users)}." if users else ""


def _silencer(part: Settled) -> str | None:
    n, m = part.ngram_size_n, part.ngram_size_m
    if part.n_max == 0:
        return "n_max is 0"
    if m and m < part.n_min:
        return f"ngram_size_m ({m}) is below n_min ({part.n_min})"
    if m and m < n and part.name == "ngram-simple":
        return f"ngram_size_m ({m}) is below ngram_size_n ({n})"
    return None
