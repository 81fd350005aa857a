"""A cache version's file: its segments, their sources and the limits. The models' field names are a stored format."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from ..errors import JobError

FORMAT = 2
_READABLE = (1, 2)  # format 1 has no results


class UnusableCache(JobError):
    """A job warns and goes on without the cache; a cache command refuses."""


class NewerFormat(UnusableCache):
    """The file was written by a later release, so it must not be treated as damaged."""


class _Stored(BaseModel):
    model_config = ConfigDict(frozen=True)


class Source(_Stored):
    """The run or file that some consecutive passages and results of a segment came from."""

    id: str  # a run's id, or a hash of a file
    kind: Literal["run", "corpus", "import"]
    label: str  # the output folder or the file
    written_at: float
    shards: tuple[tuple[int, int], ...] = ((0, 1),)  # ranges of shard numbers, since a run may be added in parts
    passages: int = 0
    tokens: int = 0  # those that are indexed
    results: int = 0

    @property
    def shard_numbers(self) -> set[int]:
        return {shard for start, stop in self.shards for shard in range(start, stop)}


class StoredFile(_Stored):
    """A file in the segments' folder."""

    name: str = Field(pattern=r"^[0-9a-f]{32}\.\w+$")
    size: int
    sha256: str = Field(pattern=r"^[0-9a-f]{64}$")


class SegmentEntry(StoredFile):
    sources: tuple[Source, ...]  # in the order of their passages, and of their results
    results: StoredFile | None = None

    @property
    def files(self) -> list[StoredFile]:
        """The n-grams' file, and that of the results if there are any."""
        return [self, self.results] if self.results else [self]

    @property
    def total_size(self) -> int:
        return sum(file.size for file in self.files)


class Limits(_Stored):
    max_mb: float
    max_age_days: float | None

    @property
    def max_bytes(self) -> float:
        return self.max_mb * 2**20


class Version(_Stored):
    format: int = FORMAT
    number: int
    tokenizer: str
    created_at: float
    note: str
    segments: tuple[SegmentEntry, ...]
    limits: Limits
    left_out: tuple[str, ...]  # ids of sources that may not come back
    lineage: tuple[str, ...]  # the random ids of this version and its recent ancestors, newest first

    @classmethod
    def from_bytes(cls, data: bytes, url: str) -> Self:
        try:
            values = json.loads(data)
            if values["format"] not in _READABLE:
                raise NewerFormat(
                    f"{url} has format {values['format']}, and this Redraft reads format {FORMAT}. Upgrade Redraft."
                )
            if values.pop("sha256") != _checksum(values):
                raise ValueError
            return cls.model_validate(values)
        except (ValueError, KeyError, TypeError):
            raise damaged(url, "it is cut short or altered") from None

    def to_bytes(self) -> bytes:
        values = self.model_dump(mode="json")
        return json.dumps(values | {"sha256": _checksum(values)}, indent=1).encode()

    @property
    def sources(self) -> list[Source]:
        return [source for segment in self.segments for source in segment.sources]

    @property
    def size(self) -> int:
        return sum(segment.total_size for segment in self.segments)


@dataclass(frozen=True)
class PinnedVersion:
    """All that a worker needs to open a version."""

    folder: str
    version: Version


def damaged(url: str, how: str) -> UnusableCache:
    return UnusableCache(
        f"The cache file {url} is damaged: {how}. "
        "Go back to a whole version with `redraft cache rollback`, or start anew with another cache.domain."
    )


def as_ranges(numbers: Iterable[int]) -> tuple[tuple[int, int], ...]:
    """Consecutive numbers as (start, stop) pairs."""
    ranges: list[tuple[int, int]] = []
    for number in sorted(numbers):
        if ranges and ranges[-1][1] == number:
            ranges[-1] = (ranges[-1][0], number + 1)
        else:
            ranges.append((number, number + 1))
    return tuple(ranges)


def _checksum(values: dict[str, object]) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()
