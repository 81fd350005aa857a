"""Warnings about a valid job that probably doesn't do what its author meant."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from .fields import looks_like_code, near_misses, no_such_field
from .sections import Cache, Checks, Chunking, Input, Prompt, Sampling, one_or_many
from .speculation import REGISTRY, Speculation, StrategySettings

_TEXT_KEYS = ("prompt.user", "prompt.system", "prompt.prefill", "sampling.stop")
_PATTERN_KEYS = ("checks.required", "checks.forbidden", "sampling.regex", "output.extract")
_UNQUOTED_HASH = re.compile(r"""\s*\w+:\s+[^\s"'|>\[{#][^#]* #\S""")
_NOT_DOUBLE_QUOTED = re.compile(r"""\s*\w+:\s+\[?\s*[^\s"|>\[].*?(?<!\\)\\n(?![a-z])""")  # unlike LaTeX's \newline


def lint_yaml(source: str, values: Mapping[str, Any], lines: Mapping[str, int]) -> Iterator[str]:
    """Warnings about prompts and patterns that YAML reads differently from how they look."""
    source_lines = source.splitlines()
    for key in (*_TEXT_KEYS, *_PATTERN_KEYS):
        if key not in lines:
            continue
        line = source_lines[lines[key] - 1]
        where = f"line {lines[key]}: {key}"
        texts = _texts_at(values, key)
        if _UNQUOTED_HASH.match(line):
            yield f"{where} ends before the #, which starts a comment. To keep the rest, put the text in quotes."
        if key in _TEXT_KEYS and _NOT_DOUBLE_QUOTED.match(line) and any(r"\n" in text for text in texts):
            yield rf"{where} has a backslash and an n. For a line break, write \n within double quotes."
        if key in _PATTERN_KEYS and any("\b" in text for text in texts):
            yield rf"{where} has a backspace: that is \b within double quotes. Put patterns in single quotes."


def lint_fields(prompt: Prompt, checks: Checks, columns: Collection[str], *, is_stored: bool = False) -> list[str]:
    """Raises JobError for braces that nearly name a column, and returns warnings about those that may be code.

    A job that `is_stored` in a run only gets warnings, since that run couldn't go on with another prompt.
    """
    texts = [("prompt.system", prompt.system or ""), *prompt.users_by_key.items()]
    texts += [(f"checks.{key}", pattern) for key in ("required", "forbidden") for pattern in getattr(checks, key)]
    warnings = []
    for key, text in texts:
        for name, column in near_misses(text, columns):
            if not is_stored and not looks_like_code(name):
                raise no_such_field(key, name, f" Did you mean '{column}'?", columns)
            warnings.append(f"{key} keeps {{{name}}} as it is typed. For the column's value, write {{{column}}}.")
    return list(dict.fromkeys(warnings))


def lint_redo(input: Input, chunking: Chunking, cache: Cache) -> Iterator[str]:
    if input.on_changed == "redo" and chunking.by == "paragraph" and cache.reuse and not cache.url:
        yield "An edited file is rewritten whole. To pay only for its changed paragraphs in later runs, set cache.url."


def lint_rewrites(prompt: Prompt, sampling: Sampling, text_field: str) -> Iterator[str]:
    """Warnings about variants and samples that cost more than they need to."""
    if sampling.n > 1 and not sampling.temperature:
        yield f"sampling.n is {sampling.n}, but greedy samples are all the same. Set sampling.temperature, such as 0.7."
    field = f"{{{text_field}}}"
    openings = {user.partition(field)[0] for user in prompt.users.values() if field in user}
    if len(openings) > 1:
        yield (
            f"The variants differ before {field}, so the model reads each document {len(openings)} times. "
            f"Start each variant with {field} and put its instruction after that, and it reads each once."
        )


def lint_speculation(speculation: Speculation, cache: Cache, *, is_chain: bool = True) -> list[str]:
    """Warnings about settings that have no effect, or that keep a strategy from drafting.

    `is_chain` is false for strategies that are only compared with each other, where one may well appear twice.
    """
    warnings = [*_unused_settings(speculation), *_unused_cache_files(speculation, cache)]
    if speculation.budget == "off" and any(len(entry.parts()) > 1 for entry in speculation.chain()):
        warnings.append(
            "With speculation.budget off, 'auto' takes its models for free, and asks them even where that is slower."
        )
    for part in speculation.parts():
        if reason := _why_never_drafts(part):
            warnings.append(f"'{part.name}' never drafts, since {reason}.")
    if is_chain:
        warnings += _repeated_strategies(speculation)
    return list(dict.fromkeys(warnings))


def _texts_at(values: Mapping[str, Any], key: str) -> list[str]:
    section_name, _, name = key.partition(".")
    section = values.get(section_name)  # missing if the dotted key was typed at the top, which validation refuses
    value = section.get(name) if isinstance(section, Mapping) else None
    if not isinstance(value, str | list):
        return []
    return [text for text in one_or_many(value) if isinstance(text, str)]


def _unused_settings(speculation: Speculation) -> Iterator[str]:
    # Each entry as it was typed, and with the section's settings merged in.
    entries = list(zip(speculation.strategies, speculation.chain(), strict=False))
    for key in speculation.changed:
        users = [typed for typed, merged in entries if merged.uses(key)]
        if not users:
            yield f"speculation.{key} has no effect, since [{_names(speculation)}] doesn't use it.{_users_of(key)}"
        elif all(key in typed.model_fields_set for typed in users):
            yield f"speculation.{key} has no effect, since each strategy that uses it has its own."
    for typed, merged in entries:
        for key in typed.changed:
            if not merged.uses(key):
                yield f"{key} has no effect on '{typed.name}'.{_users_of(key)}"


def _unused_cache_files(speculation: Speculation, cache: Cache) -> Iterator[str]:
    if not any(REGISTRY[part.name].reads_caches for part in speculation.parts()):
        for key in ("lookup_static", "lookup_dynamic"):
            if getattr(cache, key):
                yield f"cache.{key} gives no drafts, since [{_names(speculation)}] reads no cache."
    elif cache.lookup_dynamic and not cache.dynamic_mb:
        yield "cache.dynamic_mb is 0, which leaves the dynamic level no room for cache.lookup_dynamic."


def _repeated_strategies(speculation: Speculation) -> Iterator[str]:
    names = _names(speculation)
    parts = speculation.parts()
    for index, part in enumerate(parts):
        if part in parts[:index] and not part.min_acceptance_rate:
            yield f"'{part.name}' is in [{names}] twice with the same settings, so the second adds nothing."


def _why_never_drafts(part: StrategySettings) -> str | None:
    n = part.ngram_size_n
    m = part.ngram_size_m
    if part.n_max == 0:
        return "n_max is 0"
    if m and m < part.n_min:
        return f"ngram_size_m ({m}) is below n_min ({part.n_min})"
    if m and m < n and part.name == "ngram-simple":
        return f"ngram_size_m ({m}) is below ngram_size_n ({n})"
    return None


def _names(speculation: Speculation) -> str:
    return ", ".join(entry.name for entry in speculation.strategies)


def _users_of(key: str) -> str:
    users = [name for name, spec in REGISTRY.items() if spec.uses(key)]
    return f" It is for {', '.join(users)}." if users else ""
