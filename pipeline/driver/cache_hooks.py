"""A run's dealings with its domain's cache. A cache can only change speed, so each failure is a warning."""

import logging
import math
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property

from ..cache.store import Store
from ..cache.versions import PinnedVersion
from ..checkpoints.resolve import localise
from ..cluster.spreading import Spread
from ..config.job import Job
from ..errors import RedraftError, brief, listing
from ..output.manifest import Manifest
from ..output.stats import ShardStats
from ..worker.messages import WorkerStatus
from .plan import RunPlan

log = logging.getLogger(__name__)


_FOR_EACH_OWN_TOKEN = 8  # so that learning costs a worker little, however many others there are
_REMEMBERED = 64


class TokenExchange:
    def __init__(self) -> None:
        self._landed: deque[tuple[int, int, set[str]]] = deque(maxlen=_REMEMBERED)  # shard, tokens, who knows it
        self._allowance: Counter[str] = Counter()

    def note(self, worker: str, report: WorkerStatus) -> None:
        self._landed += [(stats["shard"], stats["output_tokens"], {worker}) for stats in report.receipts]
        self._allowance[worker] += _FOR_EACH_OWN_TOKEN * report.output_tokens

    def news_for(self, worker: str) -> list[int]:
        news = []
        for shard, tokens, knowing in reversed(self._landed):
            if worker not in knowing and self._allowance[worker] >= 0:
                knowing.add(worker)
                self._allowance[worker] -= tokens
                news.append(shard)
        return news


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
    def __init__(self, prepared: RunPlan, manifest: Manifest, spread: Spread) -> None:
        self._job, self._folder, self._revision = prepared.job, prepared.folder, prepared.setup.model.revision
        self._run_id, self._spread = manifest.run_id, spread
        # A call that was cut off after the last shard has left its pin.
        was_cut_off = prepared.stored is not None and not prepared.folder.is_marked_complete()
        self._may_have_pinned = was_cut_off and self._job.cache.url is not None and not prepared.most_shards
        self._contributes = self._job.cache.url is not None and not self._job.cache.read_only
        self.wants_tokens = self._contributes or self._job.cache.lookup_dynamic is not None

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
                    self._may_have_pinned = True
                if store.read(version.number):  # else it was pruned before the pin was there
                    return store.pinned(version)
                version = store.chosen()
            if others := store.other_tokenizers():
                log.warning(f"The domain has a cache only for another tokenizer: {listing(others)}. {_WITHOUT}")
            elif self._job.cache.read_only:
                log.warning(f"There is no cache in {store.root.url} yet. {_WITHOUT}")
        return None

    def unpin(self) -> None:
        if self._may_have_pinned:
            with _warning("`redraft cache prune` will free the version."):
                self._store.unpin(self._run_id)

    def conclude(self, shards: Sequence[ShardStats]) -> int | None:
        """Leave the run's outputs in the cache, and return the new version's number."""
        version = None
        with _warning("This run's outputs are not in the cache; run the job again to add them."):
            ready = self._folder.tokens.shards() & {stats["shard"] for stats in shards}
            if ready and self._contributes:
                from .contribution import contribute  # imports numba

                written_at = max(stats["finished_at"] for stats in shards)
                version = contribute(self._store, self._folder, self._run_id, ready, written_at, self._spread)
            if ready and (url := self._job.cache.lookup_dynamic):
                from ..cache.lookup_files import add_to_lookup_file
                from .contribution import read_tokens

                add_to_lookup_file(url, list(read_tokens(self._folder, self._run_id, sorted(ready), math.inf).values()))
            self._folder.tokens.remove()
        self.unpin()
        return version.number if version else None


@contextmanager
def _warning(consequence: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # of any storage driver, or a lack of memory
        cause = str(error) if isinstance(error, RedraftError) else f"The cache failed: {brief(error)}"
        log.warning(f"{cause.rstrip('.')}. {consequence}")
