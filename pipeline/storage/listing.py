"""Which files a path, a folder or a glob names."""

import glob
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import unquote

from fsspec.utils import glob_translate

from ..errors import listing
from . import hub
from .files import Location, locate, path_within, stamp_of

log = logging.getLogger(__name__)

# What Spark, Delta and Redraft write beside data. These are skipped without a warning.
_KNOWN_SIDE_FILES = re.compile(
    r"_(SUCCESS|metadata|common_metadata|redraft|temporary|delta_log|spark_metadata|(started|committed)_[^.]*)"
)
_EXCEL_LOCK = re.compile(r"~\$.*\.xls[xm]?", re.IGNORECASE)  # lies beside a workbook while that is open


class Listed(NamedTuple):
    """A file that `list_files` has found."""

    location: Location
    name: str  # relative to the folder, or to the fixed part of the glob
    size: int
    stamp: str  # changes when the file is written again
    named: bool  # typed or matched itself, rather than found in a folder


def list_files(url: str, is_document: Callable[[str], bool] = lambda name: False) -> list[Listed]:
    """Names that start with `_` or `.` are side files, and left out unless typed. Raises FileNotFoundError.

    `_` marks side files only among tables: documents have such names as Hugo's `_index.md`, and are listed.
    """
    hub.refuse_web_page(url)
    if hub.is_on_hub(url):
        hub.forget_listings()
    location = locate(url)
    lister = _Lister(is_document)
    files = location.with_short_retries(lambda: lister.files_at(location, url))
    if "_delta_log" in lister.skipped:
        log.warning(
            f"{location.url} holds a Delta table, whose log isn't read: its files may have rows that were deleted or "
            "replaced. If so, write the table out as plain parquet first."
        )
    if unexpected := sorted(name for name in lister.skipped if not _is_never_data(name)):
        log.warning(
            f"Left out {listing(unexpected, 5)} in {location.url}. To read a name that starts with _, type its path."
        )
    return files


def would_list(location: Location, files: Iterable[Location], is_document: Callable[[str], bool]) -> Iterator[Listed]:
    """Those of these files that `list_files` would find in a folder or by a glob, once they are written."""
    return _Lister(is_document).foresee(location, files)


def is_underscored(name: str) -> bool:
    """Whether the file or one of its folders starts with `_`. By Spark's rule, `_key=value` is a partition instead."""
    return any(part.startswith("_") and "=" not in part for part in name.split("/"))


def partitions_of(name: str) -> dict[str, str | None]:
    """The columns that Hive folders such as `year=2024/` stand for. Values stay text: `007` is not 7."""
    partitions = {}
    for folder in name.split("/")[:-1]:
        key, equals, value = folder.partition("=")
        if key and equals:
            partitions[unquote(key)] = None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
    return partitions


class _Lister:
    def __init__(self, is_document: Callable[[str], bool]) -> None:
        self._is_document = is_document
        self.skipped: set[str] = set()  # the names of side files and folders

    def files_at(self, location: Location, url: str) -> list[Listed]:
        kind = location.kind()
        is_link = kind not in (None, "file", "directory")
        if kind == "file" or (is_link and location.fs.isfile(location.path)):
            return [_listed(location, location.path.rpartition("/")[2], location.info(), named=True)]
        if kind == "directory" or location.fs.isdir(location.path):
            return list(self._walk(location, location))
        return self._glob(location, url)

    def foresee(self, location: Location, files: Iterable[Location]) -> Iterator[Listed]:
        root = _fixed_part(location)
        pattern = location.path[len(root) :].lstrip("/")
        matches = re.compile(glob_translate(pattern)).match
        for file in files:
            if not (name := path_within(file, location.at(root))):
                continue
            if matches(name):
                if not self._skips(name, is_document=self._is_document(name)):
                    yield Listed(file, name, 0, "", named=True)
            elif not pattern or any(matches(str(folder)) for folder in PurePosixPath(name).parents[:-1]):
                parent, _, own = name.rpartition("/")
                if not self._skips(parent) and not self._skips(own, is_document=self._is_document(own)):
                    yield Listed(file, name, 0, "", named=False)

    def _glob(self, location: Location, url: str) -> list[Listed]:
        root = _fixed_part(location)
        if root == location.path:
            raise FileNotFoundError(url)
        matches = location.fs.glob(glob.escape(root) + location.path[len(root) :], detail=True)
        if not matches:
            raise FileNotFoundError(url)
        found: dict[str, Listed] = {}
        for path, info in matches.items():
            match = location.at(path)
            name = path[len(root) :].lstrip("/")
            if info["type"] == "file" or not location.fs.isdir(path):
                if not self._skips(name, is_document=self._is_document(name)):
                    found[name] = _listed(match, name, info, named=True)
            elif not self._skips(name):
                found |= {file.name: file for file in self._walk(match, location.at(root)) if file.name not in found}
        return list(found.values())

    def _walk(self, folder: Location, root: Location) -> Iterator[Listed]:
        """It enters no folder that starts with `_`, where site generators put what they have built."""
        entries = self._local_entries(folder) if folder.is_local else folder.fs.find(folder.path, detail=True).items()
        for path, info in entries:
            name = path[len(root.path) :].lstrip("/")
            parent, _, own = name.rpartition("/")
            if not self._skips(parent) and own and not self._skips(own, is_document=self._is_document(own)):
                yield _listed(folder.at(path), name, info or folder.fs.info(path), named=False)

    def _local_entries(self, folder: Location) -> Iterator[tuple[str, None]]:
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
            folders[:] = sorted(name for name in folders if not self._skips(name))
            for name in files:
                yield os.path.join(parent, name), None

    def _skips(self, name: str, *, is_document: bool = False) -> bool:
        for part in name.split("/"):
            if _is_never_data(part) or (is_underscored(part) and not is_document):
                self.skipped.add(part)
                return True
        return False


def _fixed_part(location: Location) -> str:
    """The folder in which a glob starts. A folder that exists is no glob, whatever its name."""
    root = location.path
    while glob.has_magic(root) and not location.fs.isdir(root):
        root = root.rpartition("/")[0]
    return root


def _is_never_data(name: str) -> bool:
    return name.startswith(".") or bool(_KNOWN_SIDE_FILES.fullmatch(name) or _EXCEL_LOCK.fullmatch(name))


def _listed(location: Location, name: str, info: dict[str, Any], *, named: bool) -> Listed:
    return Listed(location, name, info["size"], stamp_of(info), named)
