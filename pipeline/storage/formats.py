"""The formats of input files: which a name stands for, and how such a file is to be read."""

import codecs
import re
from typing import NamedTuple

from ..config.sections import Format, Input

_PARQUET = re.compile(r"\.(parquet|parq|pq)(\.(gzip|gz|snappy|zstd?|lz4|br|brotli))?$", re.IGNORECASE)
_COMPRESSED = re.compile(r"\.(gz|gzip|bz2|xz|zst|zstd|lz4)$", re.IGNORECASE)
_BY_SUFFIX: dict[str, Format] = {
    "jsonl": "jsonl",
    "ndjson": "jsonl",
    "csv": "csv",
    "tsv": "tsv",
    "xlsx": "xlsx",
    "xlsm": "xlsx",
    "txt": "text",
    "md": "text",
    "markdown": "text",
    "mdx": "text",
}
# The longer ones first: UTF-32's starts with UTF-16's.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}


class SheetLayout(NamedTuple):
    """Where a workbook's table is. What the job leaves open is found by the name of the documents' column."""

    sheet: str | None
    header_row: int | None
    text_column: str


class Dialect(NamedTuple):
    """How to read a file that isn't parquet."""

    format: Format
    encoding: str
    delimiter: str | None  # None to detect it from the header
    quoting: bool
    layout: SheetLayout | None = None  # only for a workbook

    @classmethod
    def of(cls, settings: Input, format: Format) -> "Dialect":
        header_row = None if settings.header_row == "auto" else settings.header_row
        layout = SheetLayout(settings.sheet, header_row, settings.text_column) if format == "xlsx" else None
        return cls(format, settings.encoding, settings.delimiter, settings.quoting, layout)

    @property
    def has_header(self) -> bool:
        return self.format in ("csv", "tsv")

    @property
    def header_advice(self) -> str:
        """A sentence for one whose column wasn't found."""
        if self.layout:
            return " If another row names the columns, give its number in input.header_row."
        return " Its first line must name the columns." if self.has_header else ""


class Malformed(Exception):
    """A file breaks its format. The message names the line and the fix."""


def format_of(name: str, *, named: bool = False) -> Format | None:
    """A plain `.json` file in a folder is usually metadata, so it counts as JSON Lines only if the job `named` it."""
    if _PARQUET.search(name):
        return "parquet"
    _, dot, suffix = uncompressed(name).lower().rpartition(".")
    if not dot:
        return None
    if suffix == "json" and (named or is_compressed_json(name)):
        return "jsonl"
    return _BY_SUFFIX.get(suffix)


def is_compressed_json(name: str) -> bool:
    """Corpora such as Dolma and C4 keep JSON Lines under such names."""
    return uncompressed(name) != name and uncompressed(name).lower().endswith(".json")


def encoding_of(start: bytes, named: str) -> tuple[bytes, str]:
    """The byte order mark that a file starts with, and its encoding. A mark overrules the one that the job `named`."""
    marked = ((mark, encoding) for mark, encoding in _BYTE_ORDER_MARKS.items() if start.startswith(mark))
    return next(marked, (b"", named.removesuffix("-sig")))


def uncompressed(name: str) -> str:
    return _COMPRESSED.sub("", name)
