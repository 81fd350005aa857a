"""Making the next version of a cache, and publishing it so that concurrent writers lose nothing."""

import mmap
import random
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..cluster.executor import TaskMap
from ..errors import RedraftError
from ..ngram import arrays
from ..ngram.passages import Passages
from ..ngram.segment import Segment, encode_segment, padded, plan_ranges, sort_range, stored_bytes
from ..storage.files import locate
from .fetch import check, local_copy, open_segment
from .store import Store
from .versions import Limits, SegmentEntry, Source, StoredFile, Version

SEGMENT_OVERHEAD = 1536  # the header, borders and alignment, at most


class Material(NamedTuple):
    source: Source
    passages: Passages

    @property
    def size(self) -> float:
        return float(stored_bytes(self.passages).sum())


def material_of(source: Source, passages: Passages) -> Material:
    counts = {"passages": len(passages.sizes), "tokens": int((passages.sizes - passages.leads).sum())}
    return Material(source.model_copy(update=counts), passages)


def materials_in(entry: SegmentEntry, segment: Segment) -> list[Material]:
    tokens, *by_passage = segment.passages
    materials, first, starts = [], 0, segment.passages.starts
    for source in entry.sources:
        end = first + source.passages
        passages = Passages(tokens[starts[first] : starts[end]], *(array[first:end] for array in by_passage))
        materials.append(Material(source, passages))
        first = end
    return materials


def lacking_shards(version: Version | None, source_id: str, shards: Iterable[int]) -> list[int]:
    """Those that the cache doesn't count yet, and may."""
    if version and source_id in version.left_out:
        return []
    own = [source for source in version.sources if source.id == source_id] if version else []
    return sorted(set(shards).difference(*(source.shard_numbers for source in own)))


def is_too_old(source: Source, limits: Limits) -> bool:
    return limits.max_age_days is not None and time.time() - source.written_at > limits.max_age_days * 86400


def newest_within(materials: Sequence[Material], most_bytes: float) -> list[Material]:
    """The oldest go first; one source may keep only its last passages. Returns them oldest first."""
    kept, room = [], most_bytes - SEGMENT_OVERHEAD
    for material in reversed(sorted(materials, key=lambda material: material.source.written_at)):  # noqa: C413
        passages = material.passages
        if material.size > room:
            count = int(np.searchsorted(np.cumsum(stored_bytes(passages)[::-1]), room, side="right"))
            if count:
                kept.append(
                    material_of(material.source, passages.cut(len(passages.sizes) - count, len(passages.sizes)))
                )
            break
        kept.append(material)
        room -= material.size
    return kept[::-1]


PLACES_A_TASK = 4_000_000  # about a second of sorting; a task's result passes through Ray's small object store


