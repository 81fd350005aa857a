"""The shard plan: matching it to today's input, and cutting new shards. Shards that exist never change."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..config.job import Job
from ..errors import JobError, listing
from ..storage.parquet import TAIL_BYTES
from .columns import require_fit
from .manifest import Manifest, PlannedFile, Span
from .survey import InputFile

# A few minutes of work for one worker: at most this many rows, and about this many bytes of text.
_CPU_SHARD = (256, 128 << 10)
_GPU_SHARD = (16384, 4 << 20)
_SHARDS_FOR_EACH_WORKER = 4
_FEWEST_ROWS = 8


@dataclass(frozen=True)
class Extension:
    """The files of a plan as they now are, and the rows that it doesn't cover yet."""

    files: tuple[PlannedFile, ...]
    spans: tuple[Span, ...]
    text_bytes: float

    @property
    def rows(self) -> int:
        return sum(span.stop - span.start for span in self.spans)


def match_input(job: Job, stored: Manifest | None, found: Sequence[InputFile]) -> Extension:
    planned = stored.files if stored else ()
    known, new = _pair(planned, found)
    if stored and new:
        if job.input.on_new == "refuse":
            raise JobError(
                f"The input has new files since this run was planned: {listing((file.name for file in new), 5)}. "
                "Set input.on_new to add or ignore."
            )
        new = new if job.input.on_new == "add" else []
        for file in new:
            if file.rows:
                require_fit(file, stored.kept, keeps_all=job.output.keep_columns == "all")

    done = sum(file.planned_rows for file in planned)
    if job.input.limit is not None and job.input.limit < done:
        raise JobError(
            f"input.limit is {job.input.limit}, but this run already covers {done} rows. "
            "A limit can only be raised; use another output folder or --restart."
        )
    files, spans, text_bytes, names = [], [], 0.0, {file.name for file in planned}
    for index, file in enumerate([*known, *new]):
        earlier = planned[index] if index < len(planned) else None
        name = earlier.name if earlier else file.url if file.name in names else file.name
        start = earlier.planned_rows if earlier else 0
        stop = file.rows if job.input.limit is None else min(file.rows, start + job.input.limit - done)
        if stop > start:
            spans.append(Span(index, start, stop))
            done += stop - start
            text_bytes += file.text_bytes * (stop - start) / file.rows
        files.append(
            PlannedFile(
                name=name,
                url=file.url,
                rows=file.rows,
                planned_rows=stop,
                size=file.size,
                stamp=file.stamp,
                digest=file.digest,
                partitions=earlier.partitions if earlier and start else file.partitions,
                source=file.source,
                staged=earlier.staged if earlier and earlier.digest == file.digest else None,
            )
        )
    return Extension(tuple(files), tuple(spans), text_bytes)


def auto_shard_rows(extension: Extension, workers: int, *, on_gpus: bool) -> int:
    most_rows, most_bytes = _GPU_SHARD if on_gpus else _CPU_SHARD
    by_size = most_bytes * extension.rows / max(1.0, extension.text_bytes)
    spread = max(extension.rows / (_SHARDS_FOR_EACH_WORKER * workers), min(_FEWEST_ROWS, extension.rows / workers))
    return max(1, math.ceil(min(most_rows, by_size, spread)))


def cut_shards(spans: Sequence[Span], shard_rows: int) -> Iterator[tuple[Span, ...]]:
    shard: list[Span] = []
    room = shard_rows
    for file, start, stop in spans:
        while start < stop:
            count = min(room, stop - start)
            shard.append(Span(file, start, start + count))
            start, room = start + count, room - count
            if not room:
                yield tuple(shard)
                shard, room = [], shard_rows
    if shard:
        yield tuple(shard)


def _pair(planned: Sequence[PlannedFile], found: Sequence[InputFile]) -> tuple[list[InputFile], list[InputFile]]:
    """Today's file for each planned one, by its place or, if the input has moved, by its name; and the new files."""
    unclaimed = {file.url: file for file in found}
    in_place = [unclaimed.pop(file.url, None) for file in planned]
    by_name = {file.name: file.url for file in unclaimed.values()}
    known, faults = [], []
    for file, now in zip(planned, in_place, strict=True):
        now = now or unclaimed.pop(by_name.get(file.name, ""), None)
        if now is None:
            faults.append(f"{file.url} is no longer part of it")
        elif file.planned_rows and _changed(file, now):
            faults.append(f"{now.url} has changed")
        elif file.planned_rows and file.source and now.source and file.source.dialect != now.source.dialect:
            faults.append(f"{now.url} was read with another input.format, encoding, delimiter or quoting")
        else:
            known.append(now)
    if faults:
        raise JobError(
            f"The output folder belongs to a job with other input: {listing(faults, 5)}.\n"
            "Restore the input, choose another output folder, or discard the earlier results with --restart."
        )
    return known, list(unclaimed.values())


def _changed(file: PlannedFile, now: InputFile) -> bool:
    # The digest covers only the end of a large parquet file, so only the stamp shows an edit that keeps its size.
    is_covered = now.source is not None or now.size <= TAIL_BYTES
    return (file.size, file.digest) != (now.size, now.digest) or (not is_covered and file.stamp != now.stamp)
