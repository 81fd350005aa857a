"""Opening a version's segments: downloaded and checksummed once a machine, then memory-mapped by its processes."""

import hashlib
import logging
import mmap
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from ..errors import RedraftError
from ..storage.files import Location, locate, node_folder
from .results import ResultFile
from .store import reading
from .versions import PinnedVersion, StoredFile, UnusableCache, damaged

if TYPE_CHECKING:
    from ..ngram.static import Segment

log = logging.getLogger(__name__)

_UNUSED_SECONDS = 3 * 24 * 3600  # a machine deletes a copy that it hasn't used for this long


def open_static(pinned: PinnedVersion | None) -> tuple[list["Segment"], int | None]:
    """The static level's segments and its version's number. An unusable cache only gives a warning."""
    if pinned is None:
        return [], None
    try:
        return open_segments(pinned), pinned.version.number
    except RedraftError as error:
        log.warning(f"{error} Going on without the cache.")
        return [], None


def open_segments(pinned: PinnedVersion) -> list["Segment"]:
    return [open_segment(pinned.folder, entry, pinned.version.tokenizer) for entry in pinned.version.segments]


def open_segment(folder: str, entry: StoredFile, tokenizer: str) -> "Segment":
    from ..ngram.static import Segment  # imports numba, which a worker that only reuses results does without

    file = locate(folder).join(entry.name)
    with local_copy(file, entry) as path:
        try:
            segment = Segment.map(path)
        except ValueError as error:
            raise UnusableCache(f"Can't use the cache file {file.url}: {error}.") from error
    if segment.tokenizer != tokenizer:
        raise UnusableCache(f"{file.url} is a cache for another tokenizer. Use another cache.domain.")
    return segment


def open_stored_results(pinned: PinnedVersion | None) -> dict[str, ResultFile]:
    """A version's files of results, by URL. One that is unusable only gives a warning."""
    if pinned is None:
        return {}
    files = {}
    for entry in pinned.version.segments:
        if entry.results:
            try:
                files[locate(pinned.folder).join(entry.results.name).url] = open_results(pinned.folder, entry.results)
            except RedraftError as error:
                log.warning(f"{error} Going on without its results.")
    return files


def open_results(folder: str, entry: StoredFile) -> ResultFile:
    file = locate(folder).join(entry.name)
    with local_copy(file, entry) as path, path.open("rb") as stream:
        try:
            return ResultFile(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))
        except ValueError as error:
            raise UnusableCache(f"Can't use the cache file {file.url}: {error}.") from error


def require_intact(pinned: PinnedVersion) -> None:
    """Raise UnusableCache for any damage. Opening the files verifies their checksums."""
    open_segments(pinned)
    for entry in pinned.version.segments:
        if entry.results:
            open_results(pinned.folder, entry.results)


def check_segments(pinned: PinnedVersion) -> None:
    """Raise UnusableCache for the damage that can be found without a download."""
    folder = locate(pinned.folder)
    if folder.is_local:
        require_intact(pinned)
    for entry in pinned.version.segments:
        for file in entry.files:
            with reading(folder):
                _check_size(folder.join(file.name), file)


@contextmanager
def local_copy(file: Location, entry: StoredFile) -> Iterator[Path]:
    """Yields a local path whose checksum is right. It may be removed after the block, so open or map it within."""
    with reading(file):
        folder = node_folder("segments")
        with FileLock(folder / "lock"):
            _check_size(file, entry)
            path = Path(file.path) if file.is_local else folder / entry.name
            # The marker saves hashing the file again, for as long as neither it nor its original changes.
            marker = folder / f"{entry.name}.checked"
            if not (path.exists() and marker.exists() and marker.read_text() == _stamps(file, path)):
                _delete_unused(folder)
                _fetch_and_verify(file, entry, path)
                marker.write_text(_stamps(file, path))
            marker.touch()
            yield path


def _check_size(file: Location, entry: StoredFile) -> None:
    try:
        size = file.size()
    except FileNotFoundError:
        raise damaged(file.url, "it is missing") from None
    if size != entry.size:
        raise damaged(file.url, f"it has {size:,} bytes instead of {entry.size:,}")


def _fetch_and_verify(file: Location, entry: StoredFile, path: Path) -> None:
    if not file.is_local:
        path.unlink(missing_ok=True)  # never written in place: others may have it mapped
        file.fs.get_file(file.path, str(path))
    with path.open("rb") as stream:
        if hashlib.file_digest(stream, "sha256").hexdigest() != entry.sha256:
            raise damaged(file.url, "its checksum is wrong")


def _stamps(file: Location, path: Path) -> str:
    status = path.stat()
    return f"{file.url} {file.stamp()} {status.st_size} {status.st_ino} {status.st_ctime_ns}"


def _delete_unused(folder: Path) -> None:
    for path in folder.glob("*.*"):
        marker = folder / f"{path.name}.checked"
        with suppress(OSError):
            last_used = os.stat(marker if marker.exists() else path).st_mtime
            if time.time() - last_used > _UNUSED_SECONDS:
                path.unlink()
