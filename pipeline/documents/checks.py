"""Checks of a rewrite against its source. Each one yields the flags that it raises, for `output_flags`."""

import ast
import json
import re
import textwrap
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping

import regex

from .. import heartbeat
from ..config.fields import PromptTemplates, Template
from ..config.sections import Checks
from .facts import Fact, differences, facts_in, missing, numbers_in_words
from .fences import code_fences
from .markup_checks import MARKUP_CHECKS, markup_flags
from .preamble import has_preamble, has_refusal

Flags = Iterator[str]

_FACT_KINDS = ("number", "date", "url", "email")

# Every value of `output_flags`, in the order of that column. The first three record what was done, and are no checks.
FLAGS = (
    *("input_truncated", "source_kept", "passed_through"),
    *("much_shorter", "much_longer"),
    *(f"{kind}_{fault}" for kind in _FACT_KINDS for fault in ("lost", "invented")),
    *(check.flag for check in MARKUP_CHECKS),
    "character_lost",
    *("preamble", "refusal", "negation_lost", "negation_added", "unchanged", "much_changed"),
    *("required_missing", "forbidden_found", "invalid_python", "invalid_json", "not_extracted", "unchecked"),
)

_LENGTH_SLACK = 20  # characters; a ratio says little about a few words
_PATTERN_SECONDS = 2.0

_JSON_START = re.compile(r"\A\ufeff?\s*[{\[]|^```json", re.MULTILINE)
_UNCOMMON = re.compile(r"[^ -~\t\n\r\xa0\ufeff]")
_NEGATION = re.compile(
    r"\b(?:no(?!\. ?\d)|not(?! only)|never|none|nothing|nobody|nowhere|neither|nor|cannot|without)\b|n['\u2019]t\b"
    r"|\b(?:ca|wo|do|does|did|is|are|was|were|has|have|had|could|should|would)nt\b"
)
# In scripts without spaces, each character counts as a word.
_WORD = regex.compile(r"[\w--[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]]+|\w", regex.V1)


class Checker:
    """Runs the checks that a job's `checks` section turns on."""

    def __init__(
        self, settings: Checks, templates: PromptTemplates, can_express: Callable[[str], bool] = lambda character: True
    ) -> None:
        """`can_express` says whether a character survives the model's tokenizer."""
        self._settings = settings
        self._can_express = can_express
        self._ratios = settings.min_length_ratio, settings.max_length_ratio
        defaults = Checks().min_length_ratio, Checks().max_length_ratio
        self._ratios_of_extracts = [
            None if own == usual else own for own, usual in zip(self._ratios, defaults, strict=True)
        ]
        self._markup_checks = [check for check in MARKUP_CHECKS if getattr(settings, check.key)]
        self._text_field = templates.text_field
        self._fact_kinds = [kind for kind in _FACT_KINDS if getattr(settings, f"{kind}s")]
        self._prompt = [piece for prompt in (templates.system, templates.user) if prompt for piece in prompt.pieces]
        self._required = settings.patterns("required", templates.fields)
        self._forbidden = settings.patterns("forbidden", templates.fields)

    def piece_flags(self, source: str, rewrite: str, fields: Mapping[str, str]) -> Flags:
        """The checks that compare one piece with its rewrite."""
        heartbeat.beat()
        settings = self._settings
        source = source.strip()
        rewrite = rewrite.strip()
        if settings.unchanged:
            yield from check_unchanged(source, rewrite)
        if source == rewrite:
            return
        # JSON that is made from prose has a length of its own, and holds only the facts that were asked for.
        is_extract = settings.parses == "json" and not _JSON_START.search(fields.get(self._text_field, source))
        yield from check_length(source, rewrite, *(self._ratios_of_extracts if is_extract else self._ratios))
        if self._fact_kinds:
            flags = check_facts(source, rewrite, self._fact_kinds, self._instruction(fields))
            yield from (flag for flag in flags if not (is_extract and flag.endswith("_lost")))
        if self._markup_checks and not settings.parses:
            yield from markup_flags(source, rewrite, self._markup_checks, fields.get(self._text_field, source))
        if settings.characters:
            yield from check_characters(source, rewrite, self._can_express)
        if settings.preamble:
            yield from check_preamble(source, rewrite)
        if settings.refusal:
            yield from check_refusal(source, rewrite)
        if settings.negation:
            yield from check_negation(source, rewrite)
        if settings.max_changed is not None:
            yield from check_changed(source, rewrite, settings.max_changed)

    def document_flags(self, rewrite: str, fields: Mapping[str, str]) -> Flags:
        """The checks that need the whole document: half a program doesn't parse, and a pattern may be in any piece."""
        for template in self._required:
            yield from check_pattern(rewrite, template, fields, is_required=True)
        for template in self._forbidden:
            yield from check_pattern(rewrite, template, fields, is_required=False)
        if self._settings.parses:
            yield from check_syntax(fields[self._text_field], rewrite, self._settings.parses)

    def _instruction(self, fields: Mapping[str, str]) -> str:
        """The prompt without the document."""
        values = {**fields, self._text_field: " "}
        return "".join(values[text] if is_field else text for text, is_field in self._prompt)


