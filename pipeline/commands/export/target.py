"""What an export's target is to be, by its name and the options: its format, a file or a folder, and compression."""

import bz2
import gzip
import lzma
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

from ...errors import JobError, listing
from ...storage.compression import zstd
from ...storage.files import Location, locate, spooled
from ...storage.formats import format_of, uncompressed

TABLES = ("jsonl", "csv", "parquet")
_FORMATS = (*TABLES, "files", "patch")
_UNSUPPORTED_SUFFIXES = (".json", ".tsv", ".xlsx", ".xls", ".zip", ".txt", ".md", ".html", ".docx", ".pdf")


def _gzip(file: IO[bytes], mode: str) -> gzip.GzipFile:
    """At the `gzip` program's level, and without the temporary file's name and time in the header."""
    return gzip.GzipFile("", mode, compresslevel=6, fileobj=file, mtime=0)


_COMPRESSORS: dict[str, Callable[..., Any]] = {
    ".gz": _gzip,
    ".gzip": _gzip,
    ".zst": zstd.open,
    ".zstd": zstd.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}


class Target(NamedTuple):
    place: Location
    format: str
    is_folder: bool
    compression: str = ""  # the suffix that names it

    @property
    def file(self) -> Location:
        """Where a table goes that is one file."""
        return self.place.join(f"data.{self.format}") if self.is_folder else self.place

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """What is written appears as `file` if the block ends without an error."""
        with spooled(self.file) as spool:
            if self.compression:
                with _COMPRESSORS[self.compression](spool, "wb") as stream:
                    yield stream
            else:
                yield spool


def choose_target(to: str, format: str | None, *, has_card: bool) -> Target:
    """A card belongs to a folder of tables, so with one, a name without a known ending is such a folder."""
    compression = to.removeprefix(uncompressed(to)).lower()
    named = _format_named(to)
    if format is None:
        if named is None and (compression or to == "-" or to.lower().endswith(_UNSUPPORTED_SUFFIXES)):
            raise JobError(
                f"Export writes a .jsonl, .csv, .parquet or .patch file, or a folder, not {to}. "
                "Rename it, or add --format."
            )
        format = named or ("parquet" if has_card else "files")
    if format not in _FORMATS:
        raise JobError(f"The format must be one of {listing(_FORMATS)}; got '{format}'.")
    if compression and format not in ("jsonl", "csv"):
        raise JobError(f"Only JSON Lines and CSV are compressed as named, not {format}. Leave out the {compression}.")
    if compression and compression not in _COMPRESSORS:
        raise JobError(f"Export can't write {compression}. End the name in .gz, .zst, .bz2 or .xz.")
    if format == "parquet" and named not in (None, "parquet"):
        raise JobError(f"{to} is no name for parquet. End it in .parquet for one file, or name a folder.")
    is_named = bool(named or compression) or to.lower().endswith(_UNSUPPORTED_SUFFIXES)
    is_folder_of_tables = format in TABLES and not is_named and (format == "parquet" or has_card or to.endswith("/"))
    return Target(locate(to), format, format == "files" or is_folder_of_tables, compression)


def _format_named(path: str) -> str | None:
    if uncompressed(path).lower().endswith((".patch", ".diff")):
        return "patch"
    format = format_of(path)
    return format if format in TABLES else None
