"""What `redraft export` is asked for, and which writer does it. It holds one part at a time."""

import logging
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from ...errors import JobError, RedraftError, Unfinished, counted, listing, wrap_errors
from ...input.applied import holding
from ...input.edited import edited_files, url_now
from ...output.folder import OutputFolder, open_run, part_name
from ...output.manifest import Manifest
from ...output.pending import pending_work
from ...output.status import finished_statistics
from ...storage.files import Location
from ..lineage import Lineage
from .card import card_place, is_card, require_free_card, write_card
from .columns import TableColumns
from .folder import DocumentFolder
from .guards import require_usable
from .parquet import parts_in, write_parquet, write_parquet_folder
from .rows import RowFilter
from .selection import Selection
from .tables import write_csv, write_json_lines
from .target import TABLES, Target, choose_target
from .write_back import WriteBack

log = logging.getLogger(__name__)

_REDO = "Run the job with --set input.on_changed=redo"


class _Export(NamedTuple):
    """What every format needs."""

    lineage: Lineage
    shards: Sequence[int]
    is_complete: bool
    wanted: Selection
    overwrite: bool
    include_edited: bool


def export(
    output: str | os.PathLike[str],
    to: str | os.PathLike[str] | None = None,
    *,
    format: str | None = None,
    in_place: bool = False,
    status: Collection[str] = (),
    unflagged: bool = False,
    variant: str | Collection[str] = (),
    sample: int | Collection[int] = (),
    columns: str | Sequence[str] = (),
    card: bool = False,
    escape_formulas: bool = True,
    partial: bool = False,
    overwrite: bool = False,
    include_edited: bool = False,
) -> dict[str, Any]:
    """Write the run in `output` to `to`, or `in_place` over its sources. Returns what `redraft export --json` prints.

    `format` is jsonl, csv, parquet, files or patch, and by default follows the name. `status`, `variant` and `sample`
    keep only such rows. The rows of a source that has been edited since the run are left out, unless `include_edited`.
    Raises RedraftError, after it has written the others, if an unedited source can't take its rewrite in place.
    """
    target = _chosen_target(to, format, in_place=in_place, has_card=card)
    format = target.format if target else "in_place"
    _refuse_unsuited(format, bool(columns), card, escape_formulas, include_edited)
    folder, manifest = open_run(output)
    shards, is_complete = _finished_shards(folder, manifest, partial=partial)
    lineage = Lineage(folder, manifest)
    if lineage.lost and format not in TABLES:
        raise JobError(f"{lineage.lost} Until then, its rows can only be exported as a table.")
    if lineage.lost:
        log.warning(f"{lineage.lost} This export knows neither the first sources nor the earlier flags.")
    wanted = Selection.of(lineage, status, unflagged, variant, [sample] if isinstance(sample, int) else sample)
    asked = _Export(lineage, shards, is_complete, wanted, overwrite, include_edited)
    if target is None:
        result = WriteBack(lineage, wanted).in_place(lineage.parts(shards))
    elif format == "patch":
        result = _export_patch(asked, target)
    elif format == "files":
        result = _export_documents(asked, target)
    else:
        typed = [columns] if isinstance(columns, str) else columns
        result = _export_table(asked, target, typed, card=card, escape_formulas=escape_formulas)
    _warn_of_nothing_left(result)
    result |= {"format": format, "unflagged": unflagged, "complete": is_complete}
    if in_place:
        _require_written(result)
    return result


def _warn_of_nothing_left(result: Mapping[str, Any]) -> None:
    if "rows_by_variant" not in result or not result["rows_left_out"]:
        return
    empty = [name for name, count in result["rows_by_variant"].items() if not count]
    if empty or not result["rows"]:
        of_variants = f" of the variant {listing(empty)}" if empty else ""
        log.warning(f"Every row{of_variants} was left out. `redraft report` shows their statuses and flags.")


def _require_written(result: Mapping[str, Any]) -> None:
    """To leave an edited source alone is no failure, as in every other export."""
    if failed := sorted({entry["file"] for entry in result["blocked"]} - set(result["edited_sources"])):
        unwritten = counted(len(failed), "rewrite was", "rewrites were")
        raise Unfinished(f"{unwritten} not written: {listing(failed, 5)}.", result)


def _chosen_target(
    to: str | os.PathLike[str] | None, format: str | None, *, in_place: bool, has_card: bool
) -> Target | None:
    if in_place:
        if to is not None or format:
            raise JobError("--in-place writes over the sources, so it takes neither --to nor --format.")
        return None
    if to is None:
        raise JobError("Say where to write, as with --to rewrites.jsonl, --to edits.patch or --in-place.")
    return choose_target(os.fspath(to), format, has_card=has_card)


