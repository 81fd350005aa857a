"""`redraft report`, and its result as text."""

from typing import Any

import click

from .options import json_option
from .summary import describe_run
from .terminal import print_result


@click.command("report")
@click.argument("output")
@click.option("--html", required=True, metavar="FILE", help="The page to write, such as report.html.")
@click.option("--examples", default=5, show_default=True, help="Rows to show for each flag and status; 0 shows none.")
@json_option
def report_command(output: str, html: str, examples: int, as_json: bool) -> None:
    """Write one self-contained page about a run, during or after it."""
    from ..commands.report.report import write_report

    print_result(write_report(output, html, examples=examples), as_json, _describe_report)


def _describe_report(result: dict[str, Any]) -> str:
    return f"{describe_run(result)}\nWrote {result['html']} ({result['html_bytes'] / 1000:,.0f} KB)"
