"""The `speculation` section: a chain of strategies, each with its settings."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from ..errors import suggest
from .sections import Count, Fraction, Section, Text, Whole

_MAX_DRAFT_TOKENS = 1024
_Length = Annotated[Whole, Field(le=_MAX_DRAFT_TOKENS)]
_Size = Annotated[Count, Field(le=_MAX_DRAFT_TOKENS)]


class StrategySpec(NamedTuple):
    """What the job's validation knows about a strategy, without importing it."""

    drafter: str  # module.Class in `drafting`
    defaults: dict[str, Any]
    needs: str | None = None  # the setting that names its model
    reads_caches: bool = False

    def uses(self, key: str) -> bool:
        return key in self.defaults or key == self.needs


_NGRAM = {"ngram_size_n": 12, "ngram_size_m": 48, "n_max": None, "n_min": 0}
_TREE = {"n_max": 16, "n_min": 0, "p_split": 0.1}

REGISTRY = {
    "suffix": StrategySpec("suffix.drafter.Suffix", {"n_max": 32, "n_min": 0, "p_min": 0.05}, reads_caches=True),
    "ngram-simple": StrategySpec("lookup.ngram_map.NgramSimple", _NGRAM),
    "ngram-map-k": StrategySpec("lookup.ngram_map.NgramMapK", _NGRAM),
    "ngram-map-k4v": StrategySpec("lookup.ngram_map.NgramMapK4V", {**_NGRAM, "min_hits": 1}),
    "ngram-mod": StrategySpec("lookup.ngram_mod.NgramMod", {"ngram_size_n": 24, "n_max": 64, "n_min": 48}),
    "ngram-cache": StrategySpec("lookup.ngram_cache.NgramCache", {"n_max": 8, "n_min": 0}, reads_caches=True),
    "nasd": StrategySpec(
        "lookup.nasd.Nasd",
        {
            "ngram_size_n": 3,
            "n_max": 5,
            "n_min": 0,
            "filler_top_k": 3,
            "storage": "multi-level",
            "stop_if_unknown": False,
        },
    ),
    "draft": StrategySpec("models.standalone.StandaloneDrafter", {**_TREE, "p_min": 0.75}, needs="draft_model"),
    "eagle3": StrategySpec("models.eagle3.Eagle3Drafter", {**_TREE, "p_min": 0.2}, needs="eagle3_head"),
}
# What `auto` stands for, as far as the job names their models. The first always drafts, and the others compete with it.
AUTO = ("suffix", "eagle3", "draft")
NAMES = ("auto", "none", *REGISTRY)

LLAMACPP_NAMES = {"draft": "draft-simple", "eagle3": "draft-eagle3"}  # where they differ from ours
_SIZE_FLAGS = {"ngram_size_n": "size-n", "ngram_size_m": "size-m", "min_hits": "min-hits"}
_TREE_FLAGS = {"n_max": "n-max", "n_min": "n-min", "p_min": "p-min", "p_split": "p-split"}
# The strategies that llama.cpp has. For each, its settings there, and how their flags end: --spec-ngram-mod-n-match.
LLAMACPP_FLAGS = {
    "ngram-simple": _SIZE_FLAGS,
    "ngram-map-k": _SIZE_FLAGS,
    "ngram-map-k4v": _SIZE_FLAGS,
    "ngram-mod": {"ngram_size_n": "n-match", "n_min": "n-min", "n_max": "n-max"},
    "ngram-cache": {},
    "draft": {**_TREE_FLAGS, "draft_model": "model"},
    "eagle3": {**_TREE_FLAGS, "eagle3_head": "model"},
}


def strategy_name(typed: str) -> str:
    """The registry's spelling of a strategy's name. An unknown name is not refused here."""
    name = typed.strip().lower().replace("_", "-")
    return next((ours for ours, theirs in LLAMACPP_NAMES.items() if theirs == name), name)