def check_length(source: str, rewrite: str, min_ratio: float | None, max_ratio: float | None) -> Flags:
    before = len(source)
    after = len(rewrite)
    if min_ratio and after < min_ratio * before and (before - after > _LENGTH_SLACK or not after):
        yield "much_shorter"
    if max_ratio and after > max_ratio * before and after - before > _LENGTH_SLACK:
        yield "much_longer"


def check_facts(source: str, rewrite: str, kinds: Collection[str], instruction: str) -> Flags:
    """A fact that the `instruction` holds is not invented, and a number may be spelled out in words."""
    lost, invented = differences(facts_in(source), facts_in(rewrite))
    if any(invented.values()):
        invented = missing(invented, facts_in(instruction))
    for kind in kinds:
        if _any_absent(lost[kind], kind, rewrite):
            yield f"{kind}_lost"
        if _any_absent(invented[kind], kind, source):
            yield f"{kind}_invented"


def check_characters(source: str, rewrite: str, can_express: Callable[[str], bool]) -> Flags:
    """A tokenizer may drop some of a character's bytes, which leaves U+FFFD, or all of them, which leaves nothing."""
    lost = (character for character in set(_UNCOMMON.findall(source)) if character not in rewrite)
    if rewrite.count("\ufffd") > source.count("\ufffd") or not all(map(can_express, lost)):
        yield "character_lost"


def check_preamble(source: str, rewrite: str) -> Flags:
    if has_preamble(source, rewrite):
        yield "preamble"


def check_refusal(source: str, rewrite: str) -> Flags:
    if has_refusal(source, rewrite):
        yield "refusal"


def check_negation(source: str, rewrite: str) -> Flags:
    before, after = (len(_NEGATION.findall(text.lower())) for text in (source, rewrite))
    if before != after:
        yield "negation_lost" if after < before else "negation_added"


def check_unchanged(source: str, rewrite: str) -> Flags:
    if source.split() == rewrite.split():
        yield "unchanged"


def check_changed(source: str, rewrite: str, max_fraction: float) -> Flags:
    """Measures the share of the longer text's words that the other lacks. A diff would take quadratic time."""
    before, after = (Counter(_WORD.findall(text.casefold())) for text in (source, rewrite))
    words = max(before.total(), after.total())
    if words - (before & after).total() > max_fraction * words:
        yield "much_changed"


def check_pattern(rewrite: str, template: Template, fields: Mapping[str, str], *, is_required: bool) -> Flags:
    if not all(fields.get(name) for name in template.fields):
        yield "unchecked"
        return
    heartbeat.beat()
    parts = (f"(?:{regex.escape(text)})" if is_field else text for text, is_field in template.fill(fields))
    try:
        is_found = bool(regex.search("".join(parts), rewrite, timeout=_PATTERN_SECONDS))
    except (TimeoutError, MemoryError, regex.error):
        yield "unchecked"
        return
    if is_found != is_required:
        yield "required_missing" if is_required else "forbidden_found"


def check_syntax(source: str, rewrite: str, language: str) -> Flags:
    """Python is excused where its source is a fragment that doesn't parse either. JSON may be made from anything."""
    if language == "json":
        if not _parses(rewrite, _parse_json):
            yield "invalid_json"
    elif not _parses(rewrite, _parse_python) and _parses(source, _parse_python):
        yield "invalid_python"


def _any_absent(unmatched: set[Fact], kind: str, other_text: str) -> bool:
    """Whether any of these facts is still absent from `other_text` once its spelled-out numbers count too."""
    if not unmatched or kind != "number":
        return bool(unmatched)
    spelled = numbers_in_words(other_text)
    return any(spelled.isdisjoint(fact.readings) for fact in unmatched)


def _parses(text: str, parse: Callable[[str], object]) -> bool:
    """Whether the whole text parses, or else each of its fenced blocks, which is where chat models put code."""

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
    # Python accepts NaN and Infinity, which are not JSON. `int` refuses them.
    json.loads(code, parse_constant=int)


def _parse_python(code: str) -> None:
    """Builds a syntax tree, and runs nothing."""
    with warnings.catch_warnings(action="ignore"):  # about the document's own escapes
        ast.parse(textwrap.dedent(code))
