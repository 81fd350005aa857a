"""`redraft status`, once or until the run ends."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import click
from rich.live import Live
from rich.text import Text

from ..commands.report.wording import escape_controls
from .options import json_option
from .run_report import describe_run
from .terminal import errors, print_result

_CLOSING_LOOKS = 30  # without a change or a driver, after which the run counts as stopped


@click.command()
@click.argument("output")
@click.option("--watch", is_flag=True, help="Keep looking until the run ends.")
@click.option(
    "--interval", type=click.FloatRange(0.01, 3600), default=2, show_default=True, help="Seconds between two looks."
)
@json_option
def status(output: str, watch: bool, interval: float, as_json: bool) -> None:
    """Show a run's progress and speed, during or after it."""
    from ..output import status as summary
    from ..output.folder import OutputFolder

    result = summary.status(output)
    if watch:
        with _display() as show, suppress(KeyboardInterrupt):
            looks_left, reading_seconds = _CLOSING_LOOKS, 0.0
            while looks_left and not result["complete"]:
                show(escape_controls(describe_run(result)))
                time.sleep(max(interval, 4 * reading_seconds))  # a look at a large run reads thousands of footers
                started = time.monotonic()
                before, result = result, summary.status(output)
                reading_seconds = time.monotonic() - started
                is_still = result == before and not OutputFolder(output).has_driver()
                looks_left = looks_left - 1 if is_still else _CLOSING_LOOKS
    print_result(result, as_json, describe_run)
    if watch and not result["complete"]:
        sys.exit(1)


@contextmanager
def _display() -> Iterator[Callable[[str], None]]:
    """The whole summary in place on a terminal, and its first line in a log whenever that changes."""
    if errors.is_terminal:
        with Live(console=errors, transient=True, auto_refresh=False) as live:
            yield lambda text: live.update(Text(text), refresh=True)
        return
    last = ""

    def show(text: str) -> None:
        nonlocal last
        if (line := text.partition("\n")[0]) != last:
            errors.print(last := line)

    yield show
