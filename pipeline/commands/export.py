"""Exports a run, one part at a time."""

import os
from collections.abc import Collection
from typing import Any

from ..errors import JobError, RedraftError, counted, known_names
from ..output.folder import OutputFolder, open_run
from ..output.inventory import finished_statistics
from ..output.manifest import Manifest
from ..output.pending import next_tasks
from ..output.stats import STATUSES
from ..storage.files import Location, failing_as, is_within, locate
from ..storage.formats import format_of, uncompressed
from ..storage.spooling import spooled
from .export_documents import document_names, write_documents
from .export_sieve import Sieve
from .export_tables import write_csv, write_json_lines

_TABLE_WRITERS = {"jsonl": write_json_lines, "csv": write_csv}
_OTHER_FILES = (".json", ".tsv", ".parquet", ".xlsx", ".xls", ".zip", ".txt", ".md", ".html", ".docx", ".pdf")


def export(
    output: str | os.PathLike[str],
    to: str | os.PathLike[str],
    *,
    format: str | None = None,
    status: Collection[str] = (),
    partial: bool = False,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write the run in `output` to `to`, and return what `redraft export --json` prints.

    `format` is jsonl, csv or files, and by default follows the name. `status` keeps only rows with those statuses.
    """
    (folder, manifest), target = open_run(output), locate(os.fspath(to))
    format = format or _format_for(os.fspath(to))
    wanted = known_names("status", status, STATUSES) or STATUSES
    if format not in (*_TABLE_WRITERS, "files"):
        raise JobError(f"The format must be jsonl, csv or files; got '{format}'.")
    shards = finished_statistics(folder, manifest)
    with failing_as(JobError, f"export {folder.url} to {target.url}"):
        if len(shards) < len(manifest.shards) and not partial:
            raise JobError(
                f"The run in {output} has {len(shards):,} of its {counted(len(manifest.shards), 'shard')}. "
                "Finish it, or export what it has with --partial."
            )
        if (waiting := next_tasks(manifest.shards, manifest.amendments, shards)) and not partial:
            raise JobError(
                f"Rows in {counted(len(waiting), 'part')} of the run in {output} still await a retry. "
                "Run its job to finish that, or export them as they are with --partial."
            )
        names = document_names(manifest.files) if format == "files" else {}
        _require_free(target, format == "files", overwrite)
        _require_safe(target, [target.join(name) for name in names.values()] or [target], folder, manifest)

    column = manifest.settings[0].decisive["output.column"]
    sieve = Sieve(column, wanted, manifest.files, needs_text=format == "files")
    parts = (sieve.rows_of(folder.read_part(shard)) for shard in shards)
    with failing_as(RedraftError, f"write {target.url}"):
        if format == "files":
            write_documents(parts, column, manifest.files, names, target)
        else:
            with spooled(target) as spool:
                _TABLE_WRITERS[format](parts, spool)
    return {"to": target.url, "format": format, **sieve.summary(), "complete": not waiting}


def _format_for(path: str) -> str:
    if path == "-" or path.lower().endswith(_OTHER_FILES) or uncompressed(path) != path:
        raise JobError(f"Export writes a .jsonl file, a .csv file or a folder, not {path}. Rename it, or add --format.")
    format = format_of(path)
    return format if format in _TABLE_WRITERS else "files"


def _require_free(target: Location, is_folder: bool, overwrite: bool) -> None:
    if target.fs.isfile(target.path) if is_folder else target.fs.isdir(target.path):
        raise JobError(f"{target.url} is a {'file' if is_folder else 'folder'}. Choose another path.")
    if not overwrite and (target.names() if is_folder else target.fs.exists(target.path)):
        raise JobError(f"{target.url} {'holds files' if is_folder else 'exists'}. Choose another, or add --overwrite.")


def _require_safe(target: Location, places: Collection[Location], folder: OutputFolder, manifest: Manifest) -> None:
    """Links in the target are followed, so it is the real places that count."""
    output = locate(folder.url)
    sources = {file.url if "://" in file.url else os.path.realpath(file.url) for file in manifest.files}
    for place in places:
        if not is_within(place, target):
            raise JobError(f"A link leads {place.url} out of {target.url}. Remove it, or choose another folder.")
        if is_within(place, output):
            raise JobError(f"{place.url} lies in the output folder, whose readers would trip over it. Choose another.")
        if (os.path.realpath(place.path) if place.is_local else place.url) in sources:
            raise JobError(f"{place.url} is part of the run's input, which is never replaced. Choose another path.")
