"""A part's rows, as far as it takes to make files of them."""

from typing import NamedTuple, Self

import pyarrow as pa

from ..storage.records import TEXT_COLUMN
from .manifest import Manifest
from .parts import identities_of

Choice = tuple[str, int]  # one of a row's rewrites: a variant's name, and a sample


class Rewrite(NamedTuple):
    file: str  # its name in the manifest
    row: int
    choices: tuple[Choice, ...]  # one for each step that led to it
    text: str | None
    status: str
    flags: list[str]
    source: str | None  # a document's text, if the output keeps it
    gap: str | None  # why the text stands for only a part of its source

    def after(self, earlier: Self) -> Self:
        """This rewrite of an `earlier` step's row, as a rewrite of that row's source."""
        was_skipped = self.status == "empty_input" and earlier.status != "ok"
        return earlier._replace(
            choices=earlier.choices + self.choices,
            text=self.text,
            status=earlier.status if was_skipped else self.status,
            flags=list(dict.fromkeys([*earlier.flags, *self.flags])),
            gap=earlier.gap or self.gap,
        )


def rewrite_columns(manifest: Manifest) -> list[str]:
    """Those that `rewrites_in` reads."""
    settings, kept = manifest.settings[0], manifest.kept
    suffixes = ["", "_source", "_status", "_flags", *(["_prompt", "_sample"] if settings.has_several_rewrites else [])]
    # In a table, a column of that name may hold anything, even text that isn't UTF-8.
    keeps_source = TEXT_COLUMN in kept.names and kept.field(TEXT_COLUMN).type == pa.string()
    return [settings.column + suffix for suffix in suffixes] + ([TEXT_COLUMN] if keeps_source else [])


def rewrites_in(part: pa.Table, manifest: Manifest) -> list[Rewrite]:
    settings = manifest.settings[0]
    column = settings.column
    keeps_source = column != TEXT_COLUMN and TEXT_COLUMN in rewrite_columns(manifest)
    columns = zip(
        identities_of(part, column, several=settings.has_several_rewrites),
        part[column].to_pylist(),
        part[f"{column}_status"].to_pylist(),
        [flags or [] for flags in part[f"{column}_flags"].to_pylist()],
        part[TEXT_COLUMN].cast(pa.binary()).to_pylist() if keeps_source else [None] * len(part),
        strict=True,
    )
    return [
        Rewrite(
            file,
            row,
            ((variant, sample),),
            text,
            status,
            flags,
            None if source is None else source.decode(errors="replace"),
            _gap(status, flags, is_minimal=settings.decisive["editing.minimal"]),
        )
        for (file, row, variant, sample), text, status, flags, source in columns
    ]


def _gap(status: str, flags: list[str], *, is_minimal: bool) -> str | None:
    """A reply that was cut off loses no text if only its edits were taken, or if its piece kept the source."""
    if status != "ok" and not is_minimal and "source_kept" not in flags:
        return status
    return "input_truncated" if "input_truncated" in flags else None
