"""A run's rewrites as a folder, with one file each."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import PurePosixPath

import pyarrow as pa

from ...documents.lines import in_form_of
from ...errors import JobError
from ...input.edits import url_now
from ...output.manifest import Manifest, PlannedFile
from ...output.rewrites import Rewrite, rewrites_in
from ...storage.documents import DocumentFile
from ...storage.files import Location, locate, map_in_threads
from ...storage.formats import uncompressed


def document_names(files: Sequence[PlannedFile]) -> dict[str, str]:
    """Each input file's path within the target. For a table, that is a folder with a file for each row."""
    sources: dict[str, str] = {}
    for file in files:
        if not file.planned_rows:
            continue
        # A source's name may be a whole URL, and an object's key may hold `..`.
        steps = [step for step in re.sub(r"^\w+://", "", uncompressed(file.name)).split("/") if step]
        name = "/".join("_" * len(step) if step in (".", "..") else step for step in steps)
        if sources.setdefault(name, file.name) != file.name:
            raise JobError(f"{sources[name]} and {file.name} would both be written to {name}. Export as JSON Lines.")
    for name, source in sources.items():
        for parent in PurePosixPath(name).parents:
            if clash := sources.get(str(parent)):
                raise JobError(f"{source} would be written within {clash}. Export as JSON Lines.")
    return {source: name for name, source in sources.items()}


def place_of(target: Location, names: Mapping[str, str], file: PlannedFile, row: int) -> Location:
    place = target.join(names[file.name])
    return place if file.format == "text" else place.join(f"{row:08}.txt")


def write_documents(
    parts: Iterable[pa.Table], manifest: Manifest, output: Location, names: Mapping[str, str], target: Location
) -> None:
    """Every row of `parts` has a text. `output` is where the run's folder is now."""
    files = {file.name: file for file in manifest.files}

    def write(rewrite: Rewrite) -> None:
        file = files[rewrite.file]
        text = rewrite.text or ""
        if file.format == "text" and (source := rewrite.source or _source_now(file, manifest, output)):
            text = in_form_of(source, text)
        place_of(target, names, file, rewrite.row).publish(text.encode())

    for part in parts:
        list(map_in_threads(write, rewrites_in(part, manifest)))


def _source_now(file: PlannedFile, manifest: Manifest, output: Location) -> str | None:
    """This export works without the input too."""
    assert file.source
    with suppress(Exception):  # each storage driver has its own
        return DocumentFile.parse(locate(url_now(file.url, manifest, output)).read(), file.source.dialect).text
    return None
