"""The checks that a job asks for."""

from collections.abc import Mapping

from ..config.documents import Checks
from ..config.fields import PromptTemplates
from . import checks
from .checks import Flags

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
            yield from checks.unchanged(source, rewrite)
        if source == rewrite:
            return
        yield from checks.length(source, rewrite, settings.min_length_ratio, settings.max_length_ratio)
        if self._facts:
            yield from checks.facts(source, rewrite, self._facts, self._instruction(fields))
        if settings.preamble:
            yield from checks.preamble(source, rewrite)
        if settings.refusal:
            yield from checks.refusal(source, rewrite)
        if settings.negation:
            yield from checks.negation(source, rewrite)
        if settings.max_changed is not None:
            yield from checks.changed(source, rewrite, settings.max_changed)

    def document_flags(self, rewrite: str, fields: Mapping[str, str]) -> Flags:
        """The checks that a piece can't answer: half a program doesn't parse, nor need each piece hold a pattern."""
        for template in self._required:
            yield from checks.pattern(rewrite, template, fields, is_required=True)
        for template in self._forbidden:
            yield from checks.pattern(rewrite, template, fields, is_required=False)
        if self._settings.parses:
            yield from checks.syntax(fields[self._text_field], rewrite, self._settings.parses)

    def _instruction(self, fields: Mapping[str, str]) -> str:
        """The prompt without the document."""
        return "".join(
            (" " if text == self._text_field else fields[text]) if is_field else text for text, is_field in self._prompt
        )
