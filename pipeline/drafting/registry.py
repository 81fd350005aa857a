"""From a job's strategies to their drafters. The entries are in `config/strategies.py`."""

from collections.abc import Iterable, Mapping
from importlib import import_module
from typing import Any

from ..config.speculation import REGISTRY, Settled, Speculation
from ..ngram.levels import Levels
from .protocol import Resources
from .stack import AutoSelector, Chain, Link, Pausing

ModelKey = tuple[str, str | None]  # a strategy, and the model that it drafts with

_REPLAY_VOCABULARY = 2**15


def drafter_class(name: str) -> Any:
    """Imported on request, since those with a model need torch."""
    module, _, kind = REGISTRY[name].drafter.rpartition(".")
    return getattr(import_module(f".{module}", __package__), kind)


def models_of(speculations: Iterable[Speculation]) -> dict[ModelKey, bool]:
    """Each with whether it was asked for by name. The others are only at hand for `auto`."""
    entries = sorted((entry for own in speculations for entry in own.chain()), key=lambda entry: entry.name != "auto")
    return {(part.name, part.model): entry.name != "auto" for entry in entries for part in entry.parts() if part.model}


def make_chain(
    speculation: Speculation,
    slots: int,
    levels: Levels,
    vocabulary: int = _REPLAY_VOCABULARY,
    assistants: Mapping[ModelKey, Any] | None = None,
) -> Chain:
    """A strategy whose model is not among `assistants` is left out."""

    def link(part: Settled, competes: bool) -> Link:
        assistant = (assistants or {}).get((part.name, part.model))
        drafter = drafter_class(part.name)(part, Resources(slots, levels, vocabulary, assistant))
        pausing = Pausing(part.min_acceptance_rate) if part.min_acceptance_rate else None
        return Link(part.name, drafter, pausing, AutoSelector(drafter, slots) if competes else None)

    links, notes = [], {}
    for entry in speculation.chain():
        for at, part in enumerate(parts := entry.parts()):
            if part.model and (part.name, part.model) not in (assistants or {}):
                notes[part.name] = "not used: it doesn't fit the worker's memory beside the model"
                continue
            links.append(link(part, competes=at > 0))
        if entry.name == "auto":
            notes[parts[0].name] = _lookup_note(has_static=len(levels.static) > 0, has_rivals=len(parts) > 1)
    return Chain(links, slots, levels, notes)


def _lookup_note(*, has_static: bool, has_rivals: bool) -> str:
    sources = "the row, this job's outputs and the domain's cache" if has_static else "the row and this job's outputs"
    reason = "a lookup costs next to nothing" if has_rivals else "the job names no draft model or head"
    return f"drafts from {sources} in every step, since {reason}"
