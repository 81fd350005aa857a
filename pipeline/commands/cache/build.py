"""`redraft cache build`: compact, fold in, compare, publish."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import cache
from typing import Any

from ...cache.fetch import open_segments
from ...cache.material import is_too_old, materials_in
from ...cache.publish import Change, Draft, publish, segments_of
from ...cache.store import Store
from ...cache.versions import Version
from ...cluster.executor import TaskMap
from ...cluster.start import connect
from ...config.job import Job, load_job
from ...errors import JobError, listing
from ...output.folder import OutputFolder
from ...storage.files import locate
from .access import describe, open_store
from .corpus import find_corpus
from .gate import Comparison, compare
from .gathering import Gatherer
from .runs import find_runs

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
