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
    is_minimal: bool  # whether the text was made by editing the source

    @property
    def is_whole(self) -> bool:
        """Whether the text stands for all of its source. Where a reply was cut off, the source may have been kept."""
        has_no_gap = self.status == "ok" or self.is_minimal or "source_kept" in self.flags
        return has_no_gap and "input_truncated" not in self.flags


def rewrites_in(part: pa.Table, manifest: Manifest) -> list[Rewrite]:
    column = manifest.settings[0].column
    kept = manifest.kept
    # In a table, a column of that name may hold anything, even text that isn't UTF-8.
    keeps_source = TEXT_COLUMN in kept.names and kept.field(TEXT_COLUMN).type == pa.string()
    is_minimal = manifest.settings[0].decisive["editing.minimal"]
    columns = zip(
        sources_of(part, column),
        part[column].to_pylist(),
        part[f"{column}_status"].to_pylist(),
        part[f"{column}_flags"].to_pylist(),
        part[TEXT_COLUMN].cast(pa.binary()).to_pylist() if keeps_source else [None] * len(part),
        strict=True,
    )
    return [
        Rewrite(file, row, text, status, flags or [], source and source.decode(errors="replace"), is_minimal)
        for (file, row), text, status, flags, source in columns
    ]
