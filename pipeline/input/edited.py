"""Where a stored run's input files are now, and which have been edited, for a command that has no job file."""

import glob
import logging
import os
from collections.abc import Iterator
from typing import Literal

from ..config.sections import Input
from ..errors import brief, counted, listing
from ..output.folder import OutputFolder
from ..output.manifest import Manifest, PlannedFile
from ..storage.files import Location, locate, map_in_threads, stamp_of
from ..storage.parquet import NotParquet, read_footer
from ..storage.sources import digest_of
from .applied import applied_at

log = logging.getLogger(__name__)

_State = Literal["same", "edited", "gone", "touched"]


def edited_files(manifest: Manifest, folder: OutputFolder) -> list[str]:
    """Their names. Taking its own rewrite is no edit. It warns of the files that it can't be sure of."""
    files = manifest.files
    urls = {at: url_now(file.url, manifest, folder.root) for at, file in enumerate(files) if file.planned_rows}
    found: dict[_State, list[int]] = {"same": [], "edited": [], "gone": [], "touched": []}
    try:
        states = map_in_threads(lambda at: _state_of(files[at], locate(urls[at])), urls)
        for at, state in zip(urls, states, strict=True):
            found[state].append(at)
    except Exception as error:  # each storage driver has its own, and the next file would only wait for the same
        log.warning(f"Can't check whether the input has been edited since the run: {brief(error)}")
    for unsure, cause in (found["gone"], "gone or unreadable"), (found["touched"], "copied or written again"):
        if unsure:
            log.warning(
                f"{counted(len(unsure), 'input file is', 'input files are')} {cause} since the run, so an edit would "
                f"go unnoticed: {listing((files[at].name for at in unsure), 5)}."
            )
    applied = applied_at({at: urls[at] for at in found["edited"]}, folder, manifest)
    return [files[at].name for at in found["edited"] if at not in applied]


def url_now(url: str, manifest: Manifest, output: Location) -> str:
    """Where an input path is today. A whole project may have been moved or copied, with the output folder in it."""
    moved = _moved_with(output, url, manifest)
    has_moved = moved != url and (os.path.exists(moved) or any(glob.iglob(moved, recursive=True)))
    return moved if has_moved else url


class InputFolders:
    """The folders in which the job's paths start. Each moves as a whole, so that a file which has been deleted from a
    project's copy isn't looked for, and replaced, in the original."""

    def __init__(self, manifest: Manifest, output: Location) -> None:
        urls = {file.url for file in manifest.files}
        known = {folder for url in urls for folder in _folders_of(url)}
        moved = {folder for url in urls if url_now(url, manifest, output) != url for folder in _folders_of(url)}
        self._now: dict[str, str] = {}
        for path in Input(**manifest.job["input"]).paths:
            url = locate(path).url
            candidates = _folders_of(url if url in urls else f"{url}/")
            start = next(folder for folder in candidates if folder in known or not glob.has_magic(folder))
            is_moved = start in moved or (start not in known and url_now(start, manifest, output) != start)
            self._now[start] = _moved_with(output, start, manifest) if is_moved else start

    def url_now(self, file: PlannedFile) -> str | None:
        """None if the job's paths no longer lead to it."""
        start = next((folder for folder in _folders_of(file.url) if folder in self._now), None)
        return None if start is None else self._now[start] + file.url.removeprefix(start)

    def common(self) -> str | None:
        """The nearest folder that holds them all. None if they lie in several stores."""
        folders = [f"{folder}/" for folder in self._now.values()]
        if len({tuple(folder.split("/")[:3]) if "://" in folder else () for folder in folders}) > 1:
            return None
        holds_all = (own for own in _folders_of(folders[0]) if all(folder.startswith(f"{own}/") for folder in folders))
        return next(holds_all) or "/"


def _folders_of(url: str) -> Iterator[str]:
    """From the nearest outwards. The root of a local path is the empty string."""
    while "/" in url:
        url = url.rpartition("/")[0]
        yield url


def _moved_with(output: Location, url: str, manifest: Manifest) -> str:
    """Where `url` would be if it had gone along with the output folder."""
    output_then = manifest.job["output"]["path"]
    if not output.is_local or "://" in url + output_then or output.path == output_then:
        return url
    return os.path.normpath(os.path.join(output.path, os.path.relpath(url or "/", output_then)))


def _state_of(file: PlannedFile, place: Location) -> _State:
    try:
        info = place.info()
        size, stamp = info["size"], stamp_of(info)
        if size != file.size:
            return "edited"
        if stamp and stamp == file.stamp:
            return "same"
        digest = digest_of(place) if file.source else read_footer(place, size).digest
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return "gone"
    except NotParquet:
        return "edited"
    if digest != file.digest:
        return "edited"
    return "same" if file.matches(size, stamp, digest) else "touched"
