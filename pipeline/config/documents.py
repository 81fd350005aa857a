"""The sections about whole documents: splitting long ones, and checking their rewrites."""

import re
from collections.abc import Collection
from typing import Annotated, Any, Literal

import regex
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from .fields import Template
from .values import Count, Fraction, Number, Section, Texts, one_or_many

Block = Literal["code_fences", "front_matter"]

_OWN_BRACES = re.compile(r"(?<=\\[pPN])\{[^{}]*\}|(?<!\{)\{[\d,]+\}")  # of a regular expression: \p{Lu}, x{2,4}
_FIELD = re.compile(r"(?<!\\[pPN])(?<!\\)\{[^\W\d][^{}\\]*\}")
_SWITCHES = ("numbers", "dates", "urls", "emails", "preamble", "refusal")


def _in_one_order(blocks: tuple[Block, ...]) -> tuple[Block, ...]:
    return tuple(sorted(set(blocks)))


class Chunking(Section):
    max_tokens: Count | None = None
    on_failure: Literal["keep_source", "fail"] = "keep_source"
    pass_through: Annotated[tuple[Block, ...], BeforeValidator(one_or_many), AfterValidator(_in_one_order)] = (
        "code_fences",
        "front_matter",
    )


def _compilable(patterns: tuple[str, ...]) -> tuple[str, ...]:
    for pattern in patterns:
        try:
            regex.compile(_FIELD.sub("(?:x)", pattern))
        except (regex.error, RecursionError) as error:
            raise ValueError(
                f"must be regular expressions ({error}; put a backslash before a sign that is meant as typed)"
            ) from None
    return patterns


Patterns = Annotated[Texts, AfterValidator(_compilable)]


class Checks(Section):
    min_length_ratio: Fraction | None = 0.5
    max_length_ratio: Annotated[Number, Field(ge=1)] | None = 2.0
    numbers: bool = True
    dates: bool = True
    urls: bool = True
    emails: bool = True
    preamble: bool = True
    refusal: bool = True
    negation: bool = False
    unchanged: bool = False
    max_changed: Fraction | None = None
    required: Patterns = ()
    forbidden: Patterns = ()
    parses: Literal["python", "json"] | None = None

    @model_validator(mode="before")
    @classmethod
    def _off_is_none_of_them(cls, values: Any) -> Any:
        if values is False or values == "off":
            return {"min_length_ratio": None, "max_length_ratio": None, **dict.fromkeys(_SWITCHES, False)}
        return values

    def patterns(self, key: Literal["required", "forbidden"], columns: Collection[str]) -> list[Template]:
        """Raises JobError for a field that isn't among `columns`."""
        escaped = (_OWN_BRACES.sub(r"{\g<0>}", pattern) for pattern in getattr(self, key))
        return [Template.parse(pattern, columns, f"checks.{key}") for pattern in escaped]

    def fields(self, columns: Collection[str]) -> tuple[str, ...]:
        """The fields that the patterns use."""
        patterns = self.patterns("required", columns) + self.patterns("forbidden", columns)
        return tuple(name for pattern in patterns for name in pattern.fields)


NO_CHECKS = Checks.model_validate(False)
