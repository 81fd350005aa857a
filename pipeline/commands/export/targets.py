"""Where an export may be written."""

import os
from collections.abc import Collection, Mapping

from ...config.sections import Input
from ...errors import JobError
from ...input.discovery import would_read
from ...input.edits import url_now
from ...output.folder import OutputFolder
from ...output.manifest import Manifest
from ...storage.files import Location, is_within, locate
from .folder import place_of


def require_usable(
    target: Location, names: Mapping[str, str] | None, folder: OutputFolder, manifest: Manifest, *, overwrite: bool
) -> None:
    """`names` are those of `document_names` if the target is a folder, and otherwise None."""
    _require_free(target, names is not None, overwrite)
    names = names or {}
    _require_safe(target, [target.join(name) for name in names.values()] or [target], folder, manifest)
    _require_outside_input(target, names, folder, manifest)


def _require_free(target: Location, is_folder: bool, overwrite: bool) -> None:
    if is_folder:
        if target.fs.isfile(target.path):
            raise JobError(f"{target.url} is a file. Choose another path.")
        if not overwrite and target.names():
            raise JobError(f"{target.url} holds files. Choose another, or add --overwrite.")
    else:
        if target.fs.isdir(target.path):
            raise JobError(f"{target.url} is a folder. Choose another path.")
        if not overwrite and target.fs.exists(target.path):
            raise JobError(f"{target.url} exists. Choose another, or add --overwrite.")


def _require_safe(target: Location, places: Collection[Location], folder: OutputFolder, manifest: Manifest) -> None:
    """Refuse to write outside the target, into the output folder or over the input. Links are resolved first."""
    output = locate(folder.url)
    urls = {url for file in manifest.files for url in (file.url, url_now(file.url, manifest, output))}
    sources = {url if "://" in url else os.path.realpath(url) for url in urls}
    for place in places:
        if not is_within(place, target):
            raise JobError(f"A link leads {place.url} out of {target.url}. Remove it, or choose another folder.")
        if is_within(place, output):
            raise JobError(f"{place.url} lies in the output folder, whose readers would trip over it. Choose another.")
        real_path = os.path.realpath(place.path) if place.is_local else place.url
        if real_path in sources:
            raise JobError(f"{place.url} is part of the run's input, which is never replaced. Choose another path.")


def _require_outside_input(
    target: Location, names: Mapping[str, str], folder: OutputFolder, manifest: Manifest
) -> None:
    """Refuse to write what the job's next run would rewrite again. `names` is empty unless the target is a folder."""
    settings = Input(**manifest.job["input"])
    typed = set(settings.paths) & {file.url for file in manifest.files}
    format = next((file.format for file in manifest.files if file.url not in typed), None)
    if format is None or format == "parquet":  # such a run reads nothing that an export writes
        return
    places = [place_of(target, names, file, 0) for file in manifest.files if file.name in names] or [target]
    for url in settings.paths:
        # Another store may be out of this machine's reach.
        if url in typed or ("://" in url and url.split("/")[:3] != target.url.split("/")[:3]):
            continue
        path = locate(url_now(url, manifest, folder.root))
        if read := would_read(settings, format, path, places):
            raise JobError(
                f"{read[0].url} would lie in the input {path.url}, and the next run would rewrite it as a new file. "
                "Choose a path outside the input."
            )
