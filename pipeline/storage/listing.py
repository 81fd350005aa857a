"""Which files a path, a folder or a glob names."""

import glob
import logging
import os
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple
from urllib.parse import unquote

from ..errors import listing
from .files import Location, locate, stamp_of

log = logging.getLogger(__name__)

_MARKERS = re.compile(
    r"_(SUCCESS|metadata|common_metadata|redraft|temporary|delta_log|spark_metadata|started_.*|committed_.*)"
)


class Listed(NamedTuple):
    location: Location
    name: str  # relative to the folder, or to the fixed part of the glob
    size: int
    stamp: str  # changes when the file is written again
    named: bool  # typed or matched itself, rather than found in a folder


def list_files(url: str) -> list[Listed]:
    """Names that start with `_` or `.` are side files, and left out unless typed. Raises FileNotFoundError."""
    place = locate(url)
    return place.steadily(lambda: _files_at(place, url))


def _files_at(place: Location, url: str) -> list[Listed]:
    kind = place.kind()
    if kind == "file" or (kind not in (None, "directory") and place.fs.isfile(place.path)):  # or a link to one
        return [_listed(place, place.path.rpartition("/")[2], place.info(), named=True)]
    if kind == "directory" or place.fs.isdir(place.path):
        return list(_walk(place, place))
    root = place.path
    while glob.has_magic(root) and not place.fs.isdir(root):
        root = root.rpartition("/")[0]
    matches = place.fs.glob(glob.escape(root) + place.path[len(root) :], detail=True) if root != place.path else {}
    if not matches:
        raise FileNotFoundError(url)
    found: dict[str, Listed] = {}
    for path, info in matches.items():
        match, name = place.at(path), path[len(root) :].lstrip("/")
        if _is_side_file(name):
            continue
        if info["type"] != "file" and place.fs.isdir(path):
            found |= {file.name: file for file in _walk(match, place.at(root)) if file.name not in found}
        else:
            found[name] = _listed(match, name, info, named=True)
    return list(found.values())


def partitions_of(name: str) -> dict[str, str | None]:
    """The columns that Hive folders such as `year=2024/` stand for. Values stay text: `007` is not 7."""
    pairs = (folder.partition("=") for folder in name.split("/")[:-1])
    return {
        unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
        for key, equals, value in pairs
        if key and equals
    }


def _walk(folder: Location, root: Location) -> Iterator[Listed]:
    skipped: set[str] = set()
    entries = _local_entries(folder, skipped) if folder.is_local else folder.fs.find(folder.path, detail=True).items()
    for path, info in entries:
        name = path[len(root.path) :].lstrip("/")
        if name and not path.endswith("/") and not _is_side_file(name):
            yield _listed(folder.at(path), name, info, named=False)
        else:
            skipped.update(islice(filter(_is_side_file, name.split("/")), 1))
    if "_delta_log" in skipped:
        log.warning(
            f"{folder.url} holds a Delta table, whose log isn't read: its files may have rows that were deleted or "
            "replaced. If so, write the table out as plain parquet first."
        )
    if unexpected := sorted(name for name in skipped if name.startswith("_") and not _MARKERS.fullmatch(name)):
        log.warning(
            f"Left out {listing(unexpected, 5)} in {folder.url}. To read a name that starts with _, type its path."
        )


def _local_entries(folder: Location, skipped: set[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Unlike fsspec's `find`, this follows linked folders and doesn't pass over one that it can't read."""

    def fail(error: OSError) -> None:
        raise error

    visited = set()
    for parent, folders, files in os.walk(folder.path, onerror=fail, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:
            folders.clear()
            continue
        visited.add(real)
        skipped.update(filter(_is_side_file, [*folders, *files]))
        folders[:] = sorted(name for name in folders if not _is_side_file(name))
        for path in (os.path.join(parent, name) for name in files if not _is_side_file(name)):
            yield path, folder.fs.info(path)


def _is_side_file(name: str) -> bool:
    # Spark's rule: `_key=value` is a partition.
    return any(part.startswith(".") or (part.startswith("_") and "=" not in part) for part in name.split("/"))


def _listed(location: Location, name: str, info: dict[str, Any], *, named: bool) -> Listed:
    return Listed(location, name, info["size"], stamp_of(info), named)
