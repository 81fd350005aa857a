"""`redraft cache build`: add runs and text files, compact the cache, and publish it unless it drafts worse."""

import logging
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import cache
from typing import Any, NamedTuple

from ...cache.fetch import open_segments
from ...cache.publish import (
    Change,
    Contribution,
    PendingVersion,
    is_expired,
    missing_shards,
    publish,
    split_by_source,
)
from ...cache.results import NO_RESULTS, Results
from ...cache.store import Store
from ...cache.versions import Source, Version, as_ranges
from ...checkpoints.resolve import PinnedModel
from ...cluster.executor import TaskMap, map_on
from ...cluster.start import connect
from ...config.job import Job, load_job
from ...config.speculation import Speculation
from ...drafting.registry import make_chain
from ...drafting.replay import MIN_ACCEPT_PROB, replay
from ...driver.cache_hooks import read_results
from ...errors import JobError, listing
from ...ngram.levels import Levels
from ...ngram.passages import Passages, held_out_rows, join_shards
from ...ngram.static import Segment, stored_bytes
from ...output.folder import OutputFolder
from ...storage.files import locate
from .corpus import CorpusFile, find_corpus, tokenize_range
from .manage import describe, open_store
from .runs import FinishedRun, find_runs, tokenize_shard

log = logging.getLogger(__name__)

_MAX_COMPARED_ROWS = 256
_TOLERANCE = 0.02  # without it, noise and the slight loss from eviction would block every other nightly build

Paths = Sequence[str | os.PathLike[str]]
_Task = tuple[Any, ...]  # a function that returns Passages, then its arguments


class Comparison(NamedTuple):
    """How the current and the new version draft rows that neither has indexed."""

    rows: int
    current_tokens_per_step: float
    new_tokens_per_step: float
    is_worse: bool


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
    found_runs = find_runs(_urls(runs))
    files = find_corpus(_urls(corpus))
    for run in found_runs:
        if len(run.shards) < len(run.manifest.shards):
            log.warning(f"The run in {run.url} is unfinished. Its finished shards go in now; the rest can follow.")
    store, model = open_store(job, writes=True)
    current = store.newest()
    if current is None and not found_runs and not files:
        raise JobError(f"There is nothing to build {store.root.url} from. Add --from OUTPUT or --corpus PATH.")
    unwanted = frozenset(source_id for name in _urls(leave_out) for source_id in _source_ids(current, name))
    attempts: list[tuple[PendingVersion, Comparison | None]] = []  # more than one after a lost race

    def approve(pending: PendingVersion) -> bool:
        if pending.base is None and pending.new_segment is None:
            causes = listing(f"{label}: {reason}" for label, reason in loader.skipped.items())
            raise JobError(f"Nothing is left to build a cache from. {causes or 'No usable row fits cache.max_mb'}.")
        comparison = _compare_with_base(store, pending)
        attempts.append((pending, comparison))
        return force or bool(unwanted) or comparison is None or not comparison.is_worse

    with ExitStack() as stack:
        task_map = _lazy_task_map(stack, address)
        loader = _SourceLoader(found_runs, files, model, store, task_map)
        change = Change("build", loader.load_missing, compact=True, leave_out=unwanted)
        published = publish(store, change, task_map, approve)
        pending, comparison = attempts[-1]
        newest = published or pending.base
        assert newest is not None
        has_expired = any(is_expired(source, store.limits(newest)) for source in newest.sources)
        if has_expired:
            newest = _remove_expired(store, newest, task_map)

    kept = {source.id for source in newest.sources}
    added = [part.source.label for part in pending.added if part.source.id in kept]
    old_sources = pending.base.sources if pending.base else []
    return {
        "cache": store.root.url,
        "published": published is not None,
        "only_aged_out": has_expired and published is None,
        **describe(newest),
        "added": added if published else [],
        "removed": sorted({source.label for source in old_sources if source.id not in kept}),
        "skipped": loader.skipped,
        "held_out": comparison._asdict() if comparison else None,
    }


def _urls(paths: Paths) -> list[str]:
    if isinstance(paths, str | os.PathLike):
        return [os.fspath(paths)]
    return [os.fspath(path) for path in paths]


def _source_ids(version: Version | None, name: str) -> set[str]:
    """`name` is a source's id, or its folder or file, which need not exist any more."""
    url = locate(name).url
    sources = version.sources if version else []
    ids = {source.id for source in sources if source.id == name or f"{source.label}/".startswith(f"{url}/")}
    if manifest := OutputFolder(url).read_manifest():
        ids.add(manifest.run_id)
    if not ids and not (version and name in version.left_out):
        known = listing(dict.fromkeys(source.label for source in sources), 10) or "none"
        raise JobError(f"--leave-out {name} names no source of the cache. Its sources are: {known}.")
    return ids


def _remove_expired(store: Store, version: Version, task_map: TaskMap) -> Version:
    """The age limit applies even to a build that was turned down. A lower size limit doesn't."""
    settings = store.settings.model_copy(update={"max_mb": version.limits.max_mb})
    return publish(Store(settings, store.tokenizer), Change("ageing out", lambda _: []), task_map) or version


