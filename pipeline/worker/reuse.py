"""Reuse: a greedy request that equals an earlier or a running one takes its result, and never reaches the backend."""

import logging
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from ..cache.fetch import open_stored_results
from ..cache.results import Results, decode_record, digest_in, digest_of, encode_record, reused
from ..cache.versions import PinnedVersion
from ..requests import SOUND_FINISHES, Backend, BackendStats, Generation, Request

if TYPE_CHECKING:
    from ..ngram.passages import Passages

log = logging.getLogger(__name__)

_RECENT_BYTES = 128 << 20
_ENTRY_BYTES = 200  # that Python spends on each, besides the record


class KnownResults:
    """Those of the domain's cache, and the most recently used ones of this run."""

    def __init__(self, pinned: PinnedVersion | None) -> None:
        self._stored = open_stored_results(pinned)
        self.cache_version = pinned.version.number if pinned and self._stored else None
        self._recent: OrderedDict[bytes, bytes] = OrderedDict()
        self._recent_bytes = 0

    def remember(self, record: bytes) -> None:
        if (digest := digest_in(record)) in self._recent:
            return
        self._recent[digest] = record
        self._recent_bytes += len(record) + _ENTRY_BYTES
        while self._recent_bytes > _RECENT_BYTES:
            _, oldest = self._recent.popitem(last=False)
            self._recent_bytes -= len(oldest) + _ENTRY_BYTES

    def find(self, digest: bytes, request_id: int) -> Generation | None:
        if record := self._recent.get(digest):
            self._recent.move_to_end(digest)
            return decode_record(record, request_id)
        for url, file in list(self._stored.items()):
            try:
                if record := file.find(digest):
                    return decode_record(record, request_id)
            except ValueError as error:
                log.warning(f"The cache file {url} is damaged: {error}. Going on without it.")
                del self._stored[url]
        return None


class ReusingBackend(Backend):
    """Stands in front of any backend. `salt` is from `salt_of`."""

    def __init__(self, backend: Backend, salt: bytes, pinned: PinnedVersion | None) -> None:
        self._backend = backend
        self._salt = salt
        self._known = KnownResults(pinned)
        self.info = replace(backend.info, cache_version=backend.info.cache_version or self._known.cache_version)
        self._found: list[Generation] = []
        self._digests: dict[int, bytes] = {}  # of the requests that the backend has, by id
        self._twins: dict[bytes, list[int]] = {}  # the ids of the requests that wait for each of those

    def add(self, requests: Sequence[Request]) -> None:
        new = []
        for request in requests:
            digest = digest_of(request, self._salt)
            if digest in self._twins:
                self._twins[digest].append(request.id)
            elif generation := self._known.find(digest, request.id):
                self._found.append(generation)
            else:
                self._digests[request.id] = digest
                self._twins[digest] = []
                new.append(request)
        self._backend.add(new)

    def step(self) -> list[Generation]:
        if self._found:
            found, self._found = self._found, []
            return found
        finished = []
        for generation in self._backend.step():
            digest = self._digests.pop(generation.id)
            seconds = sum(generation.seconds_by_phase.values())
            finished += [generation, *(reused(generation, twin, seconds) for twin in self._twins.pop(digest))]
            if generation.finish_reason in SOUND_FINISHES:
                self._known.remember(encode_record(digest, generation))
        return finished

    def clear(self) -> None:
        self._found.clear()
        self._digests.clear()
        self._twins.clear()
        self._backend.clear()

    def close(self) -> None:
        self._backend.close()

    def stats(self) -> BackendStats:
        return self._backend.stats()

    def learn(self, outputs: "Passages") -> None:
        self._backend.learn(outputs)

    def learn_results(self, results: Results) -> None:
        """Take in what other workers have computed."""
        for record in results.records():
            self._known.remember(record)

    def new_results(self, finished: Iterable[tuple[Request, Generation]]) -> Results:
        """Those that are worth keeping, and were computed here. Any thread may call this."""
        return Results.of(
            [
                encode_record(digest_of(request, self._salt), generation)
                for request, generation in finished
                if generation.finish_reason in SOUND_FINISHES and not generation.is_reused
            ]
        )


def reusable_requests(requests: Iterable[Request], salt: bytes, pinned: PinnedVersion | None) -> set[int]:
    """The ids of those that a run wouldn't compute: the cache has their result, or an earlier one is equal."""
    known = KnownResults(pinned)
    seen = set()
    reusable = set()
    for request in requests:
        digest = digest_of(request, salt)
        if digest in seen or known.find(digest, request.id):
            reusable.add(request.id)
        seen.add(digest)
    return reusable
