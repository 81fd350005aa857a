"""A run's dealings with the caches. A cache can only change speed, so each failure here is a warning."""

import logging
import math
from collections import Counter, deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ..cache.results import Results, read_shard, salt_of
from ..cache.store import Store
from ..cache.versions import PinnedVersion, Source, Version, as_ranges
from ..checkpoints.resolve import PinnedModel
from ..cluster.executor import TaskMap
from ..config.job import Job
from ..config.sections import Cache
from ..errors import RedraftError, brief, listing
from ..output.folder import OutputFolder
from ..output.stats import ShardStats
from ..worker.config import ResolvedJob
from ..worker.messages import WorkerStatus
from .plan import RunPlan

# What handles tokens imports numba, so it is imported only by a run that has a cache.
if TYPE_CHECKING:
    from ..ngram.passages import Passages

log = logging.getLogger(__name__)

_WITHOUT = "Going on without the cache."
_LEARNT_FOR_EACH_OWN_TOKEN = 8  # so that learning costs a worker little, however many others there are
_SHARDS_REMEMBERED = 64


def store_of(settings: Cache, model: PinnedModel) -> Store:
    from ..model.loading import fingerprint  # imports torch

    return Store(settings, fingerprint(model.load_tokenizer()))


def with_cache_version(resolved: ResolvedJob) -> ResolvedJob:
    """With the version that `cache.version` asks for. It isn't pinned, so this suits commands that end soon."""
    if resolved.job.cache.url:
        store = store_of(resolved.job.cache, resolved.model)
        with _only_warning(_WITHOUT):
            if version := store.chosen():
                return replace(resolved, cache_version=store.pinned(version))
    return resolved


def reuse_salt(job: Job, decisive: Mapping[str, Any]) -> bytes | None:
    """For a job with these decisive settings, if it reuses results."""
    return salt_of(decisive, bias=job.editing.bias, url=job.backend.url) if job.reuses else None


def read_results(folder: OutputFolder, shards: Collection[int], most_bytes: float) -> Results:
    """What a run has left for these shards. It reads the last ones up to `most_bytes`, as a cache keeps no more."""
    read = []
    for shard in sorted(shards, reverse=True):
        if most_bytes <= 0:
            break
        file = folder.results.of(shard)
        try:
            read.append(read_shard(file.read()))
            most_bytes -= read[-1].stored_bytes.sum()
        except ValueError as error:
            log.warning(f"Left {file.url} out of the cache: {brief(error)}.")
    return Results.join(read[::-1])


