"""Tokenizing what a build was asked to fold in, and a version lacks."""

import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

from ...cache.material import Material, is_too_old, lacking_shards, material_of
from ...cache.store import Store
from ...cache.versions import Source, Version, as_ranges
from ...checkpoints.resolve import PinnedModel
from ...cluster.executor import TaskMap
from ...ngram.passages import Passages, join_shards
from ...ngram.static import stored_bytes
from .corpus import CorpusFile, tokenize_range
from .runs import FinishedRun, tokenize_shard

log = logging.getLogger(__name__)

_Call = tuple[Any, ...]  # a function, then its arguments


class Gatherer:
    def __init__(
        self, runs: Sequence[FinishedRun], files: Sequence[CorpusFile], model: PinnedModel, store: Store,
        task_map: TaskMap,
    ) -> None:  # fmt: skip
        self._runs, self._files, self._model, self._store, self._spread = runs, files, model, store, task_map
        self.skipped: dict[str, str] = {}  # by label: why

    def gather(self, base: Version | None) -> list[Material]:
        """Newest first, and no more than the size limit can hold."""
        wanted = sorted(self._wanted(base), key=lambda entry: -entry[0].written_at)
        calls = [(at, call) for at, (_, own) in enumerate(wanted) for call in reversed(own)]
        parts: dict[int, list[Passages]] = {}
        room = self._store.limits(base).most_bytes
        if calls:
            log.info(f"Tokenizing {len(wanted):,} sources in {len(calls):,} tasks")
        for (at, _), passages in zip(calls, self._spread(_call, [call for _, call in calls]), strict=False):
            parts.setdefault(at, []).append(Passages(*(array.copy() for array in passages)))  # out of Ray's store
            room -= stored_bytes(passages).sum()
            if room < 0:
                break
        materials = [material_of(wanted[at][0], join_shards(own[::-1])) for at, own in parts.items()]
        return [material for material in materials if material.source.passages]

    def _wanted(self, base: Version | None) -> list[tuple[Source, list[_Call]]]:
        wanted: list[tuple[Source, list[_Call]]] = []
        now = time.time()
        for run in self._runs:
            shards = lacking_shards(base, run.manifest.run_id, run.shards)
            written_at = max((stats.finished_at for stats in run.shards.values()), default=now)
            source = Source(
                id=run.manifest.run_id, kind="run", label=run.url, written_at=written_at, shards=as_ranges(shards)
            )
            wanted.append((source, [(tokenize_shard, run.shard(shard), self._model) for shard in shards]))
        for file in self._files:
            ranges = file.ranges if lacking_shards(base, file.id, [0]) else ()
            source = Source(id=file.id, kind="corpus", label=file.url, written_at=now)
            wanted.append((source, [(tokenize_range, file, start, stop, self._model) for start, stop in ranges]))
        self.skipped = {source.label: why for source, calls in wanted if (why := self._why_not(source, calls, base))}
        return [(source, calls) for source, calls in wanted if source.label not in self.skipped]

    def _why_not(self, source: Source, calls: list[_Call], base: Version | None) -> str | None:
        if base and source.id in base.left_out:
            return "it was left out earlier"
        if is_too_old(source, self._store.limits(base)):
            return "it is older than cache.max_age_days"
        return None if calls else "it has nothing that the cache lacks"


def _call(function: Callable[..., Passages], *arguments: Any) -> Passages:
    return function(*arguments)
