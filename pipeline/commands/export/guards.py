"""Where an export may be written."""

import os
from collections.abc import Sequence

from ...config.sections import Input
from ...errors import JobError
from ...input.discovery import would_read
from ...input.edited import url_now
from ...input.exclusion import excluding
from ...output.folder import OutputFolder
from ...storage.files import Location, is_within, locate
from ...storage.formats import format_of
from ...storage.listing import would_list
from ..lineage import Lineage, Run
from .target import Target


def require_usable(target: Target, places: Sequence[Location], lineage: Lineage, *, overwrite: bool) -> None:
    """`places` are the files that the export would write or remove."""
    _require_free(target, overwrite)
    if target.is_folder:
        _require_within(target.place, places)
    for run in lineage.runs:
        _require_safe(places or [target.place], run)
    for run in lineage.runs:
        _require_outside_input(target.place, places, run)
    if target.is_folder and OutputFolder(target.place.url).read_manifest():
        raise JobError(f"{target.place.url} is the output folder of another run. Choose another.")


def _require_free(target: Target, overwrite: bool) -> None:
    place = target.place
    if target.is_folder:
        if place.fs.isfile(place.path):
            raise JobError(f"{place.url} is a file. Choose another path.")
        if not overwrite and place.names():
            raise JobError(f"{place.url} holds files. Choose another, or add --overwrite.")
    else:
        if place.fs.isdir(place.path):
            raise JobError(f"{place.url} is a folder. Choose another path.")
        if not overwrite and place.fs.exists(place.path):
            raise JobError(f"{place.url} exists. Choose another, or add --overwrite.")


def _require_within(folder: Location, places: Sequence[Location]) -> None:
    for place in places:
        if not is_within(place, folder):
            raise JobError(f"A link leads {place.url} out of {folder.url}. Remove it, or choose another folder.")


def _require_safe(places: Sequence[Location], run: Run) -> None:
    """Refuse to write into the output folder or over the input. Links are resolved first."""
    output = run.folder.root
    urls = {url for file in run.manifest.files for url in (file.url, url_now(file.url, run.manifest, output))}
    sources = {url if "://" in url else os.path.realpath(url) for url in urls}
    for place in places:
        if is_within(place, output):
            raise JobError(f"{place.url} lies in the output folder, whose readers would trip over it. Choose another.")
        real_path = os.path.realpath(place.path) if place.is_local else place.url
        if real_path in sources:
            raise JobError(f"{place.url} is part of the run's input, which is never replaced. Choose another path.")


def _require_outside_input(target: Location, places: Sequence[Location], run: Run) -> None:
    """Refuse to write what the job's next run would rewrite again."""
    folder, manifest = run
    settings = Input(**manifest.job["input"])
    typed = set(settings.paths) & {file.url for file in manifest.files}
    format = next((file.format for file in manifest.files if file.url not in typed), None)
    if format is None:
        return
    for url in settings.paths:
        # Another store may be out of this machine's reach.
        if url in typed or ("://" in url and url.split("/")[:3] != target.url.split("/")[:3]):
            continue
        path = locate(url_now(url, manifest, folder.root))
        is_parquet = format == "parquet"
        if read := _parquet_read(settings, path, places) if is_parquet else would_read(settings, format, path, places):
            raise JobError(
                f"{read[0].url} would lie in the input {path.url}, and the next run would rewrite it as a new file. "
                "Choose a path outside the input."
            )


def _parquet_read(settings: Input, path: Location, places: Sequence[Location]) -> list[Location]:
    """As `would_read`, for a run on parquet."""
    tables = [place for place in places if format_of(place.path) == "parquet" and settings.on_new != "ignore"]
    return [file.location for file in excluding(settings.exclude, would_list(path, tables, lambda name: False))]
