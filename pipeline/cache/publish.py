"""Making the next version of a cache, and publishing it so that concurrent writers lose nothing."""

import mmap
import random
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..cluster.executor import TaskMap
from ..errors import RedraftError
from ..ngram import arrays
from ..ngram.passages import Passages
from ..ngram.static import Segment, encode_segment, padded, plan_ranges, sort_range
from ..storage.files import locate
from .fetch import check, local_copy, open_segment
from .material import SEGMENT_OVERHEAD, Material, is_too_old, lacking_shards, materials_in, newest_within
from .store import Store
from .versions import SegmentEntry, Source, StoredFile, Version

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
