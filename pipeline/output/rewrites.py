"""A part's rows, as far as it takes to make files of them."""

from typing import NamedTuple

import pyarrow as pa

from ..storage.records import TEXT_COLUMN
from .manifest import Manifest
from .parts import sources_of


class Rewrite(NamedTuple):
    file: str  # its name in the manifest
    row: int
    text: str | None
    status: str
    flags: list[str]
    source: str | None  # a document's text, if the output keeps it
    has_edits: bool  # whether the text was made by editing the source

    @property
    def is_whole(self) -> bool:
        """Whether the text stands for all of its source. Edits leave it whole even if the reply was cut off."""
        return (self.status == "ok" or self.has_edits) and "input_truncated" not in self.flags


def rewrites_in(part: pa.Table, manifest: Manifest) -> list[Rewrite]:
    column = manifest.settings[0].column
    kept = manifest.kept
    edits = f"{column}_edits"
    # In a table, a column of that name may hold anything, even text that isn't UTF-8.
    keeps_source = TEXT_COLUMN in kept.names and kept.field(TEXT_COLUMN).type == pa.string()
    is_minimal = edits in part.column_names and edits not in kept.names
    columns = zip(
        sources_of(part, column),
        part[column].to_pylist(),
        part[f"{column}_status"].to_pylist(),
        part[f"{column}_flags"].to_pylist(),
        part[TEXT_COLUMN].cast(pa.binary()).to_pylist() if keeps_source else [None] * len(part),
        part[edits].is_valid().to_pylist() if is_minimal else [False] * len(part),
        strict=True,
    )
    return [
        Rewrite(file, row, text, status, flags or [], source and source.decode(errors="replace"), has_edits)
        for (file, row), text, status, flags, source, has_edits in columns
    ]
