"""The checks that a job asks for."""

import ast
import json
import re
import textwrap
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping

import regex

from ..config.fields import PromptTemplates, Template
from ..config.sections import Checks
from .facts import differences, facts_in, missing, numbers_in_words
from .markdown import code_fences
from .preamble import has_preamble, has_refusal

Flags = Iterator[str]

_LENGTH_SLACK = 20  # characters; a ratio says little about a few words
_PATTERN_SECONDS = 2.0

_NEGATION = re.compile(
    r"\b(?:no(?!\. ?\d)|not(?! only)|never|none|nothing|nobody|nowhere|neither|nor|cannot|without)\b|n['\u2019]t\b"
    r"|\b(?:ca|wo|do|does|did|is|are|was|were|has|have|had|could|should|would)nt\b"
)
# In scripts without spaces, each character counts as a word.
_WORD = regex.compile(r"[\w--[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]]+|\w", regex.V1)


def length(source: str, rewrite: str, least: float | None, most: float | None) -> Flags:
    before, after = len(source), len(rewrite)
    if least and after < least * before and (before - after > _LENGTH_SLACK or not after):
        yield "much_shorter"
    if most and after > most * before and after - before > _LENGTH_SLACK:
        yield "much_longer"


def facts(source: str, rewrite: str, kinds: Collection[str], instruction: str) -> Flags:
    """What the `instruction` holds is not invented, and a number may be spelt out."""
    lost, invented = differences(facts_in(source), facts_in(rewrite))
    if any(invented.values()):
        invented = missing(invented, facts_in(instruction))
    for kind in kinds:
        for fault, odd, other in ("lost", lost[kind], rewrite), ("invented", invented[kind], source):
            spelt = numbers_in_words(other) if odd and kind == "number" else set()
            if any(spelt.isdisjoint(fact.readings) for fact in odd):
                yield f"{kind}_{fault}"


def preamble(source: str, rewrite: str) -> Flags:
    if has_preamble(source, rewrite):
        yield "preamble"


def refusal(source: str, rewrite: str) -> Flags:
    if has_refusal(source, rewrite):
        yield "refusal"


def negation(source: str, rewrite: str) -> Flags:
    before, after = (len(_NEGATION.findall(text.lower())) for text in (source, rewrite))
    if before != after:
        yield "negation_lost" if after < before else "negation_added"


def unchanged(source: str, rewrite: str) -> Flags:
    if source.split() == rewrite.split():
        yield "unchanged"


def changed(source: str, rewrite: str, most: float) -> Flags:
    """By the share of the longer text's words that the other lacks. Aligning them would take quadratic time."""
    before, after = (Counter(_WORD.findall(text.casefold())) for text in (source, rewrite))
    words = max(before.total(), after.total())
    if words - (before & after).total() > most * words:
        yield "much_changed"


def pattern(rewrite: str, template: Template, fields: Mapping[str, str], *, is_required: bool) -> Flags:
    if not all(fields.get(name) for name in template.fields):
        yield "unchecked"
        return
    parts = (f"(?:{regex.escape(text)})" if is_field else text for text, is_field in template.fill(fields))
    try:
        if bool(regex.search("".join(parts), rewrite, timeout=_PATTERN_SECONDS)) != is_required:
            yield "required_missing" if is_required else "forbidden_found"
    except (TimeoutError, MemoryError, regex.error):
        yield "unchecked"


def syntax(source: str, rewrite: str, language: str) -> Flags:
    parse: Callable[[str], object] = _parse_json if language == "json" else _parse_python
    if not _parses(rewrite, parse) and _parses(source, parse):
        yield f"invalid_{language}"


def _parses(text: str, parse: Callable[[str], object]) -> bool:
    """As a whole, or else each of its fenced blocks, in which chat models put code."""

    def accepts(code: str) -> bool:
        try:
            parse(code)
        except (SyntaxError, ValueError, RecursionError, MemoryError):  # the last two: nested too deeply
            return False
        return True

    if accepts(text.removeprefix("\ufeff")):
        return True
    blocks = [text[fence.code] for fence in code_fences(text)]
    return bool(blocks) and all(map(accepts, blocks))


def _parse_json(code: str) -> None:
    json.loads(code, parse_constant=int)  # which fails on NaN and Infinity: Python reads them, and JSON has neither


def _parse_python(code: str) -> None:
    """Builds a syntax tree, and runs nothing."""
    with warnings.catch_warnings(action="ignore"):  # about the document's own escapes
        ast.parse(textwrap.dedent(code))


_FACTS = ("number", "date", "url", "email")

# All that `output_flags` can hold, in the order in which it does. The first three tell what was done, not found.
FLAGS = (
    *("input_truncated", "source_kept", "passed_through"),
    *("much_shorter", "much_longer"),
    *(f"{kind}_{fault}" for kind in _FACTS for fault in ("lost", "invented")),
    *("preamble", "refusal", "negation_lost", "negation_added", "unchanged", "much_changed"),
    *("required_missing", "forbidden_found", "invalid_python", "invalid_json", "unchecked"),
)


class Checker:
    def __init__(self, settings: Checks, templates: PromptTemplates) -> None:
        self._settings, self._text_field = settings, templates.text_field
        self._facts = [kind for kind in _FACTS if getattr(settings, f"{kind}s")]
        self._prompt = [piece for prompt in (templates.system, templates.user) if prompt for piece in prompt.pieces]
        self._required = settings.patterns("required", templates.fields)
        self._forbidden = settings.patterns("forbidden", templates.fields)

    def piece_flags(self, source: str, rewrite: str, fields: Mapping[str, str]) -> Flags:
        settings, source, rewrite = self._settings, source.strip(), rewrite.strip()
        if settings.unchanged:
            yield from unchanged(source, rewrite)
        if source == rewrite:
            return
        yield from length(source, rewrite, settings.min_length_ratio, settings.max_length_ratio)
        if self._facts:
            yield from facts(source, rewrite, self._facts, self._instruction(fields))
        if settings.preamble:
            yield from preamble(source, rewrite)
        if settings.refusal:
            yield from refusal(source, rewrite)
        if settings.negation:
            yield from negation(source, rewrite)
        if settings.max_changed is not None:
            yield from changed(source, rewrite, settings.max_changed)

    def document_flags(self, rewrite: str, fields: Mapping[str, str]) -> Flags:
        """The checks that a piece can't answer: half a program doesn't parse, nor need each piece hold a pattern."""
        for template in self._required:
            yield from pattern(rewrite, template, fields, is_required=True)
        for template in self._forbidden:
            yield from pattern(rewrite, template, fields, is_required=False)
        if self._settings.parses:
            yield from syntax(fields[self._text_field], rewrite, self._settings.parses)

    def _instruction(self, fields: Mapping[str, str]) -> str:
        """The prompt without the document."""
        return "".join(
            (" " if text == self._text_field else fields[text]) if is_field else text for text, is_field in self._prompt
        )
