"""Builds the drafters for a job's strategies. Their names and defaults are in `config/speculation.py`."""

from collections.abc import Iterable, Mapping
from importlib import import_module
from typing import Any

from ..config.speculation import REGISTRY, Speculation, StrategySettings
from ..ngram.levels import Levels
from .chain import AutoSelector, Chain, ChainEntry, Pausing
from .protocol import DraftModel, Resources

ModelKey = tuple[str, str]  # a strategy, and the model that it drafts with

_REPLAY_VOCABULARY = 2**15  # a replay has no model to ask


def make_chain(
    speculation: Speculation,
    slots: int,
    levels: Levels,
    vocabulary: int = _REPLAY_VOCABULARY,
    draft_models: Mapping[ModelKey, DraftModel] | None = None,
) -> Chain:
    """A strategy whose model is not among `draft_models` is left out."""
    draft_models = draft_models or {}
    entries = []
    notes = {}
    for strategy in speculation.chain():
        parts = strategy.parts()  # several only for `auto`
        for index, part in enumerate(parts):
            draft_model = draft_models.get((part.name, part.model)) if part.model else None
            if part.model and draft_model is None:
                notes[part.name] = "not used: it doesn't fit the worker's memory beside the model"
                continue
            resources = Resources(slots, levels, vocabulary, draft_model)
            entries.append(_make_entry(part, resources, competes=index > 0))
        if strategy.name == "auto":
            notes[parts[0].name] = _lookup_note(has_static=len(levels.static) > 0, has_models=len(parts) > 1)
    return Chain(entries, slots, levels, notes)


def drafter_class(name: str) -> Any:
    """Import a strategy's class only when it is wanted, since those with a model need torch."""
    module, _, class_name = REGISTRY[name].drafter.rpartition(".")
    return getattr(import_module(f".{module}", __package__), class_name)


def models_of(speculations: Iterable[Speculation]) -> dict[ModelKey, bool]:
    """The draft models to load, each with whether it is required. One that only `auto` would use is not."""
    strategies = [strategy for speculation in speculations for strategy in speculation.chain()]
    is_required = {}
    for strategy in sorted(strategies, key=lambda strategy: strategy.name != "auto"):  # `auto` first, to be overruled
        for part in strategy.parts():
            if part.model:
                is_required[part.name, part.model] = strategy.name != "auto"
    return is_required


def _make_entry(settings: StrategySettings, resources: Resources, *, competes: bool) -> ChainEntry:
    drafter = drafter_class(settings.name)(settings, resources)
    pausing = Pausing(settings.min_acceptance_rate) if settings.min_acceptance_rate else None
    selector = AutoSelector(drafter, resources.slots) if competes else None
    return ChainEntry(settings.name, drafter, pausing, selector)


def _lookup_note(*, has_static: bool, has_models: bool) -> str:
    sources = "the row, this job's outputs and the domain's cache" if has_static else "the row and this job's outputs"
    reason = "a lookup costs next to nothing" if has_models else "the job names no draft model or head"
    return f"drafts from {sources} in every step, since {reason}"
