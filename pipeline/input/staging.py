"""Parquet copies of the input in other formats, which a worker on any node can read from any row."""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from itertools import chain, groupby

import pyarrow as pa
import pyarrow.parquet as pq

from ..errors import JobError, RedraftError, counted, wrap_errors
from ..output.manifest import PlannedFile, Staged
from ..storage.files import Location, locate, map_in_threads, spooled
from ..storage.sources import BATCH_BYTES, staged_schema
from .reader import source_batches

log = logging.getLogger(__name__)

_PACK_BYTES = 64 << 20  # of source files; a larger file has a pack to itself
_SMALL_BYTES = 64 << 10
_SMALL_FILES_AT_ONCE = 64


def with_packs(files: Sequence[PlannedFile], needed: Collection[int], folder: Location) -> tuple[PlannedFile, ...]:
    """`files` with their places in the packs of `folder`. Those `needed` get one in a new pack if they have none."""
    present = set(_names(folder)) if any(file.staged for file in files) else set()
    places: dict[int, Staged] = {}
    waiting: dict[str, list[int]] = defaultdict(list)  # a pack has one schema
    for at, file in enumerate(files):
        if file.staged and file.staged.name in present and file.staged.rows >= file.planned_rows:
            places[at] = file.staged._replace(url=folder.join(file.staged.name).url)  # the output may have moved
        elif file.source and at in needed:
            waiting[file.source.columns].append(at)
    for members in (pack for alike in waiting.values() for pack in _packs(alike, files)):
        contents = repr([(files[at].digest, files[at].planned_rows, files[at].source) for at in members])
        url = folder.join(f"{hashlib.sha256(contents.encode()).hexdigest()[:32]}.staged").url
        first = 0
        for at in members:
            places[at] = Staged(url, first, files[at].planned_rows)
            first += files[at].planned_rows
    return tuple(
        file.model_copy(update={"staged": places.get(at)}) if file.source else file for at, file in enumerate(files)
    )


def stage_input(files: Sequence[PlannedFile], folder: Location) -> None:
    """Write the packs that are missing, and remove those that hold none of `files`."""
    packs: dict[str, dict[int, PlannedFile]] = defaultdict(dict)
    for file in files:
        if file.staged:
            packs[file.staged.name][file.staged.first] = file  # equal packs have one name
    present = set(_names(folder))
    missing = {name: members for name, members in packs.items() if name not in present}
    if missing:
        log.info(f"Staging {counted(sum(map(len, missing.values())), 'input file')} as parquet.")
    with wrap_errors(RedraftError, f"stage the input in {folder.url}"):
        for name in present - packs.keys():
            folder.join(name).remove()
        for members in missing.values():
            _write_pack([members[first] for first in sorted(members)])


def _names(folder: Location) -> list[str]:
    with wrap_errors(JobError, f"list {folder.url}"):
        return folder.names()


def _packs(members: Sequence[int], files: Sequence[PlannedFile]) -> Iterator[list[int]]:
    pack: list[int] = []
    size = 0
    for at in members:
        if pack and size + files[at].size > _PACK_BYTES:
            yield pack
            pack, size = [], 0
        pack.append(at)
        size += files[at].size
    yield pack


def _write_pack(members: Sequence[PlannedFile]) -> None:
    source, staged = members[0].source, members[0].staged
    assert source and staged
    schema = staged_schema(source.schema)
    with (
        spooled(locate(staged.url)) as spool,
        pq.ParquetWriter(spool, schema, compression="zstd", use_dictionary=False, write_statistics=False) as writer,
    ):
        group, size = [], 0
        for batch in _batches(members):
            group.append(batch)
            size += batch.nbytes + 1024  # a batch of one short document costs more than its text
            if size >= BATCH_BYTES:
                writer.write_table(pa.Table.from_batches(group))
                group, size = [], 0
        writer.write_table(pa.Table.from_batches(group, schema))


def _batches(members: Sequence[PlannedFile]) -> Iterator[pa.RecordBatch]:
    """Small files are fetched several at a time, since each is a request to an object store."""
    for is_small, files in groupby(members, lambda file: bool(file.source and file.source.characters < _SMALL_BYTES)):
        readers = map(_planned_batches, files)
        if is_small:
            yield from chain.from_iterable(map_in_threads(list, readers, at_once=_SMALL_FILES_AT_ONCE))
        else:
            yield from chain.from_iterable(readers)


def _planned_batches(file: PlannedFile) -> Iterator[pa.RecordBatch]:
    left = file.planned_rows
    with wrap_errors(RedraftError, f"read {file.url}"), closing(source_batches(file)) as batches:
        for batch in batches:
            yield batch.slice(0, left)
            left -= len(batch)
            if left <= 0:
                return
        raise RedraftError(f"{file.url} has lost rows since the run was planned. Run the job again.")
