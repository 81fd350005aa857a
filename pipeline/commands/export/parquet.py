"""A run's rows as one parquet file, or as a folder of parts of an even size."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, count
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from ...output.folder import part_name
from ...storage.files import Location, spooled

PARTS_GLOB = "part-*.parquet"
_PART = re.compile(r"part-\d{8}\.parquet")
_PART_BYTES = 128 << 20  # on disk
# A row group is gathered in memory, where even a table of one row takes some kilobytes.
_GROUP_BYTES = 16 << 20
_GROUP_TABLES = 512


def write_parquet(parts: Iterable[pa.Table], schema: pa.Schema, file: IO[bytes]) -> None:
    with _writer(file, schema) as writer:
        for group in _row_groups(parts):
            writer.write_table(group)


def write_parquet_folder(parts: Iterable[pa.Table], schema: pa.Schema, folder: Location) -> None:
    """Without rows there is still one part, so that readers find the columns."""
    earlier = set(parts_in(folder))
    groups = _row_groups(parts)
    first = next(groups, schema.empty_table())
    for number in count():
        with spooled(folder.join(part_name(number))) as file, _writer(file, schema) as writer:
            for group in chain([first], groups):
                writer.write_table(group)
                if file.tell() >= _PART_BYTES:
                    break
        earlier.discard(part_name(number))
        if (first := next(groups, None)) is None:
            break
    for name in earlier:  # of a larger export, whose rows would otherwise be read with these
        folder.join(name).remove()


def parts_in(folder: Location) -> list[str]:
    return list(filter(_PART.fullmatch, folder.names()))


def _writer(file: IO[bytes], schema: pa.Schema) -> pq.ParquetWriter:
    # Version 1 pages are the ones that every reader knows.
    return pq.ParquetWriter(file, schema, compression="zstd", data_page_version="1.0")


def _row_groups(parts: Iterable[pa.Table]) -> Iterator[pa.Table]:
    group: list[pa.Table] = []
    size = 0
    for part in filter(len, parts):
        group.append(part)
        size += part.get_total_buffer_size()
        if size >= _GROUP_BYTES or len(group) == _GROUP_TABLES:
            yield pa.concat_tables(group)
            group = []
            size = 0
    if group:
        yield pa.concat_tables(group)
