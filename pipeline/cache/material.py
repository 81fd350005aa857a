"""What a cache is made of, and which of it stays within the limits."""

import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ..ngram.passages import Passages
from ..ngram.static import Segment, stored_bytes
from .versions import Limits, SegmentEntry, Source, Version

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
