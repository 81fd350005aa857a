"""The `redraft verify` and `redraft retry` commands."""

from typing import Any

import click

from ..errors import counted
from . import terminal
from .options import address_option, json_option, list_option, overrides_option
from .run_report import describe_run


@click.command()
@click.argument("output")
@click.option("--recompute", default=0, metavar="N", help="Decode N rows again without speculation, and compare.")
@overrides_option
@address_option
@json_option
def verify(output: str, as_json: bool, **options: Any) -> None:
    """Prove that each input row is there once.

    It reads every part. After it has found a damaged one, `redraft run` makes that again.
    """
    from ..commands.verify import verify as check

    terminal.print_result(check(output, **options), as_json, _describe_verified)


@click.command()
@click.argument("output")
@list_option("--status", str, "NAMES", "Rows with these statuses. The default is those that failed or were cut.")
@list_option("--flag", str, "NAMES", "Rows with these flags.")
@overrides_option
@address_option
@click.option("--dry-run", is_flag=True, help="Count the rows, and write nothing.")
@json_option
def retry(
    output: str, status: list[str], flag: list[str], overrides: dict[str, Any], address: str | None, dry_run: bool,
    as_json: bool,
) -> None:  # fmt: skip
    """Run again the rows that failed or were cut.

    --set changes the run's job for these rows alone, as in --set sampling.max_new_tokens=2000.
    """
    from ..commands.retry import retry_rows

    with terminal.progress_display() as show:
        result = retry_rows(
            output, overrides, statuses=status, flags=flag, address=address, dry_run=dry_run, show_progress=show
        )
    terminal.print_result(result, as_json, _describe_retried)


def _describe_verified(result: dict[str, Any]) -> str:
    lines = [f"Each row is there once: {counted(result['rows'], 'row')} in {counted(result['shards'], 'sound part')}."]
    if rows := (recomputed := result["recomputed"])["rows"]:
        lines.append(f"Decoded {counted(rows, 'row')} again: {recomputed['equal']:,} equal.")
        if ties := recomputed["near_tie"]:
            lines.append(f"{counted(ties, 'row parts', 'rows part')} at a near tie, which rounding decides.")
    return "\n".join(lines)


def _describe_retried(result: dict[str, Any]) -> str:
    rows = counted(result["rows_retried"], "row")
    return f"Would retry {rows}." if "dry_run" in result else f"Retried {rows}.\n{describe_run(result)}"
