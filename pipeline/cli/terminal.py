"""What a person sees: progress and logs on standard error, summaries on standard output."""

import io
import json
import logging
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click
from rich import progress as rich_progress
from rich.console import Console

from ..commands.report.wording import escape_controls
from ..errors import JobError

if TYPE_CHECKING:
    from ..driver.driver import Progress

_LOG_EVERY_SECONDS = 15
_LOADING = "Loading the model"

stderr = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def print_result(result: dict[str, Any], as_json: bool, describe: Callable[[dict[str, Any]], str]) -> None:
    """Print a command's result as JSON, or as the text that `describe` makes of it."""
    escape_unprintable()
    click.echo(json.dumps(result, indent=2) if as_json else escape_controls(describe(result)))


def escape_unprintable() -> None:
    """Documents and their names may have characters that standard output's encoding lacks."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def table(rows: Sequence[Mapping[str, Any]], columns: Mapping[str, Callable[[Any], object]]) -> str:
    """`columns` maps each title to a function that gives a row's cell. All but the last are aligned right."""
    cells = [[title, *(str(show(row)) for row in rows)] for title, show in columns.items()]
    padded = [[cell.rjust(max(map(len, column))) for cell in column] for column in cells[:-1]]
    return "\n".join(map("  ".join, zip(*padded, cells[-1], strict=True)))


def tally(counts: Mapping[str, int]) -> str:
    """Such as "1,200 ok, 3 too_long"."""
    return ", ".join(f"{count:,} {name}" for name, count in counts.items())


def confirm_restart(output: str) -> None:
    try:
        confirmed = click.confirm(f"Discard the results in {output}?", err=True)
    except click.Abort:
        confirmed = False
    if not confirmed:
        raise JobError("Nothing was discarded. To restart without a question, add --yes.")


def show_logs() -> None:
    logger = logging.getLogger(__name__.partition(".")[0])
    logger.handlers = [_LogHandler()]
    logger.setLevel(logging.INFO)


class _LogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno >= logging.WARNING
        message = escape_controls(record.getMessage())
        stderr.print(f"Warning: {message}" if is_warning else message, style="yellow" if is_warning else None)


@contextmanager
def progress_display() -> Iterator[Callable[["Progress"], None]]:
    """A bar on a terminal, and a line now and then in a log."""
    if not stderr.is_terminal:
        yield _line_printer()
        return
    columns = (
        rich_progress.SpinnerColumn(),
        "{task.description}",
        rich_progress.BarColumn(),
        rich_progress.MofNCompleteColumn(),
        "{task.fields[speed]}",
        rich_progress.TimeRemainingColumn(),
    )
    with rich_progress.Progress(
        *columns, console=stderr, transient=True, refresh_per_second=4, speed_estimate_period=600
    ) as display:
        task = display.add_task("Starting", total=None, speed="")

        def show(progress: "Progress") -> None:
            phase = _LOADING if progress.seconds is None else "Rewriting"
            display.update(
                task, description=phase, total=progress.rows, completed=progress.rows_done, speed=_speed(progress)
            )

        yield show


def _line_printer() -> Callable[["Progress"], None]:
    shown_at = 0.0
    was_loading = False

    def show(progress: "Progress") -> None:
        nonlocal shown_at, was_loading
        loading = progress.seconds is None
        if loading and not was_loading:
            stderr.print(_LOADING)
        elif not loading and (was_loading or time.monotonic() - shown_at > _LOG_EVERY_SECONDS):
            stderr.print(f"Rewriting: {progress.rows_done:,}/{progress.rows:,} rows {_speed(progress)}".rstrip())
            shown_at = time.monotonic()
        was_loading = loading

    return show


def _speed(progress: "Progress") -> str:
    if not progress.seconds or not progress.output_tokens:
        return ""
    return f"{progress.output_tokens / progress.seconds:,.0f} tokens/s"