def _lazy_task_map(stack: ExitStack, address: str | None) -> TaskMap:
    """Starts Ray at the first task, so that a build which only compacts a small cache doesn't wait for it."""

    @cache
    def start() -> TaskMap:
        return map_on(stack.enter_context(connect(address)))

    def task_map(function: Callable[..., Any], calls: Sequence[tuple[Any, ...]]) -> Iterator[Any]:
        return start()(function, calls) if calls else iter(())

    return task_map


class _SourceLoader:
    """Tokenizes the runs and files that a build was given, as far as a version doesn't hold them yet."""

    def __init__(
        self,
        runs: Sequence[FinishedRun],
        files: Sequence[CorpusFile],
        model: PinnedModel,
        store: Store,
        task_map: TaskMap,
    ) -> None:
        self._runs = runs
        self._files = files
        self._model = model
        self._store = store
        self._task_map = task_map
        self.skipped: dict[str, str] = {}  # the reason, by the source's label

    def load_missing(self, base: Version | None) -> list[Contribution]:
        """Goes from the newest text to the oldest, and stops at the size limit, since the rest would be evicted."""
        planned = self._plan(base)
        self.skipped = {}
        for source, source_tasks in planned:
            if reason := self._reason_to_skip(source, source_tasks, base):
                self.skipped[source.label] = reason
        wanted = [(source, source_tasks) for source, source_tasks in planned if source.label not in self.skipped]
        wanted.sort(key=lambda entry: -entry[0].written_at)

        tasks: list[_Task] = []
        owners: list[int] = []  # for each task, an index into `wanted`
        for index, (_, source_tasks) in enumerate(wanted):
            tasks += reversed(source_tasks)
            owners += [index] * len(source_tasks)
        if tasks:
            log.info(f"Tokenizing {len(wanted):,} sources in {len(tasks):,} tasks")

        results: dict[int, list[Passages]] = defaultdict(list)
        free_bytes = self._store.limits(base).max_bytes
        for index, passages in zip(owners, self._task_map(_run_task, tasks), strict=False):
            results[index].append(Passages(*(array.copy() for array in passages)))  # out of Ray's object store
            free_bytes -= stored_bytes(passages).sum()
            if free_bytes < 0:
                break
        parts = []
        for index, shards in results.items():
            source, _ = wanted[index]
            parts.append(Contribution.of(source, join_shards(shards[::-1]), self._results_of(source, base)))
        return [part for part in parts if not part.is_empty]

    def _results_of(self, source: Source, base: Version | None) -> Results:
        """A part has only the text that was made of a result. So these are there only if the run has left them."""
        if source.kind != "run":
            return NO_RESULTS
        folder = OutputFolder(source.label)
        return read_results(folder, folder.results.shards() & source.shard_numbers, self._store.limits(base).max_bytes)

    def _plan(self, base: Version | None) -> list[tuple[Source, list[_Task]]]:
        """Each source, with the tasks that tokenize what `base` lacks of it."""
        planned: list[tuple[Source, list[_Task]]] = []
        now = time.time()
        for run in self._runs:
            shards = missing_shards(base, run.manifest.run_id, run.shards)
            written_at = max((stats.finished_at for stats in run.shards.values()), default=now)
            source = Source(
                id=run.manifest.run_id, kind="run", label=run.url, written_at=written_at, shards=as_ranges(shards)
            )
            planned.append((source, [(tokenize_shard, run.shard(shard), self._model) for shard in shards]))
        for file in self._files:
            ranges = file.ranges if missing_shards(base, file.id, [0]) else ()  # a file counts as one shard
            source = Source(id=file.id, kind="corpus", label=file.url, written_at=now)
            planned.append((source, [(tokenize_range, file, start, stop, self._model) for start, stop in ranges]))
        return planned

    def _reason_to_skip(self, source: Source, tasks: list[_Task], base: Version | None) -> str | None:
        if base and source.id in base.left_out:
            return "it was left out or rolled back earlier"
        if is_expired(source, self._store.limits(base)):
            return "it is older than cache.max_age_days"
        if not tasks:
            return "it has nothing that the cache lacks"
        return None


def _run_task(function: Callable[..., Passages], *arguments: Any) -> Passages:
    return function(*arguments)


def _compare_with_base(store: Store, pending: PendingVersion) -> Comparison | None:
    current: list[Segment] = []
    parts: list[Contribution] = []
    if pending.base:
        current = open_segments(store.pinned(pending.base))
        for entry in pending.base.segments:
            parts += split_by_source(store, entry)
    parts += pending.added
    parts.sort(key=lambda part: part.source.written_at)
    limits = store.limits(pending.base)
    oldest_first = [part.passages for part in parts if not is_expired(part.source, limits)]
    return compare(oldest_first, current, pending.open_segments(store), store.settings.dynamic_mb)


def compare(
    passages: Sequence[Passages], current: Sequence[Segment], new: Sequence[Segment], dynamic_mb: float
) -> Comparison | None:
    """Replay the last held-out rows of `passages` against both versions. Returns None if there are none."""
    rows = [row for part in passages for row in held_out_rows(part)][-_MAX_COMPARED_ROWS:]
    if not rows:
        return None

    def tokens_per_step(static: Sequence[Segment]) -> float:
        return replay(make_chain(Speculation(), 1, Levels(dynamic_mb, static)), rows, MIN_ACCEPT_PROB).tokens_per_step

    before = tokens_per_step(current)
    after = tokens_per_step(new)
    return Comparison(len(rows), before, after, is_worse=bool(current) and after < before * (1 - _TOLERANCE))