def _refuse_unsuited(format: str, has_columns: bool, card: bool, escape_formulas: bool, include_edited: bool) -> None:
    if include_edited and format in ("patch", "in_place"):
        raise JobError(
            f"--include-edited would undo the edits, so it can't go with a patch or --in-place. {_REDO}, "
            "or export to a folder."
        )
    if (has_columns or card) and format not in TABLES:
        raise JobError(
            f"{'--card' if card else '--columns'} is for tables, and this export writes documents. "
            "Add --format parquet for a folder, or name a .jsonl, .csv or .parquet file."
        )
    if not escape_formulas and format != "csv":
        raise JobError("--no-escape-formulas is for CSV, since no other format escapes them. Leave it out.")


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


def _export_patch(asked: _Export, target: Target) -> dict[str, Any]:
    with wrap_errors(JobError, f"export to {target.place.url}"):
        write_back = WriteBack(asked.lineage, asked.wanted)
        require_usable(target, [target.place], asked.lineage, overwrite=asked.overwrite)
    with wrap_errors(RedraftError, f"write {target.place.url}"), target.open() as file:
        return {"to": target.place.url, **write_back.as_patch(asked.lineage.parts(asked.shards), file)}


def _export_documents(asked: _Export, target: Target) -> dict[str, Any]:
    lineage, url = asked.lineage, target.place.url
    with wrap_errors(JobError, f"export to {url}"):
        documents = DocumentFolder(target.place, lineage.first, asked.wanted)
        require_usable(target, documents.places(), lineage, overwrite=asked.overwrite)
        edited = _edited_sources(asked, may_be_all=True)
        if older := [place.url.removeprefix(f"{url}/") for place in documents.places(edited) if place.exists()]:
            log.warning(f"{url} still has an older {listing(older)}, which would undo that edit. Don't copy it back.")
    rows = RowFilter(asked.wanted, lineage.first.manifest.files, edited, needs_text=True)
    with wrap_errors(RedraftError, f"write {url}"):
        documents.write(map(rows.apply, lineage.parts(asked.shards)))
    return {"to": url, **rows.summary()}


def _export_table(
    asked: _Export, target: Target, typed: Sequence[str], *, card: bool, escape_formulas: bool
) -> dict[str, Any]:
    lineage, url = asked.lineage, target.place.url
    with wrap_errors(JobError, f"export to {url}"):
        places = [*_table_places(target), *([card_place(target)] if card else [])]
        require_usable(target, places, lineage, overwrite=asked.overwrite)
        if card:
            require_free_card(target, overwrite=asked.overwrite)
        elif target.is_folder and is_card(card_place(target)):
            log.warning(f"{card_place(target).url} describes an earlier export. Add --card to bring it up to date.")
        edited = _edited_sources(asked, may_be_all=False)
        columns = TableColumns(lineage.last, asked.shards, typed)
    rows = RowFilter(asked.wanted, lineage.first.manifest.files, edited, needs_text=False)
    parts = (columns.of(rows.apply(part).rows()) for part in lineage.parts(asked.shards))
    result: dict[str, Any] = {"to": url}
    with wrap_errors(RedraftError, f"write {url}"):
        if target.format == "parquet" and target.is_folder:
            write_parquet_folder(parts, columns.schema, target.place)
        else:
            with target.open() as file:
                if target.format == "csv":
                    result["cells_escaped"] = write_csv(parts, columns.schema, file, escape_formulas=escape_formulas)
                else:
                    (write_parquet if target.format == "parquet" else write_json_lines)(parts, columns.schema, file)
        result |= {**rows.summary(), **columns.summary(), "complete": asked.is_complete}
        if card:
            result["card"] = write_card(target, columns.schema, lineage, asked.wanted, result).url
    return result


def _table_places(target: Target) -> list[Location]:
    """The files that the table would replace, and one that stands for the new ones."""
    if target.format != "parquet" or not target.is_folder:
        return [target.file]
    names = parts_in(target.place) if target.place.kind() == "directory" else []
    return [target.place.join(name) for name in (part_name(0), *names)]


def _edited_sources(asked: _Export, *, may_be_all: bool) -> list[str]:
    """The first step's input files whose rows are to be left out. It says so."""
    folder, manifest = asked.lineage.first
    edited = [] if asked.include_edited else edited_files(manifest, folder)
    if edited and len(asked.lineage.runs) > 1:  # to have taken the last step's rewrite is no edit either
        names = set(edited)
        urls = {file.name: url_now(file.url, manifest, folder.root) for file in manifest.files if file.name in names}
        rewrites = (own for part in asked.lineage.parts(asked.shards) for own in part.rewrites())
        applied = holding(urls, rewrites, manifest)
        edited = [name for name in edited if name not in applied]
    if edited:
        fix = f"{_REDO}, or add --include-edited to export the old rewrites."
        if not may_be_all and len(edited) == sum(1 for file in manifest.files if file.planned_rows):
            raise JobError(f"No row is left to export, since the input has been edited: {listing(edited)}. {fix}")
        log.warning(f"Left out the rewrites of sources that have been edited since the run: {listing(edited)}. {fix}")
    return edited
