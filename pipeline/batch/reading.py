"""A shard's rows, read by the worker that decodes them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from ..errors import RedraftError, brief
from ..storage.files import locate
from ..storage.parquet import RangeReader, read_footer
from ..storage.schemas import conform, values_at
from .manifest import PlannedFile
from .messages import Order


@dataclass(frozen=True)
class ShardRows:
    kept: pa.Table
    fields: list[dict[str, Any]]
    sources: list[tuple[str, int]]  # file name and row


class ShardReader:
    """Keeps its last file open, since the next shard mostly lies further on in it."""

    def __init__(self, kept: pa.Schema, fields: Sequence[str]) -> None:
        self._kept, self._fields = kept, fields
        # A dotted field may be a column itself, or lie within any column that its name starts with.
        starts = (".".join(name.split(".")[:end]) for name in fields for end in range(1, name.count(".") + 2))
        self._columns = list(dict.fromkeys([*kept.names, *starts]))
        self._open: tuple[str, RangeReader] | None = None

    def read(self, order: Order) -> ShardRows:
        kept, fields, sources = [], [], []
        for file, start, stop in order.spans:
            try:
                for batch in self._reader(file).read(start, stop):
                    kept.append(conform(batch, self._kept))
                    columns = [values_at(batch, name) for name in self._fields]
                    fields += [dict(zip(self._fields, values, strict=True)) for values in zip(*columns, strict=True)]
            except (OSError, pa.ArrowException) as error:
                raise RedraftError(f"Can't read rows {start} to {stop} of {file.url}: {brief(error)}") from error
            sources += [(file.name, row) for row in range(start, stop)]
        return ShardRows(pa.Table.from_batches(kept, self._kept), fields, sources)

    def _reader(self, file: PlannedFile) -> RangeReader:
        if self._open is None or self._open[0] != file.url:
            if self._open:
                self._open[1].close()
            location = locate(file.url)
            if location.fs.size(location.path) != file.size or read_footer(location, file.size).digest != file.digest:
                raise OSError("the file has changed since the run was planned")
            self._open = file.url, RangeReader(location, self._columns)
        return self._open[1]
