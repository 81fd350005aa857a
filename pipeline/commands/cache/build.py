"""Is a new version worse than the current one, on rows that neither has seen?"""

import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import cache
from typing import Any, NamedTuple

from ...cache.fetch import open_segments
from ...cache.publish import (
    Change,
    Draft,
    Material,
    is_too_old,
    lacking_shards,
    material_of,
    materials_in,
    publish,
    segments_of,
)
from ...cache.store import Store
from ...cache.versions import Source, Version, as_ranges
from ...checkpoints.resolve import PinnedModel
from ...cluster.executor import TaskMap
from ...cluster.start import connect
from ...config.job import Job, load_job
from ...config.speculation import Speculation
from ...drafting.registry import make_chain
from ...drafting.replay import LEAST_CHANCE, replay
from ...errors import JobError, listing
from ...ngram.levels import Levels
from ...ngram.passages import Passages
from ...ngram.rows import held_out_rows, join_shards
from ...ngram.segment import Segment, stored_bytes
from ...output.folder import OutputFolder
from ...storage.files import locate
from .corpus import CorpusFile, find_corpus, tokenize_range
from .manage import describe, open_store
from .runs import FinishedRun, find_runs, tokenize_shard

log = logging.getLogger(__name__)


Paths = Sequence[str | os.PathLike[str]]


def build_cache(
    job: Job | str | os.PathLike[str],
    *,
    runs: Paths = (),
    corpus: Paths = (),
    leave_out: Paths = (),
    force: bool = False,
    address: str | None = None,
) -> dict[str, Any]:
    """Publish the next version of the job's cache, and return what `redraft cache build --json` prints."""
    job = job if isinstance(job, Job) else load_job(job, None, ["input", "output", "prompt"])
    found_runs, files = find_runs(_urls(runs)), find_corpus(_urls(corpus))
    for run in found_runs:
        if len(run.shards) < len(run.manifest.shards):
            log.warning(f"The run in {run.url} is unfinished. Its finished shards go in now; the rest can follow.")
    store, model = open_store(job, writes=True)
    current = store.newest()
    if current is None and not found_runs and not files:
        raise JobError(f"There is nothing to build {store.root.url} from. Add --from OUTPUT or --corpus PATH.")
    unwanted = frozenset(source_id for name in _urls(leave_out) for source_id in _source_ids(current, name))
    drafts: list[tuple[Draft, Comparison | None]] = []

    def approve(draft: Draft) -> bool:
        if draft.base is None and draft.data is None:
            causes = listing(f"{label}: {why}" for label, why in gatherer.skipped.items())
            raise JobError(f"Nothing is left to build a cache from. {causes or 'No usable row fits cache.max_mb'}.")
        comparison = _comparison(store, draft)
        drafts.append((draft, comparison))
        return force or bool(unwanted) or comparison is None or not comparison.is_worse

    with ExitStack() as stack:
        task_map = _ray_when_needed(stack, address)
        gatherer = Gatherer(found_runs, files, model, store, task_map)
        version = publish(store, Change("build", gatherer.gather, compact=True, leave_out=unwanted), task_map, approve)
        draft, comparison = drafts[-1]
        standing = version or draft.base
        assert standing is not None
        aged_out = any(is_too_old(source, store.limits(standing)) for source in standing.sources)
        if aged_out:
            # How long text is kept is not for the replay to decide. A lower size limit is.
            settings = job.cache.model_copy(update={"max_mb": standing.limits.max_mb})
            standing = (
                publish(Store(settings, store.tokenizer), Change("ageing out", lambda _: []), task_map) or standing
            )
    kept = {source.id for source in standing.sources}
    return {
        "cache": store.root.url,
        "published": version is not None,
        "only_aged_out": aged_out and version is None,
        **describe(standing),
        "added": [source.label for source, _ in draft.added if source.id in kept and version],
        "removed": sorted({old.label for old in (draft.base.sources if draft.base else ()) if old.id not in kept}),
        "skipped": gatherer.skipped,
        "held_out": comparison._asdict() if comparison else None,
    }


def _urls(paths: Paths) -> list[str]:
    return [os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]


def _source_ids(version: Version | None, name: str) -> set[str]:
    """`name` is a source's id, or its folder or file, which need not exist any more."""
    url, sources = locate(name).url, version.sources if version else []
    ids = {source.id for source in sources if source.id == name or f"{source.label}/".startswith(f"{url}/")}
    if manifest := OutputFolder(url).read_manifest():
        ids.add(manifest.run_id)
    if not ids and not (version and name in version.left_out):
        known = listing(dict.fromkeys(source.label for source in sources), 10) or "none"
        raise JobError(f"--leave-out {name} names no source of the cache. Its sources are: {known}.")
    return ids


def _comparison(store: Store, draft: Draft) -> Comparison | None:
    current = open_segments(store.pinned(draft.base)) if draft.base else []
    entries, limits = draft.base.segments if draft.base else (), store.limits(draft.base)
    old = [material for pair in zip(entries, current, strict=True) for material in materials_in(*pair)]
    newest_last = [passages for source, passages in [*old, *draft.added] if not is_too_old(source, limits)]
    return compare(newest_last, current, segments_of(store, draft), store.settings.dynamic_mb)


def _ray_when_needed(stack: ExitStack, address: str | None) -> TaskMap:
    """A build that only compacts a small cache doesn't wait for Ray to start."""

    @cache
    def start() -> TaskMap:
        cluster = stack.enter_context(connect(address))
        from ...cluster.executor import map_on  # imports Ray, which must wait for `connect`

        return map_on(cluster)

    def task_map(function: Callable[..., Any], calls: Sequence[tuple[Any, ...]]) -> Iterator[Any]:
        return start()(function, calls) if calls else iter(())

    return task_map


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


_MOST_ROWS = 256
_TOLERANCE = 0.02  # or chance, and the slight loss from evicting, would block every other night


class Comparison(NamedTuple):
    rows: int
    current_tokens_per_step: float
    new_tokens_per_step: float
    is_worse: bool


def compare(
    passages: Sequence[Passages], current: Sequence[Segment], new: Sequence[Segment], dynamic_mb: float
) -> Comparison | None:
    """On the last held-out rows of `passages`; None if there are none."""
    rows = [row for part in passages for row in held_out_rows(part)][-_MOST_ROWS:]
    if not rows:
        return None
    before, after = (
        replay(make_chain(Speculation(), 1, Levels(dynamic_mb, static)), rows, LEAST_CHANCE).tokens_per_step
        for static in (current, new)
    )
    return Comparison(len(rows), before, after, bool(current) and after < before * (1 - _TOLERANCE))
