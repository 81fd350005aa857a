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
from ..ngram.segment import Segment, encode_segment, padded, plan_ranges, sort_range, stored_bytes
from ..storage.files import locate
from .fetch import check_segments, local_copy, open_segment
from .store import Store
from .versions import Limits, SegmentEntry, Source, StoredFile, Version

MAX_SEGMENTS = 6  # every lookup searches each segment
COMPACTED_FRACTION = 0.9  # of the size limit; the rest is left for the jobs that follow a compaction
POSITIONS_PER_TASK = 4_000_000  # about a second of sorting; a task's result passes through Ray's small object store
_SEGMENT_OVERHEAD = 1536  # the most bytes that the header, borders and alignment take
_MAX_ATTEMPTS = 50


class SourcePassages(NamedTuple):
    """The passages that one run or file contributes to a cache."""

    source: Source
    passages: Passages

    @classmethod
    def of(cls, source: Source, passages: Passages) -> Self:
        """Fills in the source's counts of passages and tokens."""
        counts = {"passages": len(passages.sizes), "tokens": _indexed_tokens(passages)}
        return cls(source.model_copy(update=counts), passages)

    @property
    def size(self) -> float:
        """Its bytes in a segment."""
        return float(stored_bytes(self.passages).sum())


@dataclass(frozen=True)
class Change:
    """What a writer wants the next version to differ in."""

    note: str
    additions: Callable[[Version | None], list[SourcePassages]]  # what a version lacks; called again after a lost race
    compact: bool = False  # merge all segments into one
    leave_out: frozenset[str] = frozenset()  # ids of sources to remove for good


@dataclass(frozen=True)
class PendingVersion:
    """A version that isn't stored yet: the segments of `base` that stay, and at most one new segment."""

    base: Version | None
    kept: list[SegmentEntry]
    new_segment: bytearray | None
    new_sources: list[Source]  # of the new segment
    added: list[SourcePassages]  # what the change brought, before any eviction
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


def split_by_source(entry: SegmentEntry, segment: Segment) -> list[SourcePassages]:
    tokens, *by_passage = segment.passages
    starts = segment.passages.starts
    parts = []
    first = 0
    for source in entry.sources:
        end = first + source.passages
        passages = Passages(tokens[starts[first] : starts[end]], *(array[first:end] for array in by_passage))
        parts.append(SourcePassages(source, passages))
        first = end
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
    size = sum(entry.size for entry in entries) + sum(part.size + _SEGMENT_OVERHEAD for part in added)
    if size > max_bytes or (change.compact and (len(entries) > 1 or added)):
        kept = []
        max_bytes *= COMPACTED_FRACTION
    else:
        kept = [entry for entry in entries if all(map(survives, entry.sources))]
        if len(kept) >= MAX_SEGMENTS:
            kept = sorted(kept, key=lambda entry: -entry.size)[: MAX_SEGMENTS // 3]

    parts: list[SourcePassages] = []
    for entry in entries:
        if entry not in kept:
            segment = open_segment(store.segments.url, entry, store.tokenizer)
            parts += [part for part in split_by_source(entry, segment) if survives(part.source)]
    parts += [part for part in added if is_allowed(part.source)]
    parts = _evict_oldest(parts, max_bytes)
    new_segment = _index(store, Passages.join([part.passages for part in parts]), task_map) if parts else None
    return PendingVersion(base, kept, new_segment, [part.source for part in parts], added, left_out)


def _evict_oldest(parts: Sequence[SourcePassages], max_bytes: float) -> list[SourcePassages]:
    """The newest parts that fit in one segment, oldest first. The oldest of them may keep only its last passages."""
    oldest_first = sorted(parts, key=lambda part: part.source.written_at)
    free_bytes = max_bytes - _SEGMENT_OVERHEAD
    kept = []
    for part in reversed(oldest_first):
        if part.size > free_bytes:
            bytes_from_end = np.cumsum(stored_bytes(part.passages)[::-1])
            fitting = int(np.searchsorted(bytes_from_end, free_bytes, side="right"))
            if fitting:
                end = len(part.passages.sizes)
                kept.append(SourcePassages.of(part.source, part.passages.cut(end - fitting, end)))
            break
        kept.append(part)
        free_bytes -= part.size
    return kept[::-1]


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
    file = None
    if pending.new_segment is not None:
        file = store.put(pending.new_segment, "segment")
        segments.append(SegmentEntry(**file.model_dump(), sources=tuple(pending.new_sources)))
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
    if file:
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
    for source, _ in pending.added:
        if len(missing_shards(newest, source.id, source.shard_numbers)) < len(source.shard_numbers):
            return None
    return added