class RunCache:
    """The static level: a run pins a version of its domain's cache at its start, and adds to the cache at its end."""

    def __init__(self, plan: RunPlan, run_id: str, task_map: TaskMap) -> None:
        self._settings = plan.job.cache
        self._resolved = plan.resolved
        self._folder = plan.folder
        self._run_id = run_id
        self._task_map = task_map
        has_store = self._settings.url is not None
        # A call that was cut off after the last shard has left its pin.
        was_cut_off = plan.resumed is not None and not plan.folder.is_marked_complete()
        self._may_have_pinned = has_store and was_cut_off and not plan.most_shards
        self._contributes = has_store and not self._settings.read_only
        self._has_ngrams = plan.job.backend.name in ("native", "llama-server")  # the others draft from no stored text
        self.wants_tokens = (self._contributes and self._has_ngrams) or self._settings.lookup_dynamic is not None
        self.wants_results = has_store

    @cached_property
    def _store(self) -> Store:
        return store_of(self._settings, self._resolved.model)

    def pin(self) -> PinnedVersion | None:
        """The version that this run drafts from and reuses: on a resume, the one that it began with."""
        job = self._resolved.job
        if self._settings.url is None or not (job.reuses or (self._has_ngrams and job.speculation.chain())):
            return None
        with _only_warning(_WITHOUT):
            store = self._store
            earlier = store.pin_of(self._run_id) if self._settings.version == "latest" else None
            version = (store.read(earlier["version"]) if earlier else None) or store.chosen()
            while version:
                with suppress(RedraftError):  # a reader may lack the right to write
                    store.pin(self._run_id, version.number, self._folder.url)
                    self._may_have_pinned = True
                if store.read(version.number):  # else it was pruned before the pin was there
                    return store.pinned(version)
                version = store.chosen()
            if others := store.other_tokenizers():
                log.warning(f"The domain has a cache only for another tokenizer: {listing(others)}. {_WITHOUT}")
            elif self._settings.read_only:
                log.warning(f"There is no cache in {store.root.url} yet. {_WITHOUT}")
        return None

    def unpin(self) -> None:
        if self._may_have_pinned:
            with _only_warning("`redraft cache prune` will free the version."):
                self._store.unpin(self._run_id)

    def conclude(self, finished: Collection[ShardStats]) -> int | None:
        """Leave the run's outputs in the cache, and return the new version's number."""
        version = None
        with _only_warning("This run's outputs are not in the cache; run the job again to add them."):
            stored = {stats.shard for stats in finished}
            shards = self._folder.tokens.shards() & stored
            with_results = self._folder.results.shards() & stored
            if (shards or with_results) and self._contributes:
                version = self._contribute(shards, with_results, max(stats.finished_at for stats in finished))
            if shards and self._settings.lookup_dynamic:
                from ..cache.lookup_files import add_to_lookup_file

                outputs = self._read_tokens(sorted(shards), most_bytes=math.inf)
                add_to_lookup_file(self._settings.lookup_dynamic, list(outputs.values()))
            if self._contributes or not self.wants_results:  # else they stay for `redraft cache build --from`
                self._folder.results.remove()
            self._folder.tokens.remove()
        self.unpin()
        return version.number if version else None

    def _contribute(self, shards: set[int], with_results: set[int], written_at: float) -> Version | None:
        """Publish these shards' tokens, and those shards' results, as one more segment. None if nothing is new."""
        from ..cache.publish import Change, Contribution, missing_shards, publish
        from ..ngram.passages import join_shards

        store, url = self._store, self._folder.url

        def additions(base: Version | None) -> list[Contribution]:
            max_bytes = store.limits(base).max_bytes
            missing = missing_shards(base, self._run_id, shards)
            read = self._read_tokens(missing, max_bytes)
            passages = join_shards([read[shard] for shard in sorted(read)])
            # An amended shard has results but no tokens, and they are new although the cache has had that shard.
            results = read_results(self._folder, with_results - shards.difference(missing), max_bytes)
            source = Source(id=self._run_id, kind="run", label=url, written_at=written_at, shards=as_ranges(read))
            contribution = Contribution.of(source, passages, results)
            return [] if contribution.is_empty else [contribution]

        return publish(store, Change(f"run {url}", additions), self._task_map, lambda pending: bool(pending.added))

    def _read_tokens(self, shards: list[int], most_bytes: float) -> dict[int, "Passages"]:
        """The last shards first. Those past `most_bytes` would be evicted at once, so they are taken as empty."""
        from ..ngram.passages import Passages, decode_shard
        from ..ngram.static import stored_bytes

        read = {}
        for shard in reversed(shards):
            file = self._folder.tokens.of(shard)
            try:
                read[shard] = decode_shard(file.read(), self._run_id) if most_bytes > 0 else Passages.of([])
                most_bytes -= stored_bytes(read[shard]).sum()
            except ValueError as error:
                log.warning(f"Left {file.url} out of the cache: {brief(error)}.")
        return read


@dataclass
class _FinishedShard:
    shard: int
    tokens: int
    known_to: set[str]


class ShardExchange:
    """Which shards of other workers a worker is told about, to draft from and to reuse."""

    def __init__(self) -> None:
        self._recent: deque[_FinishedShard] = deque(maxlen=_SHARDS_REMEMBERED)
        self._allowance: Counter[str] = Counter()  # tokens, by worker

    def note(self, worker: str, status: WorkerStatus) -> None:
        self._recent += [_FinishedShard(stats.shard, stats.output_tokens, {worker}) for stats, _ in status.receipts]
        self._allowance[worker] += _LEARNT_FOR_EACH_OWN_TOKEN * status.output_tokens

    def news_for(self, worker: str) -> list[int]:
        news = []
        for finished in reversed(self._recent):
            if worker not in finished.known_to and self._allowance[worker] >= 0:
                finished.known_to.add(worker)
                self._allowance[worker] -= finished.tokens
                news.append(finished.shard)
        return news


@contextmanager
def _only_warning(consequence: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # of any storage driver, or a lack of memory
        cause = str(error) if isinstance(error, RedraftError) else f"The cache failed: {brief(error)}"
        log.warning(f"{cause.rstrip('.')}. {consequence}")
