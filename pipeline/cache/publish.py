"""Publishing the next version of a cache: add new sources, evict old ones, and index them as one new segment.

Writers take no lock. Each tries to create the next version's file, and one that loses the race builds on the winner.
"""

import mmap
import random
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from ..cluster.executor import TaskMap
from ..errors import RedraftError
from ..ngram import arrays
from ..ngram.passages import Passages
from ..ngram.static import Segment, encode_segment, padded, plan_ranges, sort_range, stored_bytes
from ..storage.files import locate
from .fetch import check_segments, local_copy, open_results, open_segment
from .results import NO_RESULTS, Results
from .store import Store
from .versions import Limits, SegmentEntry, Source, StoredFile, Version

MAX_SEGMENTS = 6  # every lookup searches each segment
COMPACTED_FRACTION = 0.9  # of the size limit; the rest is left for the jobs that follow a compaction
POSITIONS_PER_TASK = 4_000_000  # about a second of sorting; a task's result passes through Ray's small object store
_SEGMENT_OVERHEAD = 2048  # the most bytes that the headers, borders and alignment take
_MAX_ATTEMPTS = 50


class Contribution(NamedTuple):
    """What one run or file adds to a cache."""

    source: Source
    passages: Passages
    results: Results

    @classmethod
    def of(cls, source: Source, passages: Passages, results: Results = NO_RESULTS) -> Self:
        """Fills in the source's counts."""
        counts = {"passages": len(passages.sizes), "tokens": _indexed_tokens(passages), "results": len(results.sizes)}
        return cls(source.model_copy(update=counts), passages, results)

    @property
    def is_empty(self) -> bool:
        return not self.source.passages and not self.source.results

    @property
    def size(self) -> float:
        """Its bytes in a segment's files."""
        return float(stored_bytes(self.passages).sum() + self.results.stored_bytes.sum())

    def trimmed(self, max_bytes: float) -> "Contribution":
        """Its last results and passages, as far as they fit. Results go first, since they save more for their size."""
        results = self.results.cut(_first_fitting(self.results.stored_bytes, max_bytes), len(self.results.sizes))
        first = _first_fitting(stored_bytes(self.passages), max_bytes - results.stored_bytes.sum())
        return Contribution.of(self.source, self.passages.cut(first, len(self.passages.sizes)), results)


@dataclass(frozen=True)
class Change:
    """What a writer wants the next version to differ in."""

    note: str
    additions: Callable[[Version | None], list[Contribution]]  # what a version lacks; called again after a lost race
    compact: bool = False  # merge all segments into one
    leave_out: frozenset[str] = frozenset()  # ids of sources to remove for good


@dataclass(frozen=True)
class PendingVersion:
    """A version that isn't stored yet: the segments of `base` that stay, and at most one new segment."""

    base: Version | None
    kept: list[SegmentEntry]
    new_segment: bytearray | None
    new_results: bytearray | None  # of the new segment, as are its sources
    new_sources: list[Source]
    added: list[Contribution]  # what the change brought, before any eviction
    left_out: set[str]

    def open_segments(self, store: Store) -> list[Segment]:
        segments = [open_segment(store.segments.url, entry, store.tokenizer) for entry in self.kept]
        if self.new_segment is not None:
            segments.append(Segment.decode(self.new_segment))
        return segments


def publish(
    store: Store, change: Change, task_map: TaskMap, approve: Callable[[PendingVersion], bool] = lambda _: True
) -> Version | None:
    """Returns the new version, or None if `approve` turned it down."""
    for attempt in range(_MAX_ATTEMPTS):
        base = store.newest()
        with store.temporary_pin(base.number if base else None):
            if base and store.read(base.number) is None:  # it was pruned before the pin was there
                continue
            pending = _prepare(store, base, change, task_map)
            if not approve(pending):
                return None
            if version := _commit(store, pending, change.note):
                return version
        time.sleep(random.uniform(0, 0.05 * attempt))
    raise RedraftError(f"Others published to {store.root.url} first, {_MAX_ATTEMPTS} times. Try again.")


def missing_shards(version: Version | None, source_id: str, shards: Iterable[int]) -> list[int]:
    """Those of `shards` that the version doesn't hold yet. A source that was left out has none to add."""
    missing = set(shards)
    if version:
        if source_id in version.left_out:
            return []
        for source in version.sources:
            if source.id == source_id:
                missing -= source.shard_numbers
    return sorted(missing)


def is_expired(source: Source, limits: Limits) -> bool:
    return limits.max_age_days is not None and time.time() - source.written_at > limits.max_age_days * 86400


def split_by_source(store: Store, entry: SegmentEntry) -> list[Contribution]:
    passages = open_segment(store.segments.url, entry, store.tokenizer).passages
    results = open_results(store.segments.url, entry.results).results if entry.results else NO_RESULTS
    passage_starts, result_starts = passages.starts, results.starts
    tokens, *by_passage = passages
    parts = []
    first = first_result = 0
    for source in entry.sources:
        end, end_result = first + source.passages, first_result + source.results
        own = Passages(tokens[passage_starts[first] : passage_starts[end]], *(array[first:end] for array in by_passage))
        words = results.words[result_starts[first_result] : result_starts[end_result]]
        parts.append(Contribution(source, own, Results(words, results.sizes[first_result:end_result])))
        first, first_result = end, end_result
    return parts


