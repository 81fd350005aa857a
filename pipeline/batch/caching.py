"""A run's dealings with its domain's cache. A cache can only change speed, so each failure is a warning."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property

from ..config.job import Job
from ..domain.material import Material, lacking_shards, material_of
from ..domain.revision import Change, publish
from ..domain.spreading import Spread
from ..domain.store import Store
from ..domain.versions import PinnedVersion, Source, Version, as_ranges
from ..errors import RedraftError, brief, listing
from ..ngram.passages import Passages
from ..ngram.rows import decode_shard, join_shards
from ..ngram.segment import stored_bytes
from .checkpoint import localise
from .manifest import Manifest
from .preparation import Preparation
from .statistics import ShardStats

log = logging.getLogger(__name__)

_WITHOUT = "Going on without the cache."


def store_of(job: Job, revision: str) -> Store:
    from ..model.tokenizer import fingerprint, load_tokenizer  # imports torch

    return Store(job.cache, fingerprint(load_tokenizer(localise(job.model, revision, weights=False))))


def chosen_version(job: Job, revision: str) -> PinnedVersion | None:
    """For a command that only reads, and ends soon."""
    if job.cache.url:
        store = store_of(job, revision)
        with _warning(_WITHOUT):
            return store.pinned(version) if (version := store.chosen()) else None
    return None


class RunCache:
    def __init__(self, prepared: Preparation, manifest: Manifest, spread: Spread) -> None:
        self._job, self._folder, self._revision = prepared.job, prepared.folder, prepared.model.revision
        self._run_id, self._spread, self._has_pinned = manifest.run_id, spread, False
        self.contributes = self._job.cache.url is not None and not self._job.cache.read_only

    @cached_property
    def _store(self) -> Store:
        return store_of(self._job, self._revision)

    def pin(self) -> PinnedVersion | None:
        """The version that this run drafts from: on a resume, the one that it began with."""
        if self._job.cache.url is None or not self._job.speculation.chain():
            return None
        with _warning(_WITHOUT):
            store = self._store
            earlier = store.pin_of(self._run_id) if self._job.cache.version == "latest" else None
            version = (store.read(earlier["version"]) if earlier else None) or store.chosen()
            while version:
                with suppress(RedraftError):  # a reader may lack the right to write
                    store.pin(self._run_id, version.number, self._folder.url)
                    self._has_pinned = True
                if store.read(version.number):  # else it was pruned before the pin was there
                    return store.pinned(version)
                version = store.chosen()
            if others := store.other_tokenizers():
                log.warning(f"The domain has a cache only for another tokenizer: {listing(others)}. {_WITHOUT}")
            elif self._job.cache.read_only:
                log.warning(f"There is no cache in {store.root.url} yet. {_WITHOUT}")
        return None

    def unpin(self) -> None:
        if self._has_pinned:
            with _warning("`redraft cache prune` will free the version."):
                self._store.unpin(self._run_id)

    def conclude(self, shards: Sequence[ShardStats]) -> int | None:
        """Leave the run's outputs in the cache, and return the new version's number."""
        version = None
        with _warning("This run's outputs are not in the cache; run the job again to add them."):
            ready = self._folder.shards_with_tokens() & {stats["shard"] for stats in shards}
            if ready and self.contributes:
                written_at = max(stats["finished_at"] for stats in shards)
                change = Change(f"run {self._folder.url}", lambda base: self._gather(base, ready, written_at))
                version = publish(self._store, change, self._spread, lambda draft: bool(draft.added))
            self._folder.remove_tokens()
        self.unpin()
        return version.number if version else None

    def _gather(self, base: Version | None, ready: set[int], written_at: float) -> list[Material]:
        read: dict[int, Passages] = {}
        room = self._store.limits(base).most_bytes
        for shard in reversed(lacking_shards(base, self._run_id, ready)):
            file = self._folder.tokens_file(shard)
            try:
                # What is past the size limit would be evicted at once, and counts as dealt with.
                read[shard] = decode_shard(file.read(), self._run_id) if room > 0 else Passages.of([])
                room -= stored_bytes(read[shard]).sum()
            except ValueError as error:
                log.warning(f"Left {file.url} out of the cache: {brief(error)}.")
        passages = join_shards([read[shard] for shard in sorted(read)])
        source = Source(
            id=self._run_id, kind="run", label=self._folder.url, written_at=written_at, shards=as_ranges(read)
        )
        return [material_of(source, passages)] if len(passages.sizes) else []


@contextmanager
def _warning(consequence: str) -> Iterator[None]:
    try:
        yield
    except (RedraftError, OSError) as error:
        log.warning(f"{str(error).rstrip('.')}. {consequence}")