def index(store: Store, passages: Passages, task_map: TaskMap) -> bytearray:
    places = int((passages.sizes - passages.leads).sum())
    if places <= PLACES_A_TASK:
        return encode_segment(store.tokenizer, passages)
    tokens = padded(passages)
    ranges = plan_ranges(tokens, passages, -(-places // PLACES_A_TASK))
    # Tasks read the tokens from the store, once for each machine.
    staged = store.put(arrays.encode({"tokens": tokens, "sizes": passages.sizes, "leads": passages.leads}), "staged")
    del tokens
    order, filled = np.empty(places, np.uint32), 0
    try:
        for part in task_map(_sort, [(store.segments.url, staged, low, high) for low, high in ranges]):
            order[filled : filled + len(part)] = part
            filled += len(part)
    finally:
        store.segments.join(staged.name).remove()
    return encode_segment(store.tokenizer, passages, order)


def _sort(folder: str, staged: StoredFile, low: int, high: int) -> np.ndarray:
    with local_copy(locate(folder).join(staged.name), staged) as path, path.open("rb") as file:
        _, parts = arrays.decode(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    return sort_range(parts["tokens"], parts["sizes"], parts["leads"], low, high)


MOST_SEGMENTS = 6  # each costs every lookup a search
FULL = 0.9  # a compaction leaves the rest of the size limit to the jobs that follow
_MOST_ATTEMPTS = 50


@dataclass(frozen=True)
class Change:
    note: str
    gather: Callable[[Version | None], list[Material]]  # what a version lacks; asked again after a lost race
    compact: bool = False
    leave_out: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Draft:
    """A version that isn't stored yet: segments that stay, and at most one new one."""

    base: Version | None
    kept: list[SegmentEntry]
    data: bytearray | None
    sources: list[Source]  # of the new segment
    added: list[Material]  # whole, before any eviction
    left_out: set[str]


def publish(
    store: Store, change: Change, task_map: TaskMap, approve: Callable[[Draft], bool] = lambda _: True
) -> Version | None:
    """Returns the new version, or None if `approve` turned it down."""
    for attempt in range(_MOST_ATTEMPTS):
        base = store.newest()
        with store.holding(base.number if base else None):
            if base and store.read(base.number) is None:  # pruned before the pin was there
                continue
            draft = _draft(store, base, change, task_map)
            if not approve(draft):
                return None
            if version := _commit(store, draft, change.note):
                return version
        time.sleep(random.uniform(0, 0.05 * attempt))
    raise RedraftError(f"Others published to {store.root.url} first, {_MOST_ATTEMPTS} times. Try again.")


def segments_of(store: Store, draft: Draft) -> list[Segment]:
    kept = [open_segment(store.segments.url, entry, store.tokenizer) for entry in draft.kept]
    return kept if draft.data is None else [*kept, Segment.decode(draft.data)]


def _draft(store: Store, base: Version | None, change: Change, task_map: TaskMap) -> Draft:
    if base:
        check(store.pinned(base))
    entries, limits = list(base.segments if base else ()), store.limits(base)
    limit = limits.most_bytes
    left_out = {*(base.left_out if base else ()), *change.leave_out}
    added = [material for material in change.gather(base) if material.source.id not in left_out]
    replaced = {material.source.label for material in added if material.source.kind != "run"}  # files that changed

    def stays(source: Source) -> bool:
        return source.id not in left_out and not is_too_old(source, limits)

    def is_current(source: Source) -> bool:
        return stays(source) and (source.kind == "run" or source.label not in replaced)

    size = sum(entry.size for entry in entries) + sum(material.size + SEGMENT_OVERHEAD for material in added)
    if size > limit or (change.compact and (len(entries) > 1 or added)):
        kept, limit = [], limit * FULL
    else:
        kept = [entry for entry in entries if all(map(is_current, entry.sources))]
        if len(kept) >= MOST_SEGMENTS:
            kept = sorted(kept, key=lambda entry: -entry.size)[: MOST_SEGMENTS // 3]
    merged = [entry for entry in entries if entry not in kept]
    opened = [materials_in(entry, open_segment(store.segments.url, entry, store.tokenizer)) for entry in merged]
    old = [material for materials in opened for material in materials if is_current(material.source)]
    chosen = newest_within([*old, *(material for material in added if stays(material.source))], limit)
    data = index(store, Passages.join([material.passages for material in chosen]), task_map) if chosen else None
    return Draft(base, kept, data, [material.source for material in chosen], added, left_out)


def _commit(store: Store, draft: Draft, note: str) -> Version | None:
    """None if the draft must be made again, on a newer version."""
    base, segments = draft.base, list(draft.kept)
    file = None if draft.data is None else store.put(draft.data, "segment")
    if file:
        segments.append(SegmentEntry(**file.model_dump(), sources=tuple(draft.sources)))
    for _ in range(_MOST_ATTEMPTS):
        after, lineage = (base.number, base.lineage) if base else (0, ())
        if version := store.create(after, lineage, segments, list(draft.left_out), store.limits(base), note):
            return version
        newest = store.newest()
        extra = _merely_added(base, newest, draft) if newest else None
        if extra is None:
            break
        base, segments = newest, [*segments, *extra]
    if file:
        store.segments.join(file.name).remove()
    return None


def _merely_added(base: Version | None, newest: Version, draft: Draft) -> list[SegmentEntry] | None:
    """The segments that others have added since `base`, if that is all they did and none clashes with the draft."""
    before, left_out = (base.segments, base.left_out) if base else ((), ())
    extra = [entry for entry in newest.segments if entry not in before]
    if len(newest.segments) != len(before) + len(extra) or newest.left_out != left_out:
        return None
    if any(source.id in draft.left_out for entry in extra for source in entry.sources):
        return None
    for source, _ in draft.added:
        if len(lacking_shards(newest, source.id, source.shard_numbers)) < len(source.shard_numbers):
            return None
    return extra