class DraftSettings(Section):
    """What a strategy can be told. None leaves the choice to the strategy."""

    n_max: _Length | None = None
    n_min: _Length = 0
    p_min: Fraction | None = None
    p_split: Fraction | None = None
    min_acceptance_rate: Fraction = 0.0
    ngram_size_n: _Size | None = None
    ngram_size_m: _Size | None = None
    min_hits: Count | None = None
    filler_top_k: Annotated[Count, Field(le=64)] | None = None
    storage: Literal["one-level", "multi-level"] | None = None
    stop_if_unknown: bool | None = None
    draft_model: Text | None = None
    eagle3_head: Text | None = None

    @property
    def given(self) -> dict[str, Any]:
        """The settings that the job sets, to anything but null."""
        values = {key: getattr(self, key) for key in DraftSettings.model_fields if key in self.model_fields_set}
        return {key: value for key, value in values.items() if value is not None}

    @property
    def changed(self) -> list[str]:
        """The settings that are given another value than their default."""
        return [key for key, value in self.given.items() if value != DraftSettings.model_fields[key].default]

    @model_validator(mode="after")
    def _lengths_agree(self) -> Self:
        if self.n_max is not None and self.n_min > self.n_max:
            raise ValueError(f"n_min ({self.n_min}) is above n_max ({self.n_max}), so nothing could be drafted")
        return self


class StrategySettings(NamedTuple):
    """A registered strategy with its defaults filled in. Only the settings that it uses have a meaning."""

    name: str
    model: str | None  # that it drafts with
    min_acceptance_rate: float
    n_max: int
    n_min: int
    p_min: float = 0.0
    p_split: float = 1.0
    ngram_size_n: int = 0
    ngram_size_m: int = 0
    min_hits: int = 1
    filler_top_k: int = 1
    storage: str = ""
    stop_if_unknown: bool = True


def _known_name(typed: str) -> str:
    name = strategy_name(typed)
    if name not in NAMES:
        raise ValueError(f"must be one of {', '.join(NAMES)}{suggest(name, NAMES).replace(' Did', '; did')}")
    return name


class Strategy(DraftSettings):
    name: Annotated[str, AfterValidator(_known_name)]

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    def parts(self) -> list[StrategySettings]:
        """The registered strategies that this entry stands for."""
        if self.name != "auto":
            return [self._settings_for(self.name)]
        parts = []
        for name in AUTO:
            needs = REGISTRY[name].needs
            if not needs or getattr(self, needs):
                parts.append(self._settings_for(name))
        return parts

    def uses(self, key: str) -> bool:
        return key == "min_acceptance_rate" or any(REGISTRY[part.name].uses(key) for part in self.parts())

    def _settings_for(self, name: str) -> StrategySettings:
        spec = REGISTRY[name]
        given = {key: value for key, value in self.given.items() if key in spec.defaults}
        values = spec.defaults | given
        # A default n_max or n_min is adjusted so that it doesn't contradict the one that the job sets.
        if "n_max" not in given:
            values["n_max"] = max(values["n_max"] or values["ngram_size_m"], given.get("n_min", 0))
        if "n_min" not in given:
            values["n_min"] = min(values["n_max"], values["n_min"])
        model = getattr(self, spec.needs) if spec.needs else None
        return StrategySettings(name, model, self.min_acceptance_rate, **values)


def _entries(value: Any) -> Any:
    return [value] if isinstance(value, str | Mapping) else value


def _budget_from_bool(value: Any) -> Any:
    # YAML reads a bare `off` as false.
    if isinstance(value, bool):
        return "auto" if value else "off"
    return value


class Speculation(DraftSettings):
    strategies: Annotated[tuple[Strategy, ...], BeforeValidator(_entries), Field(min_length=1)] = (
        Strategy(name="auto"),
    )
    budget: Annotated[Literal["auto", "off"], BeforeValidator(_budget_from_bool)] = "auto"

    @model_validator(mode="after")
    def _chain_is_valid(self) -> Self:
        if len(self.strategies) > 1 and any(entry.name == "none" for entry in self.strategies):
            raise ValueError("'none' turns speculation off, so it can't be chained with other strategies")
        for part in self.parts():
            if part.n_min > part.n_max:
                raise ValueError(f"for '{part.name}', n_min ({part.n_min}) is above n_max ({part.n_max})")
            needs = REGISTRY[part.name].needs
            if needs and not part.model:
                raise ValueError(f"'{part.name}' needs {needs}: a hub name, a folder or a URL (--model-draft sets one)")
        models = [(part.name, part.model) for part in self.parts() if part.model]
        if len(set(models)) < len(models):
            raise ValueError("two entries of strategies draft with the same model; keep one")
        return self

    def chain(self) -> list[Strategy]:
        """The entries in order, each with the section's settings where it has none of its own."""
        chain = []
        for entry in self.strategies:
            if entry.name != "none":
                inherited = {key: value for key, value in self.given.items() if key not in entry.model_fields_set}
                chain.append(entry.model_copy(update=inherited))
        return chain

    def parts(self) -> list[StrategySettings]:
        """Every strategy that drafts, in order, with `auto` expanded."""
        return [part for entry in self.chain() for part in entry.parts()]