def _prepare(store: Store, base: Version | None, change: Change, task_map: TaskMap) -> PendingVersion:
    entries: list[SegmentEntry] = []
    left_out = set(change.leave_out)
    if base:
        check_segments(store.pinned(base))
        entries += base.segments
        left_out.update(base.left_out)
    limits = store.limits(base)
    added = [part for part in change.additions(base) if part.source.id not in left_out]
    changed_files = {part.source.label for part in added if part.source.kind != "run"}

    def is_allowed(source: Source) -> bool:
        return source.id not in left_out and not is_expired(source, limits)

    def survives(source: Source) -> bool:
        """Whether a source of `base` goes on. A file's new content replaces its old."""
        return is_allowed(source) and (source.kind == "run" or source.label not in changed_files)

    # Decide which segments stay as they are. The others are merged into the new one.
    max_bytes = limits.max_bytes
    size = sum(entry.total_size for entry in entries) + sum(part.size + _SEGMENT_OVERHEAD for part in added)
    if size > max_bytes or (change.compact and (len(entries) > 1 or added)):
        kept = []
        max_bytes *= COMPACTED_FRACTION
    else:
        kept = [entry for entry in entries if all(map(survives, entry.sources))]
        if len(kept) >= MAX_SEGMENTS:
            kept = sorted(kept, key=lambda entry: -entry.total_size)[: MAX_SEGMENTS // 3]

    parts: list[Contribution] = []
    for entry in entries:
        if entry not in kept:
            parts += [part for part in split_by_source(store, entry) if survives(part.source)]
    parts += [part for part in added if is_allowed(part.source)]
    parts = _evict_oldest(parts, max_bytes)
    new_segment = _index(store, Passages.join([part.passages for part in parts]), task_map) if parts else None
    results = Results.join([part.results for part in parts])
    new_results = results.to_bytes() if len(results.sizes) else None
    return PendingVersion(base, kept, new_segment, new_results, [part.source for part in parts], added, left_out)


def _evict_oldest(parts: Sequence[Contribution], max_bytes: float) -> list[Contribution]:
    """The newest parts that fit in one segment, oldest first. The oldest of them may keep only its end."""
    oldest_first = sorted(parts, key=lambda part: part.source.written_at)
    free_bytes = max_bytes - _SEGMENT_OVERHEAD
    kept = []
    for part in reversed(oldest_first):
        if part.size > free_bytes:
            if not (rest := part.trimmed(free_bytes)).is_empty:
                kept.append(rest)
            break
        kept.append(part)
        free_bytes -= part.size
    return kept[::-1]


def _first_fitting(sizes: np.ndarray, max_bytes: float) -> int:
    """From this entry on, the `sizes` add up to at most `max_bytes`."""
    return len(sizes) - int(np.searchsorted(np.cumsum(sizes[::-1]), max_bytes, side="right"))


def _indexed_tokens(passages: Passages) -> int:
    return int((passages.sizes - passages.leads).sum())


def _index(store: Store, passages: Passages, task_map: TaskMap) -> bytearray:
    """Encode a segment. The positions of a large one are sorted in parallel tasks."""
    positions = _indexed_tokens(passages)
    if positions <= POSITIONS_PER_TASK:
        return encode_segment(store.tokenizer, passages)
    tokens = padded(passages)
    ranges = plan_ranges(tokens, passages, -(-positions // POSITIONS_PER_TASK))
    # Tasks read the tokens from the store, once for each machine.
    staged = store.put(arrays.encode({"tokens": tokens, "sizes": passages.sizes, "leads": passages.leads}), "staged")
    del tokens
    order = np.empty(positions, np.uint32)
    filled = 0
    try:
        for part in task_map(_sort_task, [(store.segments.url, staged, low, high) for low, high in ranges]):
            order[filled : filled + len(part)] = part
            filled += len(part)
    finally:
        store.segments.join(staged.name).remove()
    return encode_segment(store.tokenizer, passages, order)


def _sort_task(folder: str, staged: StoredFile, low: int, high: int) -> np.ndarray:
    with local_copy(locate(folder).join(staged.name), staged) as path, path.open("rb") as file:
        _, parts = arrays.decode(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    return sort_range(parts["tokens"], parts["sizes"], parts["leads"], low, high)


def _commit(store: Store, pending: PendingVersion, note: str) -> Version | None:
    """Store the version. Returns None if it must be prepared again, on a newer base."""
    base = pending.base
    segments = list(pending.kept)
    files: list[StoredFile] = []
    if pending.new_segment is not None:
        segment = store.put(pending.new_segment, "segment")
        results = store.put(pending.new_results, "results") if pending.new_results else None
        segments.append(SegmentEntry(**segment.model_dump(), sources=tuple(pending.new_sources), results=results))
        files = segments[-1].files
    for _ in range(_MAX_ATTEMPTS):
        after = base.number if base else 0
        lineage = base.lineage if base else ()
        if version := store.create(after, lineage, segments, list(pending.left_out), store.limits(base), note):
            return version
        # Another writer was first. If it only added segments, ours can join them without being indexed again.
        newest = store.newest()
        added_by_others = _compatible_additions(base, newest, pending) if newest else None
        if added_by_others is None:
            break
        base = newest
        segments += added_by_others
    for file in files:
        store.segments.join(file.name).remove()
    return None


def _compatible_additions(base: Version | None, newest: Version, pending: PendingVersion) -> list[SegmentEntry] | None:
    """The segments that others have added since `base`. None if they did more, or one conflicts with `pending`."""
    base_segments = base.segments if base else ()
    base_left_out = base.left_out if base else ()
    added = [entry for entry in newest.segments if entry not in base_segments]
    if len(newest.segments) != len(base_segments) + len(added) or newest.left_out != base_left_out:
        return None
    if any(source.id in pending.left_out for entry in added for source in entry.sources):
        return None
    for source, *_ in pending.added:
        if len(missing_shards(newest, source.id, source.shard_numbers)) < len(source.shard_numbers):
            return None
    return added
