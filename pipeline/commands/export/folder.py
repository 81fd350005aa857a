"""A run's rewrites as a folder, with one file each."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import PurePosixPath

from ...documents.lines import in_form_of
from ...errors import JobError
from ...input.edited import url_now
from ...output.manifest import PlannedFile
from ...output.rewrites import Rewrite
from ...storage.documents import DocumentFile
from ...storage.files import Location, locate, map_in_threads
from ...storage.formats import uncompressed
from ..lineage import Run, TracedPart
from .selection import Selection


class DocumentFolder:
    """Where several rewrites of a row are wanted, each has a subfolder, such as faq/sample-1."""

    def __init__(self, target: Location, first: Run, wanted: Selection) -> None:
        """The files are named after the input of the `first` step."""
        self._target = target
        self._first = first
        self._wanted = wanted
        self._files = {file.name: file for file in first.manifest.files}
        self._names = _document_names(first.manifest.files)

    def places(self, sources: Iterable[str] | None = None) -> list[Location]:
        """Where the rewrites of these sources go, by default of all. A table's first row stands for the others."""
        wanted = self._names if sources is None else list(sources)
        return [self._place(label, source, 0) for label in self._wanted.labels() for source in wanted]

    def write(self, parts: Iterable[TracedPart]) -> None:
        """Every row of `parts` has a text."""
        for part in parts:
            list(map_in_threads(self._write, part.rewrites()))

    def _write(self, rewrite: Rewrite) -> None:
        file = self._files[rewrite.file]
        text = rewrite.text or ""
        if file.format == "text" and (source := rewrite.source or _source_now(file, self._first)):
            text = in_form_of(source, text)
        self._place(self._wanted.label(rewrite.choices), rewrite.file, rewrite.row).publish(text.encode())

    def _place(self, label: str, source: str, row: int) -> Location:
        place = (self._target.join(label) if label else self._target).join(self._names[source])
        return place if self._files[source].format == "text" else place.join(f"{row:08}.txt")


def _document_names(files: Sequence[PlannedFile]) -> dict[str, str]:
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


def _source_now(file: PlannedFile, run: Run) -> str | None:
    """This export works without the input too."""
    assert file.source
    with suppress(Exception):  # each storage driver has its own
        place = locate(url_now(file.url, run.manifest, run.folder.root))
        return DocumentFile.parse(place.read(), file.source.dialect).text
    return None
