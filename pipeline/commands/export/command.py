"""What `redraft export` is asked for, and which writer does it. It holds one part at a time."""

import logging
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from ...errors import JobError, RedraftError, Unfinished, counted, known_names, listing, wrap_errors
from ...input.edits import edited_files
from ...output.folder import OutputFolder, open_run
from ...output.manifest import Manifest
from ...output.pending import pending_work
from ...output.status import finished_statistics
from ...rewrite.completion import STATUSES
from ...storage.files import Location, locate, spooled
from ...storage.formats import format_of, uncompressed
from .folder import document_names, write_documents
from .rows import RowFilter, Selection
from .tables import write_csv, write_json_lines
from .targets import require_usable
from .write_back import WriteBack

log = logging.getLogger(__name__)

_FORMATS = ("jsonl", "csv", "files", "patch")
_UNSUPPORTED_SUFFIXES = (".json", ".tsv", ".parquet", ".xlsx", ".xls", ".zip", ".txt", ".md", ".html", ".docx", ".pdf")


def export(
    output: str | os.PathLike[str],
    to: str | os.PathLike[str] | None = None,
    *,
    format: str | None = None,
    in_place: bool = False,
    status: Collection[str] = (),
    unflagged: bool = False,
    partial: bool = False,
    overwrite: bool = False,
    include_edited: bool = False,
) -> dict[str, Any]:
    """Write the run in `output` to `to`, or `in_place` over its sources. Returns what `redraft export --json` prints.

    `format` is jsonl, csv, files or patch, and by default follows the name. `status` keeps only rows with those
    statuses. The rows of a source that has been edited since the run are left out, unless `include_edited`.
    Raises RedraftError, after it has written the others, if an unedited source can't take its rewrite in place.
    """
    format = _chosen_format(to, format, in_place=in_place)
    if include_edited and format in ("patch", "in_place"):
        raise JobError(
            "--include-edited would undo the edits, so it can't go with a patch or --in-place. "
            "Run the job with --set input.on_changed=redo, or export to a folder."
        )
    wanted = Selection(known_names("status", status, STATUSES) or STATUSES, unflagged)
    folder, manifest = open_run(output)
    shards, is_complete = _finished_shards(folder, manifest, partial=partial)
    parts = map(folder.read_part, shards)
    if to is None:
        result = WriteBack(folder, manifest, wanted).in_place(parts)
    elif format == "patch":
        result = _export_patch(folder, manifest, parts, wanted, locate(os.fspath(to)), overwrite)
    else:
        result = _export_rows(folder, manifest, parts, wanted, locate(os.fspath(to)), format, overwrite, include_edited)
    result |= {"format": format, "unflagged": unflagged, "complete": is_complete}
    if in_place:
        _require_written(result)
    return result


def _require_written(result: Mapping[str, Any]) -> None:
    """To leave an edited source alone is no failure, as in every other export."""
    if failed := sorted({entry["file"] for entry in result["blocked"]} - set(result["edited_sources"])):
        unwritten = counted(len(failed), "rewrite was", "rewrites were")
        raise Unfinished(f"{unwritten} not written: {listing(failed, 5)}.", result)


def _chosen_format(to: str | os.PathLike[str] | None, format: str | None, *, in_place: bool) -> str:
    if in_place:
        if to is not None or format:
            raise JobError("--in-place writes over the sources, so it takes neither --to nor --format.")
        return "in_place"
    if to is None:
        raise JobError("Say where to write, as with --to rewrites.jsonl, --to edits.patch or --in-place.")
    format = format or _format_for(os.fspath(to))
    if format not in _FORMATS:
        raise JobError(f"The format must be one of {listing(_FORMATS)}; got '{format}'.")
    return format


def _format_for(path: str) -> str:
    if path == "-" or path.lower().endswith(_UNSUPPORTED_SUFFIXES) or uncompressed(path) != path:
        raise JobError(
            f"Export writes a .jsonl, .csv or .patch file, or a folder, not {path}. Rename it, or add --format."
        )
    if path.lower().endswith((".patch", ".diff")):
        return "patch"
    format = format_of(path)
    return format if format in ("jsonl", "csv") else "files"


def _finished_shards(folder: OutputFolder, manifest: Manifest, *, partial: bool) -> tuple[list[int], bool]:
    """And whether they are the whole run."""
    shards = finished_statistics(folder, manifest)
    if len(shards) < len(manifest.shards) and not partial:
        raise JobError(
            f"The run in {folder.url} has {len(shards):,} of its {counted(len(manifest.shards), 'shard')}. "
            "Finish it, or export what it has with --partial."
        )
    waiting = pending_work(manifest.shards, manifest.amendments, shards)
    if waiting and not partial:
        raise JobError(
            f"Rows in {counted(len(waiting), 'part')} of the run in {folder.url} still await a retry. "
            "Run its job to finish that, or export them as they are with --partial."
        )
    return list(shards), not waiting


def _export_patch(
    folder: OutputFolder,
    manifest: Manifest,
    parts: Iterable[pa.Table],
    wanted: Selection,
    target: Location,
    overwrite: bool,
) -> dict[str, Any]:
    with wrap_errors(JobError, f"export {folder.url} to {target.url}"):
        write_back = WriteBack(folder, manifest, wanted)
        require_usable(target, None, folder, manifest, overwrite=overwrite)
    with wrap_errors(RedraftError, f"write {target.url}"), spooled(target) as spool:
        return {"to": target.url, **write_back.as_patch(parts, spool)}


def _export_rows(
    folder: OutputFolder,
    manifest: Manifest,
    parts: Iterable[pa.Table],
    wanted: Selection,
    target: Location,
    format: str,
    overwrite: bool,
    include_edited: bool,
) -> dict[str, Any]:
    with wrap_errors(JobError, f"export {folder.url} to {target.url}"):
        names = document_names(manifest.files) if format == "files" else None
        require_usable(target, names, folder, manifest, overwrite=overwrite)
        edited = [] if include_edited else edited_files(manifest, folder)
        if edited:
            _announce_edits(edited, manifest, target, names or {})

    row_filter = RowFilter(manifest.settings[0].column, wanted, manifest.files, edited, needs_text=names is not None)
    parts = map(row_filter.apply, parts)
    with wrap_errors(RedraftError, f"write {target.url}"):
        if names is not None:
            write_documents(parts, manifest, folder.root, names, target)
        else:
            write_table = write_csv if format == "csv" else write_json_lines
            with spooled(target) as spool:
                write_table(parts, spool)
    return {"to": target.url, **row_filter.summary()}


def _announce_edits(edited: Sequence[str], manifest: Manifest, target: Location, names: Mapping[str, str]) -> None:
    fix = "Run the job with --set input.on_changed=redo, or add --include-edited to export the old rewrites."
    if not names and len(edited) == sum(1 for file in manifest.files if file.planned_rows):
        raise JobError(f"No row is left to export, since the input has been edited: {listing(edited)}. {fix}")
    log.warning(f"Left out the rewrites of sources that have been edited since the run: {listing(edited)}. {fix}")
    if older := [names[name] for name in edited if names and target.join(names[name]).exists()]:
        log.warning(
            f"{target.url} still has an older {listing(older)}, which would undo that edit. Don't copy it back."
        )
