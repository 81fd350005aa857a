"""Which files a path, a folder or a glob names."""

import glob
import logging
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote

from ..errors import listing
from .files import Location, locate, stamp_of

log = logging.getLogger(__name__)

# What Spark, Delta and Redraft write beside data. These are skipped without a warning.
_KNOWN_SIDE_FILES = re.compile(
    r"_(SUCCESS|metadata|common_metadata|redraft|temporary|delta_log|spark_metadata|started_.*|committed_.*)"
)


class Listed(NamedTuple):
    """A file that `list_files` has found."""

    location: Location
    name: str  # relative to the folder, or to the fixed part of the glob
    size: int
    stamp: str  # changes when the file is written again
    named: bool  # typed or matched itself, rather than found in a folder


def list_files(url: str) -> list[Listed]:
    """Names that start with `_` or `.` are side files, and left out unless typed. Raises FileNotFoundError."""
    location = locate(url)
    return location.with_short_retries(lambda: _files_at(location, url))


def partitions_of(name: str) -> dict[str, str | None]:
    """The columns that Hive folders such as `year=2024/` stand for. Values stay text: `007` is not 7."""
    partitions = {}
    for folder in name.split("/")[:-1]:
        key, equals, value = folder.partition("=")
        if key and equals:
            partitions[unquote(key)] = None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
    return partitions


def _files_at(location: Location, url: str) -> list[Listed]:
    kind = location.kind()
    if kind == "file" or (kind not in (None, "directory") and location.fs.isfile(location.path)):  # or a link to one
        return [_listed(location, location.path.rpartition("/")[2], location.info(), named=True)]
    if kind == "directory" or location.fs.isdir(location.path):
        return list(_walk(location, location))
    return _glob(location, url)


def _glob(location: Location, url: str) -> list[Listed]:
    root = location.path
    while glob.has_magic(root) and not location.fs.isdir(root):
        root = root.rpartition("/")[0]
    if root == location.path:
        raise FileNotFoundError(url)
    matches = location.fs.glob(glob.escape(root) + location.path[len(root) :], detail=True)
    if not matches:
        raise FileNotFoundError(url)
    found: dict[str, Listed] = {}
    for path, info in matches.items():
        match = location.at(path)
        name = path[len(root) :].lstrip("/")
        if _is_side_file(name):
            continue
        if info["type"] != "file" and location.fs.isdir(path):
            found |= {file.name: file for file in _walk(match, location.at(root)) if file.name not in found}
        else:
            found[name] = _listed(match, name, info, named=True)
    return list(found.values())


def _walk(folder: Location, root: Location) -> Iterator[Listed]:
    skipped: set[str] = set()
    entries = _local_entries(folder, skipped) if folder.is_local else folder.fs.find(folder.path, detail=True).items()
    for path, info in entries:
        name = path[len(root.path) :].lstrip("/")
        if name and not path.endswith("/") and not _is_side_file(name):
            yield _listed(folder.at(path), name, info, named=False)
        elif side_names := [part for part in name.split("/") if _is_side_file(part)]:
            skipped.add(side_names[0])
    if "_delta_log" in skipped:
        log.warning(
            f"{folder.url} holds a Delta table, whose log isn't read: its files may have rows that were deleted or "
            "replaced. If so, write the table out as plain parquet first."
        )
    if unexpected := sorted(name for name in skipped if name.startswith("_") and not _KNOWN_SIDE_FILES.fullmatch(name)):
        log.warning(
            f"Left out {listing(unexpected, 5)} in {folder.url}. To read a name that starts with _, type its path."
        )


def _local_entries(folder: Location, skipped: set[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Unlike fsspec's `find`, this follows linked folders and raises for one that it can't read."""

    def fail(error: OSError) -> None:
        raise error

    visited = set()
    for parent, folders, files in os.walk(folder.path, onerror=fail, followlinks=True):
        real = os.path.realpath(parent)
        if real in visited:
            folders.clear()
            continue
        visited.add(real)
        skipped.update(filter(_is_side_file, [*folders, *files]))
        folders[:] = sorted(name for name in folders if not _is_side_file(name))
        for name in files:
            if not _is_side_file(name):
                path = os.path.join(parent, name)
                yield path, folder.fs.info(path)


def _is_side_file(name: str) -> bool:
    # Spark's rule: `_key=value` is a partition.
    return any(part.startswith(".") or (part.startswith("_") and "=" not in part) for part in name.split("/"))


def _listed(location: Location, name: str, info: dict[str, Any], *, named: bool) -> Listed:
    return Listed(location, name, info["size"], stamp_of(info), named)
