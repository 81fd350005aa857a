"""Rewrites as a folder of files, named like their sources."""

import re
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePosixPath

import pyarrow as pa

from ..errors import JobError
from ..output.manifest import PlannedFile
from ..storage.files import Location
from ..storage.formats import uncompressed


def document_names(files: Sequence[PlannedFile]) -> dict[str, str]:
    """By source: its document's path in the target or, for a table, that of the folder for its rows."""
    sources: dict[str, str] = {}
    for file in (file for file in files if file.planned_rows):
        # A source's name may be a whole URL, and an object's key may hold `..`.
        steps = [step for step in re.sub(r"^\w+://", "", uncompressed(file.name)).split("/") if step]
        name = "/".join("_" * len(step) if step in (".", "..") else step for step in steps)
        if sources.setdefault(name, file.name) != file.name:
            raise JobError(f"{sources[name]} and {file.name} would both be written to {name}. Export as JSON Lines.")
    for name, source in sources.items():
        if clash := next((sources[str(above)] for above in PurePosixPath(name).parents if str(above) in sources), None):
            raise JobError(f"{source} would be written within {clash}. Export as JSON Lines.")
    return {source: name for name, source in sources.items()}


def write_documents(
    parts: Iterable[pa.Table], column: str, files: Sequence[PlannedFile], names: Mapping[str, str], target: Location
) -> None:
    documents = {file.name for file in files if file.format == "text"}

    def write(text: str, source: dict[str, str]) -> None:
        place = target.join(names[source["file"]])
        (place if source["file"] in documents else place.join(f"{source['row']:08}.txt")).publish(text.encode())

    with ThreadPoolExecutor(16) as threads:
        for part in parts:
            list(threads.map(write, part[column].to_pylist(), part[f"{column}_source"].to_pylist()))
