"""Bringing a version's segments to this machine: once, checked, and mapped so that its processes share them."""

import hashlib
import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from ..errors import RedraftError
from ..ngram.static import Segment
from ..storage.files import Location, locate, node_folder
from .store import reaching
from .versions import PinnedVersion, StoredFile, UnusableCache, damaged

log = logging.getLogger(__name__)

_UNUSED_SECONDS = 3 * 24 * 3600  # after which a machine drops its copy


def open_static(pinned: PinnedVersion | None) -> tuple[list[Segment], int | None]:
    """The segments and the version's number, or none of either with a warning."""
    try:
        return (open_segments(pinned), pinned.version.number) if pinned else ([], None)
    except RedraftError as error:
        log.warning(f"{error} Going on without the cache.")
        return [], None


def open_segments(pinned: PinnedVersion) -> list[Segment]:
    return [open_segment(pinned.folder, entry, pinned.version.tokenizer) for entry in pinned.version.segments]


def open_segment(folder: str, entry: StoredFile, tokenizer: str) -> Segment:
    file = locate(folder).join(entry.name)
    with local_copy(file, entry) as path:
        try:
            segment = Segment.map(path)
        except ValueError as error:
            raise UnusableCache(f"Can't use the cache file {file.url}: {error}.") from error
    if segment.tokenizer != tokenizer:
        raise UnusableCache(f"{file.url} is a cache for another tokenizer. Use another cache.domain.")
    return segment


def check(pinned: PinnedVersion) -> None:
    """Raise UnusableCache for the damage that can be found without a download."""
    folder = locate(pinned.folder)
    if folder.is_local:
        open_segments(pinned)
    for entry in pinned.version.segments:
        with reaching(folder):
            _require_size(folder.join(entry.name), entry)


@contextmanager
def local_copy(file: Location, entry: StoredFile) -> Iterator[Path]:
    """A path with the checked content. It may be removed after the block, so open or map it within."""
    with reaching(file):
        folder = node_folder("segments")
        with FileLock(folder / "lock"):
            _require_size(file, entry)
            path, receipt = Path(file.path) if file.is_local else folder / entry.name, folder / f"{entry.name}.checked"
            if not (path.exists() and receipt.exists() and receipt.read_text() == _stamps(file, path)):
                _drop_unused(folder)
                _fetch(file, entry, path)
                receipt.write_text(_stamps(file, path))
            receipt.touch()
            yield path


def _require_size(file: Location, entry: StoredFile) -> None:
    try:
        size = file.size()
    except FileNotFoundError:
        raise damaged(file.url, "it is missing") from None
    if size != entry.size:
        raise damaged(file.url, f"it has {size:,} bytes instead of {entry.size:,}")


def _fetch(file: Location, entry: StoredFile, path: Path) -> None:
    if not file.is_local:
        path.unlink(missing_ok=True)  # never written in place: others may have it mapped
        file.fs.get_file(file.path, str(path))
    with path.open("rb") as stream:
        if hashlib.file_digest(stream, "sha256").hexdigest() != entry.sha256:
            raise damaged(file.url, "its checksum is wrong")


def _stamps(file: Location, path: Path) -> str:
    status = path.stat()
    return f"{file.url} {file.stamp()} {status.st_size} {status.st_ino} {status.st_ctime_ns}"


def _drop_unused(folder: Path) -> None:
    for path in folder.glob("*.*"):
        receipt = folder / f"{path.name}.checked"
        with suppress(OSError):
            if time.time() - os.stat(receipt if receipt.exists() else path).st_mtime > _UNUSED_SECONDS:
                path.unlink()
