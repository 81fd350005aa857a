"""`redraft export`, and its result as text."""

import shlex
from collections.abc import Iterator
from typing import Any

import click

from ..errors import Unfinished, counted, listing
from .options import json_option, list_option
from .terminal import print_result, tally


@click.command("export")
@click.argument("output")
@click.option("--to", metavar="PATH", help="A .jsonl, .csv, .parquet or .patch file, or else a folder.")
@click.option("--in-place", is_flag=True, help="Write each changed document over its source, unless that was edited.")
@click.option(
    "--format",
    type=click.Choice(["jsonl", "csv", "parquet", "files", "patch"]),
    help="The default follows the name of PATH.",
)
@list_option("--status", str, "NAMES", "Only the rows with these statuses, such as ok.")
@click.option("--unflagged", is_flag=True, help="Only rows without flags.")
@click.option(
    "--variant",
    multiple=True,
    metavar="NAMES",
    callback=lambda context, option, given: [name.strip() for text in given for name in text.split(",")],
    help="Only the rewrites of these prompt variants.",
)
@list_option("--sample", int, "NUMBERS", "Only these samples of each row, counted from 0.")
@click.option("--columns", multiple=True, metavar="NAMES", help="Only these columns of a table, such as id,output.")
@click.option("--card", is_flag=True, help="Write a README.md beside the data, as a Hugging Face dataset card.")
@click.option(
    "--no-escape-formulas",
    "escape_formulas",
    flag_value=False,
    default=True,
    help="Leave CSV cells such as +new as they are. Not safe to open in a spreadsheet.",
)
@click.option("--partial", is_flag=True, help="Export what an unfinished run has so far.")
@click.option("--overwrite", is_flag=True, help="Replace files that exist at PATH, though never the run's input.")
@click.option("--include-edited", is_flag=True, help="Also export the rewrites of sources edited since the run.")
@json_option
def export_command(output: str, as_json: bool, **options: Any) -> None:
    """Write a run's rewrites as a table, a folder or a patch, or over their sources."""
    from ..commands.export import export

    try:
        print_result(export(output, **options), as_json, _describe_export)
    except Unfinished as error:
        if not as_json:
            print_result(error.result, as_json, _describe_export)
        raise


def _describe_export(result: dict[str, Any]) -> str:
    lines = _describe_changes(result) if result["format"] in ("patch", "in_place") else _describe_rows(result)
    if not result["complete"]:
        lines.append("The run is unfinished, so this is only what it has so far.")
    return "\n".join(lines)


def _describe_changes(result: dict[str, Any]) -> list[str]:
    changed, folder = counted(result["rows"], "file"), result["input_folder"]
    if result["format"] == "in_place":
        lines = [f"Changed {changed}" + (f" in {folder}." if folder else ".")]
    elif result["rows"]:
        lines = [f"Wrote the changes to {changed} to {result['to']}"]
    else:
        lines = [f"There is nothing to apply, so {result['to']} is empty."]
    if unchanged := result["rows_unchanged"]:
        lines.append(f"{counted(unchanged, 'file needs', 'files need')} no change.")
    if applied := result["rows_applied"]:
        lines.append(f"{counted(applied, 'file holds its rewrite', 'files hold their rewrites')} already.")
    if flagged := result["rows_flagged"]:
        lines.append(f"{counted(flagged, 'rewrite is', 'rewrites are')} flagged. --unflagged leaves such files out.")
        lines += _list_rows(result["first_flagged"], flagged)
    if left_out := result["rows_left_out"]:
        lines.append(f"Left out {counted(left_out, 'file')}:")
        lines += _list_rows(result["first_left_out"], left_out)
    if blocked := result["rows_blocked"]:
        lines.append(f"{counted(blocked, 'file')} can't take the rewrite:")
        lines += _list_rows(result["blocked"], blocked)
    if result["edited_sources"]:
        lines.append("To rewrite the edited files as they are now, run the job with --set input.on_changed=redo.")
    if result["format"] == "patch" and result["rows"] and "://" not in folder + result["to"]:
        lines.append(f"To apply it: {shlex.join(['git', '-C', folder, 'apply', result['to']])}")
    return lines


def _describe_rows(result: dict[str, Any]) -> list[str]:
    statuses = tally(result["rows_by_status"])
    is_folder = result["format"] == "files"
    written = counted(result["rows"], "file" if is_folder else "row")
    lines = [f"Wrote {written} to {result['to']}" + (f": {statuses}." if statuses else ".")]
    if variants := result["rows_by_variant"]:
        lines.append(f"By variant: {', '.join(f'{name} {count:,}' for name, count in variants.items())}.")
    # A table has columns for the status and the flags. Files show neither, so the affected ones are listed here.
    not_ok = result["rows"] - result["rows_by_status"].get("ok", 0)
    if is_folder and not_ok:
        lines.append(f"Not fully rewritten: {counted(not_ok, 'file')}. --status ok leaves such files out.")
        lines += _list_rows(result["first_not_ok"], not_ok)
    if flagged := result["rows_flagged"]:
        lines.append(f"{counted(flagged, 'rewrite is', 'rewrites are')} flagged: {tally(result['rows_by_flag'])}.")
        if is_folder:
            lines += _list_rows(result["first_flagged"], flagged)
    if edited := result["edited_sources"]:
        lines.append(f"Left out {counted(result['rows_edited'], 'row')} of edited sources: {listing(edited, 5)}.")
    if left_out := result["rows_left_out"] - result["rows_edited"]:
        reason = "no rewrite or another status" if is_folder else "another status"
        flags = ", or with flags" if result["unflagged"] else ""
        lines.append(f"Left out {counted(left_out, 'row')} with {reason}{flags}.")
        lines += _list_rows(result["first_left_out"], left_out)
    if failed := result["rows_failed_earlier"]:
        lines.append(f"{counted(failed, 'row has', 'rows have')} no rewrite because an earlier step failed there.")
    return [*lines, *_describe_table(result)]


def _describe_table(result: dict[str, Any]) -> Iterator[str]:
    if fields := {key: name for key, name in result.get("answer_columns", {}).items() if name in result["columns"]}:
        names = (name if name == key else f"{key} as {name}" for key, name in fields.items())
        yield f"The answers' fields are columns: {listing(names)}."
        if without := result["rows_without_fields"]:
            yield f"They are empty in {counted(without, 'row')} without an answer in JSON."
    if escaped := result.get("cells_escaped"):
        yield (
            f"Put a ' before {counted(escaped, 'cell')} that a spreadsheet would run as a formula. "
            "For a program that reads the file, add --no-escape-formulas."
        )
    if card := result.get("card"):
        yield f"Wrote the card {card}. Read it before you publish it, since it shows the prompts."


def _list_rows(rows: list[dict[str, Any]], total: int) -> Iterator[str]:
    for row in rows:
        place = row["file"] if row["row"] is None else f"{row['file']}, row {row['row']}"
        place += f" ({row['rewrite']})" if "rewrite" in row else ""
        yield f"  {place}: {row.get('cause') or ', '.join([row['status'], *row['flags']])}"
    if total > len(rows):
        yield f"  and {total - len(rows):,} more; an export as CSV has every row's status and flags"
