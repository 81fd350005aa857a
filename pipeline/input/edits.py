"""Which of a stored run's input files have been edited since, for a command that works without the input too."""

import glob
import logging
import os
from typing import Literal

from ..errors import brief, counted, listing
from ..output.manifest import Manifest, PlannedFile
from ..storage.files import Location, locate, map_in_threads, stamp_of
from ..storage.parquet import NotParquet, read_footer
from ..storage.sources import digest_of

log = logging.getLogger(__name__)

_State = Literal["same", "edited", "gone", "touched"]


def edited_files(manifest: Manifest, output: Location) -> list[str]:
    """Their names. It warns of the files that it can't be sure of. `output` is where the run's folder is now."""
    files = [file for file in manifest.files if file.planned_rows]
    names: dict[_State, list[str]] = {"same": [], "edited": [], "gone": [], "touched": []}
    try:
        states = map_in_threads(lambda file: _state_of(file, locate(url_now(file.url, manifest, output))), files)
        for file, state in zip(files, states, strict=True):
            names[state].append(file.name)
    except Exception as error:  # each storage driver has its own, and the next file would only wait for the same
        log.warning(f"Can't check whether the input has been edited since the run: {brief(error)}")
    for unsure, cause in (names["gone"], "gone or unreadable"), (names["touched"], "copied or written again"):
        if unsure:
            log.warning(
                f"{counted(len(unsure), 'input file is', 'input files are')} {cause} since the run, so an edit would "
                f"go unnoticed: {listing(unsure, 5)}."
            )
    return names["edited"]


def url_now(url: str, manifest: Manifest, output: Location) -> str:
    """Where an input path is today. A whole project may have been moved or copied, with the output folder in it."""
    output_then = manifest.job["output"]["path"]
    if output.is_local and "://" not in url + output_then and output.path != output_then:
        moved = os.path.normpath(os.path.join(output.path, os.path.relpath(url, output_then)))
        if os.path.exists(moved) or any(glob.iglob(moved, recursive=True)):
            return moved
    return url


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
