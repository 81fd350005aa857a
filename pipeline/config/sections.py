"""The sections of a job, with each key's default and range."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, model_validator

STRATEGIES = ("auto", "none", "suffix")
PLANNED_STRATEGIES = (
    "ngram-simple",
    "ngram-map-k",
    "ngram-map-k4v",
    "ngram-mod",
    "ngram-cache",
    "nasd",
    "draft",
    "eagle3",
)


def _not_a_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


def _one_or_many(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _off_is_null(value: Any) -> Any:
    return None if value is False or value in ("none", "off") else value


def _encodable(text: str) -> str:
    text.encode()
    return text


def _one_gpu_at_most(gpus: float) -> float:
    if gpus > 1:
        raise ValueError("must be at most 1: a worker runs its model on one GPU or on a share of one")
    return gpus


Auto = Literal["auto"]
Whole = Annotated[int, BeforeValidator(_not_a_switch), Field(ge=0, lt=2**63)]
Count = Annotated[int, BeforeValidator(_not_a_switch), Field(ge=1, lt=2**31)]
Number = Annotated[float, BeforeValidator(_not_a_switch), Field(allow_inf_nan=False)]
Fraction = Annotated[Number, Field(ge=0, le=1)]
Text = Annotated[str, Field(min_length=1), AfterValidator(_encodable)]
Texts = Annotated[tuple[Text, ...], BeforeValidator(_one_or_many)]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)


class Input(Section):
    paths: Annotated[Texts, Field(min_length=1)]
    text_column: Text = "text"
    limit: Annotated[Whole, Field(ge=1)] | None = None
    on_new: Literal["add", "ignore", "refuse"] = "add"
    on_changed: Literal["refuse"] = "refuse"
    on_too_long: Literal["mark", "truncate"] = "mark"


class Output(Section):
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


class Prompt(Section):
    system: Text | None = None
    user: Text
    thinking: bool = False
    template_kwargs: dict[str, JsonValue] = {}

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


class DraftSettings(Section):
    """What a strategy can be told. None leaves the choice to the strategy."""

    n_max: Annotated[Whole, Field(le=1024)] | None = None
    n_min: Whole = 0
    p_min: Fraction | None = None

    @model_validator(mode="after")
    def _lengths_agree(self) -> Self:
        if self.n_max is not None and self.n_min > self.n_max:
            raise ValueError(f"n_min ({self.n_min}) is above n_max ({self.n_max}), so nothing could be drafted")
        return self


def _strategy_name(name: str) -> str:
    name = name.lower()
    if name in PLANNED_STRATEGIES:
        raise ValueError(f"names a strategy that this version doesn't have yet; use {', '.join(STRATEGIES)}")
    if name not in STRATEGIES:
        raise ValueError(f"must be one of {', '.join(STRATEGIES)}")
    return name


class Strategy(DraftSettings):
    name: Annotated[str, AfterValidator(_strategy_name)]

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value


def _budget_switch(value: Any) -> Any:
    # YAML reads a bare `off` as false.
    return ("auto" if value else "off") if isinstance(value, bool) else value


class Speculation(DraftSettings):
    strategies: Annotated[tuple[Strategy, ...], BeforeValidator(_one_or_many), Field(min_length=1)] = (
        Strategy(name="auto"),
    )
    budget: Annotated[Literal["auto", "off"], BeforeValidator(_budget_switch)] = "auto"

    @model_validator(mode="after")
    def _chain_is_sound(self) -> Self:
        if len(self.strategies) > 1 and any(entry.name == "none" for entry in self.strategies):
            raise ValueError("'none' turns speculation off, so it can't be chained with other strategies")
        for entry in self.chain():
            if entry.n_max is not None and entry.n_min > entry.n_max:
                raise ValueError(f"for '{entry.name}', n_min ({entry.n_min}) is above n_max ({entry.n_max})")
        return self

    def chain(self) -> list[Strategy]:
        """The strategies in order, each with the section's settings where it has none of its own."""
        return [
            entry.model_copy(
                update={key: getattr(self, key) for key in DraftSettings.model_fields.keys() - entry.model_fields_set}
            )
            for entry in self.strategies
            if entry.name != "none"
        ]


def _folder_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w .-]{0,99}", name) or name.endswith((".", " ")):
        raise ValueError("must be a plain name such as contracts-eu: letters, digits, '_', '-', '.' and spaces")
    return name


class Cache(Section):
    url: Text | None = None
    domain: Annotated[str, AfterValidator(_folder_name)] = "default"
    version: Literal["latest"] | Count = "latest"
    read_only: bool = False
    max_mb: Annotated[Number, Field(gt=0, le=16000)] = 1024  # places in a segment are 32 bits
    max_age_days: Annotated[Number, Field(gt=0)] | None = 180
    dynamic_mb: Annotated[Number, Field(ge=0, le=16000)] = 32

    @model_validator(mode="after")
    def _a_version_needs_a_store(self) -> Self:
        if self.url is None and self.version != "latest":
            raise ValueError("version names a version of a stored cache, so it needs cache.url")
        return self


class Workers(Section):
    count: Auto | Count = "auto"
    gpus: Auto | Annotated[Number, Field(ge=0), AfterValidator(_one_gpu_at_most)] = "auto"
    batch_size: Auto | Annotated[Count, Field(le=65536)] = "auto"
    shard_rows: Auto | Count = "auto"
    kv_cache_mb: Auto | Annotated[Number, Field(gt=0)] = "auto"
