"""`redraft export`."""

from typing import Any

import click

from . import terminal
from .options import json_option, list_option


@click.command()
@click.argument("output")
@click.option("--to", required=True, metavar="PATH", help="A .jsonl or .csv file, or else a folder.")
@click.option("--format", type=click.Choice(["jsonl", "csv", "files"]), help="The default follows the name of PATH.")
@list_option("--status", str, "NAMES", "Only the rows with these statuses, such as ok.")
@click.option("--partial", is_flag=True, help="Export what an unfinished run has so far.")
@click.option("--overwrite", is_flag=True, help="Replace files that exist, though never the run's input.")
@json_option
def export(output: str, as_json: bool, **options: Any) -> None:
    """Write a run's rewrites as JSON Lines, CSV, or files named like their sources."""
    from ..exporting.command import export as write

    terminal.print_result(write(output, **options), as_json, _describe)


def _describe(result: dict[str, Any]) -> str:
    statuses = terminal.counted(result["rows_by_status"])
    kind = "files" if result["format"] == "files" else "rows"
    lines = [f"Wrote {result['rows']:,} {kind} to {result['to']}" + (f": {statuses}." if statuses else ".")]
    if result["rows_left_out"]:
        reason = "no rewrite or another status" if kind == "files" else "another status"
        lines.append(f"Left out {result['rows_left_out']:,} rows with {reason}.")
    return "\n".join(lines)
