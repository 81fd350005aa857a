"""The sections of a job, with their keys, defaults and bounds. `speculation` and `backend` have their own modules.

A section's docstring would appear in `redraft schema`, so notes for developers are comments.
"""

import codecs
import re
from collections.abc import Collection
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, get_args

import regex
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, model_validator
from pydantic_core import PydanticKnownError

from .fields import Template

if TYPE_CHECKING:
    from .shapes import AnswerShape

Format = Literal["parquet", "jsonl", "csv", "tsv", "xlsx", "text"]
Block = Literal["code_fences", "front_matter", "indented_code", "markup"]
Protected = Literal["code", "links", "html", "math", "placeholders"]

# Keys that are read into others before validation, so that a run stores its prompt and not a path.
PROMPT_FILES = {"user_file": "user", "system_file": "system"}

_REGEX_BRACES = re.compile(r"(?<=\\[pPN])\{[^{}]*\}|(?<!\{)\{[\d,]+\}")  # as in \p{Lu}, x{2,4}
_FIELD = re.compile(r"(?<!\\[pPN])(?<!\\)\{[^\W\d][^{}\\]*\}")
_EDIT_WORDS = 3
ONLY_PROMPT = "default"  # the name of `prompt.user` in a job with several samples
_AUTO_KEEP_BIAS = 2.0  # runs store `auto`, so another value would change the text of a resumed one


def _reject_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


def _whole(value: Any) -> Any:
    """pydantic reads the text `1e6` as a float, but not as an integer."""
    if isinstance(value, str) and re.fullmatch(r"[\d.]+[eE]\+?\d+", value):
        return float(value)
    return _reject_bool(value)


def one_or_many(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _encodable(text: str) -> str:
    text.encode()
    return text


def _off_is_null(value: Any) -> Any:
    return None if value is False or value in ("none", "off") else value


Auto = Literal["auto"]
Whole = Annotated[int, BeforeValidator(_whole), Field(ge=0, lt=2**63)]
Count = Annotated[int, BeforeValidator(_whole), Field(ge=1, lt=2**31)]
Number = Annotated[float, BeforeValidator(_reject_bool), Field(allow_inf_nan=False)]
Fraction = Annotated[Number, Field(ge=0, le=1)]
Text = Annotated[str, Field(min_length=1), AfterValidator(_encodable)]
Texts = Annotated[tuple[Text, ...], BeforeValidator(one_or_many)]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)


def _encoding(name: str) -> str:
    try:
        "x".encode(name)
    except (LookupError, ValueError):
        raise ValueError("must be an encoding such as utf-8, cp1252 or shift_jis") from None
    return codecs.lookup(name).name


def _delimiter(typed: str) -> str:
    delimiter = "\t" if typed in ("tab", r"\t") else typed
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise ValueError("must be one character, such as ';', or tab")
    return delimiter


def _globs(globs: tuple[str, ...]) -> tuple[str, ...]:
    if any("**" in part and part != "**" for glob in globs for part in glob.split("/")):
        raise ValueError("must be globs in which ** stands alone between slashes, as in api/**/*.md")
    return globs


class Input(Section):
    paths: Annotated[Texts, Field(min_length=1)]
    exclude: Annotated[Texts, AfterValidator(_globs)] = ()
    format: Auto | Format = "auto"
    encoding: Annotated[Text, AfterValidator(_encoding)] = "utf-8"
    delimiter: Annotated[Text, AfterValidator(_delimiter)] | None = None
    quoting: bool = True
    sheet: Text | None = None
    header_row: Auto | Count = "auto"
    text_column: Text = "text"
    limit: Annotated[Whole, Field(ge=1)] | None = None
    on_new: Literal["add", "ignore", "refuse"] = "add"
    on_changed: Literal["refuse", "redo", "keep"] = "refuse"
    on_too_long: Literal["mark", "truncate"] = "mark"


def _pattern(pattern: str) -> str:
    try:
        regex.compile(pattern)
    except (regex.error, RecursionError) as error:
        raise ValueError(
            f"must be a regular expression ({error}; put a backslash before a sign that is meant as typed)"
        ) from None
    return pattern


# The part of `output` that doesn't concern files.
class OutputText(Section):
    extract: Annotated[Text, AfterValidator(_pattern)] | None = None


class Output(OutputText):
    path: Text
    column: Text = "output"
    keep_columns: Literal["all"] | Texts = "all"


