"""All that a worker's strategies draw on: the cache levels, and the models that draft beside the target."""

import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from ..config.sections import Model
from ..config.speculation import Speculation
from ..drafting.protocol import Assistant, DraftLimits
from ..drafting.registry import ModelKey, drafter_class, make_chain, models_of
from ..drafting.stack import Chain
from ..errors import JobError
from ..model.loading import Checkpoint
from ..model.packed import PackedModel
from ..ngram.levels import Levels
from ..ngram.passages import Passages
from ..ngram.static import Segment
from .capacity import memory_left

log = logging.getLogger(__name__)

_MOST_MEMORY = 0.5  # of what the target's weights leave; the rest is for the KV caches


class Caches(NamedTuple):
    static: Sequence[Segment] = ()
    earlier: Sequence[Passages] = ()  # what the dynamic level starts with
    version: int | None = None  # of the domain's cache that `static` holds


class Speculator:
    """Call `load`, `settle` and `see_prefix` in this order, as the target gets that far."""

    def __init__(
        self,
        speculations: Sequence[Speculation],
        target: Checkpoint,
        dynamic_mb: float,
        caches: Caches,
        draft_models: Mapping[str, Model],
    ) -> None:
        """`draft_models` has, by name, the settings of those that are pinned or lie elsewhere on this machine."""
        self.speculations = speculations
        self.caches = caches
        self._dynamic_mb = dynamic_mb
        self._is_named = models_of(speculations)
        self._assistants: dict[ModelKey, Assistant] = {
            (name, model): drafter_class(name).assistant(
                draft_models.get(model) or target.settings.for_drafter(model), target
            )
            for name, model in self._is_named
            if model
        }

    @property
    def page_bytes(self) -> int:
        return sum(assistant.page_bytes for assistant in self._assistants.values())

    def load(self, target: PackedModel, memory_share: float) -> None:
        self._vocabulary = target.vocabulary
        for key in list(self._assistants):
            if _loads(self._assistants[key], target, memory_share):
                continue
            problem = f"{key[1]} doesn't fit the worker's memory beside the model."
            if self._is_named[key]:
                raise JobError(f"{problem} Use a smaller one, fewer workers on each device, or another strategy.")
            log.warning(f"{problem} Going on without it.")
            del self._assistants[key]

    def settle(self, room: DraftLimits) -> None:
        for assistant in self._assistants.values():
            assistant.settle(room)

    def see_prefix(self, tokens: int) -> None:
        for assistant in self._assistants.values():
            assistant.see_prefix(tokens)

    def new_chain(self, speculation: Speculation, rows: int) -> Chain:
        levels = Levels(self._dynamic_mb, self.caches.static, self.caches.earlier)
        return make_chain(speculation, rows, levels, self._vocabulary, self._assistants)


def _loads(assistant: Assistant, target: PackedModel, memory_share: float) -> bool:
    shape = target.shape
    if assistant.parameters * shape.dtype.itemsize > _MOST_MEMORY * memory_left(shape.device, memory_share):
        return False
    try:
        assistant.load(target)
    except (torch.OutOfMemoryError, MemoryError):
        return False
    return True
