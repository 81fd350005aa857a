"""The formats of input files: which a name stands for, and how such a file is to be read."""

import re
from typing import NamedTuple

from ..config.sections import Format

_PARQUET = re.compile(r"\.(parquet|parq|pq)(\.(gzip|gz|snappy|zstd?|lz4|br|brotli))?$", re.IGNORECASE)
_COMPRESSED = re.compile(r"\.(gz|gzip|bz2|xz|zst|zstd|lz4)$", re.IGNORECASE)
_BY_SUFFIX: dict[str, Format] = {
    "jsonl": "jsonl",
    "ndjson": "jsonl",
    "csv": "csv",
    "tsv": "tsv",
    "txt": "text",
    "md": "text",
    "markdown": "text",
}


class Dialect(NamedTuple):
    """How to read a file that isn't parquet."""

    format: Format
    encoding: str
    delimiter: str | None  # None to detect it from the header
    quoting: bool

    @property
    def has_header(self) -> bool:
        return self.format in ("csv", "tsv")


class Malformed(Exception):
    """A file breaks its format. The message names the line and the fix."""


def format_of(name: str, *, named: bool = False) -> Format | None:
    """A `.json` file in a folder is usually metadata, so it counts as JSON Lines only if the job `named` it."""
    if _PARQUET.search(name):
        return "parquet"
    _, dot, suffix = uncompressed(name).lower().rpartition(".")
    if not dot:
        return None
    if named and suffix == "json":
        return "jsonl"
    return _BY_SUFFIX.get(suffix)


def uncompressed(name: str) -> str:
    return _COMPRESSED.sub("", name)