class Model(Section):
    name: Text
    revision: Text | None = None
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    quantize: Annotated[Literal["int8"] | None, BeforeValidator(_off_is_null)] = None
    max_context: Auto | Annotated[Count, Field(ge=2)] = "auto"
    trust_remote_code: bool = False

    def resolve_dtype(self, *, saved_as: str | None, on_gpu: bool, has_bfloat16: bool = True) -> str:
        """`auto` is float32, except on a GPU for a checkpoint that is saved in half precision."""
        if self.dtype != "auto":
            return self.dtype
        if not on_gpu or saved_as not in ("bfloat16", "float16"):
            return "float32"
        return saved_as if has_bfloat16 else "float16"

    def for_drafter(self, name: str) -> Self:
        """A model that drafts for this one takes its precision, and keeps its own context."""
        return self.model_copy(update={"name": name, "revision": None, "max_context": "auto"})


def _folder_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w .-]{0,99}", name) or name.endswith((".", " ")):
        raise ValueError("must be a plain name such as contracts-eu: letters, digits, '_', '-', '.' and spaces")
    return name


def _variant_names(variants: dict[str, str]) -> dict[str, str]:
    """An export makes a folder of each name, and some file systems ignore case."""
    try:
        names = {_folder_name(name).casefold() for name in variants}
    except ValueError:
        raise ValueError("must have plain names such as faq: letters, digits, '_', '-', '.' and spaces") from None
    if len(names) < len(variants):
        raise ValueError("must have names that differ by more than their case")
    return variants


class Example(Section):
    user: Text
    assistant: Text


class Prompt(Section):
    system: Text | None = None
    user: Text | None = None
    variants: Annotated[dict[str, Text], Field(min_length=1), AfterValidator(_variant_names)] | None = None
    examples: tuple[Example, ...] = ()
    prefill: Text | None = None
    thinking: bool = False
    template_kwargs: dict[str, JsonValue] = Field(default_factory=dict)

    @property
    def users(self) -> dict[str, str]:
        """The user message of each variant, by name. Without variants there is one."""
        return self.variants or {ONLY_PROMPT: self.user or ""}

    @property
    def users_by_key(self) -> dict[str, str]:
        """The same, by the dotted key that a message would name."""
        if not self.variants:
            return {"prompt.user": self.user or ""}
        return {f"prompt.variants.{name}": user for name, user in self.variants.items()}

    @model_validator(mode="after")
    def _has_user_or_variants(self) -> Self:
        if self.user is None and self.variants is None:
            raise PydanticKnownError("missing")
        if self.user and self.variants:
            raise ValueError("variants takes the place of user. Remove user, or make it one of the variants")
        return self

    @model_validator(mode="after")
    def _thinking_has_one_key(self) -> Self:
        if self.template_kwargs.get("enable_thinking", self.thinking) != self.thinking:
            raise ValueError("template_kwargs.enable_thinking contradicts prompt.thinking; set only prompt.thinking")
        return self


class Sampling(Section):
    temperature: Annotated[Number, Field(ge=0)] = 0.0
    top_k: Whole = 0
    top_p: Annotated[Number, Field(gt=0, le=1)] = 1.0
    repetition_penalty: Annotated[Number, Field(gt=0)] = 1.0
    presence_penalty: Number = 0.0
    seed: Whole = 0
    stop: Texts = ()
    max_new_tokens: Auto | Count = "auto"
    stop_loops: bool = True
    n: Annotated[Count, Field(le=1024)] = 1
    json_schema: dict[str, JsonValue] | None = None
    regex: Text | None = None

    @property
    def shape_key(self) -> str | None:
        """The dotted key that gives the answer a fixed shape, if one does."""
        if self.json_schema is not None:
            return "sampling.json_schema"
        return "sampling.regex" if self.regex else None

    def shape(self) -> "AnswerShape | None":
        """Raises JobError if it can't be enforced."""
        if not self.shape_key:
            return None
        from .shapes import JsonShape, RegexShape  # its libraries are slow to import

        return RegexShape(self.regex) if self.regex else JsonShape(self.json_schema or {})

    @model_validator(mode="after")
    def _has_one_shape(self) -> Self:
        if self.json_schema is not None and self.regex:
            raise ValueError("json_schema and regex both say what an answer looks like. Keep one of them")
        return self


class Cache(Section):
    url: Text | None = None
    domain: Annotated[str, AfterValidator(_folder_name)] = "default"
    version: Literal["latest"] | Count = "latest"
    read_only: bool = False
    reuse: bool = True
    max_mb: Annotated[Number, Field(gt=0, le=16000)] = 1024  # positions in a segment are 32 bits
    max_age_days: Annotated[Number, Field(gt=0)] | None = 180
    dynamic_mb: Annotated[Number, Field(ge=0, le=16000)] = 32
    lookup_static: Text | None = None  # llama.cpp's cache files
    lookup_dynamic: Text | None = None

    @model_validator(mode="after")
    def _a_version_needs_a_store(self) -> Self:
        if self.url is None and self.version != "latest":
            raise ValueError("version names a version of a stored cache, so it needs cache.url")
        return self


