"""Owns what a worker's strategies draft from: the n-gram caches, and the draft models loaded beside the target."""

import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from ..config.sections import Model
from ..config.speculation import Speculation
from ..drafting.chain import Chain
from ..drafting.protocol import DraftLimits, DraftModel
from ..drafting.registry import ModelKey, drafter_class, make_chain, models_of
from ..errors import JobError
from ..model.loading import Checkpoint
from ..model.packed import PackedModel
from ..model.slow_paths import SlowPaths
from ..ngram.levels import Levels
from ..ngram.passages import Passages
from ..ngram.static import Segment
from .capacity import memory_left

log = logging.getLogger(__name__)

_MAX_WEIGHTS_SHARE = 0.5  # of the memory that is left, for one draft model's weights; the rest is for the KV caches


class Caches(NamedTuple):
    """The stored n-gram caches that a worker starts with."""

    static: Sequence[Segment] = ()
    earlier: Sequence[Passages] = ()  # what the dynamic level starts with
    version: int | None = None  # of the domain's cache that `static` holds


class Speculator:
    """Makes each decode loop's chain of strategies. Before that, call `load` and `allocate`."""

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
        self._is_required = models_of(speculations)
        self._draft_models: dict[ModelKey, DraftModel] = {}
        for strategy, name in self._is_required:
            settings = draft_models.get(name) or target.settings.for_drafter(name)
            self._draft_models[strategy, name] = drafter_class(strategy).model_class(settings, target)

    @property
    def page_bytes(self) -> int:
        """Of one page in the KV cache of every draft model."""
        return sum(model.page_bytes for model in self._draft_models.values())

    @property
    def state_bytes(self) -> int:
        """That the draft models keep for each page of the target's KV cache."""
        return sum(model.state_bytes for model in self._draft_models.values())

    @property
    def is_optional(self) -> bool:
        """Whether only `auto` wants the draft models, so that they may never be asked."""
        return not any(self._is_required.values())

    @property
    def kernel_names(self) -> dict[str, str]:
        return {
            f"{strategy}.{part}": name
            for (strategy, _), model in self._draft_models.items()
            for part, name in model.kernel_names.items()
        }

    def load(self, target: PackedModel, memory_share: float, slow_paths: SlowPaths) -> None:
        """Load the draft models. One that doesn't fit is an error, unless only `auto` wanted it."""
        self._vocabulary = target.vocabulary
        for strategy, name in list(self._draft_models):
            if _try_to_load(self._draft_models[strategy, name], target, memory_share, slow_paths):
                continue
            problem = f"{name} doesn't fit the worker's memory beside the model."
            if self._is_required[strategy, name]:
                raise JobError(f"{problem} Use a smaller one, fewer workers on each device, or another strategy.")
            log.warning(f"{problem} Going on without it.")
            del self._draft_models[strategy, name]

    def allocate(self, limits: DraftLimits) -> None:
        for model in self._draft_models.values():
            model.allocate(limits)

    def new_chain(self, speculation: Speculation, rows: int) -> Chain:
        levels = Levels(self._dynamic_mb, self.caches.static, self.caches.earlier)
        return make_chain(speculation, rows, levels, self._vocabulary, self._draft_models)


def _try_to_load(model: DraftModel, target: PackedModel, memory_share: float, slow_paths: SlowPaths) -> bool:
    shape = target.shape
    if model.parameters * shape.dtype.itemsize > _MAX_WEIGHTS_SHARE * memory_left(shape.device, memory_share):
        return False
    try:
        model.load(target, slow_paths)
    except (torch.OutOfMemoryError, MemoryError):
        return False
    return True