def _whole_above_one(gpus: float) -> float:
    if gpus > 1 and gpus % 1:
        raise ValueError("must be at most 1, or with backend: vllm, a whole number")
    return gpus


class Workers(Section):
    count: Auto | Count = "auto"
    max: Count | None = None
    gpus: Auto | Annotated[Number, Field(ge=0), AfterValidator(_whole_above_one)] = "auto"
    batch_size: Auto | Annotated[Count, Field(le=65536)] = "auto"
    shard_rows: Auto | Count = "auto"
    kv_cache_mb: Auto | Annotated[Number, Field(gt=0)] = "auto"
    wait_seconds: Auto | Annotated[Number, Field(gt=0)] = "auto"  # for a node that can hold a worker
    stall_seconds: Auto | Annotated[Number, Field(gt=0)] = "auto"  # without progress, before a worker counts as hung
    allow_slow_paths: bool = False  # on a GPU, go on although a fast path has failed its check

    @model_validator(mode="after")
    def _counts_agree(self) -> Self:
        if self.count != "auto" and self.max is not None and self.count > self.max:
            raise ValueError(f"count ({self.count}) is above max ({self.max})")
        return self


class Limits(Section):
    max_failed_fraction: Fraction = 0.01
    max_cut_fraction: Fraction = 0.25
    max_worker_hours: Annotated[Number, Field(gt=0)] | None = None


def _sorted_set(kinds: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(sorted(set(kinds)))


class Chunking(Section):
    max_tokens: Count | None = None
    by: Literal["size", "paragraph"] = "size"
    on_failure: Literal["keep_source", "fail"] = "keep_source"
    pass_through: Annotated[tuple[Block, ...], BeforeValidator(one_or_many), AfterValidator(_sorted_set)] = get_args(
        Block
    )
    markdown: bool = True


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


class Editing(Section):
    minimal: bool = False
    keep_bias: Auto | Annotated[Number, Field(ge=0, le=1000)] = "auto"
    max_edit_words: Count = _EDIT_WORDS
    protect: Annotated[tuple[Protected, ...], BeforeValidator(one_or_many), AfterValidator(_sorted_set)] = tuple(
        sorted(get_args(Protected))
    )
    protect_patterns: Patterns = ()
    reword: Auto | bool = "auto"
    match_edges: bool = True

    @property
    def rewords(self) -> bool:
        """`reword` as a truth value. No correction needs more words than the default, so a higher limit asks for it."""
        return self.max_edit_words > _EDIT_WORDS if self.reword == "auto" else self.reword

    @property
    def bias(self) -> float:
        """`keep_bias` as a number."""
        if self.keep_bias != "auto":
            return self.keep_bias
        return _AUTO_KEEP_BIAS if self.minimal else 0.0


class Checks(Section):
    min_length_ratio: Fraction | None = 0.5
    max_length_ratio: Annotated[Number, Field(ge=1)] | None = 2.0
    numbers: bool = True
    dates: bool = True
    urls: bool = True
    emails: bool = True
    code: bool = True
    links: bool = True
    placeholders: bool = True
    structure: bool = True
    characters: bool = True
    preamble: bool = True
    refusal: bool = True
    negation: bool = False
    unchanged: bool = False
    max_changed: Fraction | None = None
    required: Patterns = ()
    forbidden: Patterns = ()
    parses: Literal["python", "json"] | None = None
    on_flag: Literal["mark", "keep_source"] = "mark"

    @model_validator(mode="before")
    @classmethod
    def _off_disables_all(cls, values: Any) -> Any:
        if values is False or values == "off":
            off = {key: False for key, field in cls.model_fields.items() if field.default is True}
            return {"min_length_ratio": None, "max_length_ratio": None, **off}
        return values

    def patterns(self, key: Literal["required", "forbidden"], columns: Collection[str]) -> list[Template]:
        """Raises JobError for a field that isn't among `columns`."""
        escaped = (_REGEX_BRACES.sub(r"{\g<0>}", pattern) for pattern in getattr(self, key))
        return [Template.parse(pattern, columns, f"checks.{key}") for pattern in escaped]

    def fields(self, columns: Collection[str]) -> tuple[str, ...]:
        """The fields that the patterns use."""
        patterns = self.patterns("required", columns) + self.patterns("forbidden", columns)
        return tuple(name for pattern in patterns for name in pattern.fields)


NO_CHECKS = Checks.model_validate(False)
