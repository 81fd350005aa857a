"""A run's summary as text."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import click
from rich.live import Live
from rich.text import Text

from ..commands.report.wording import duration, inert
from ..config.job import Job
from ..errors import JobError, counted
from . import terminal
from .cache import describe_build
from .options import address_option, json_option, list_option, overrides_option, takes_job_loader
from .terminal import confirm_restart, errors, print_result, tally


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
                show(inert(describe_run(result)))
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


@click.command()
@takes_job_loader
@click.option("--address", required=True, metavar="URL", help="The dashboard, such as http://127.0.0.1:8265.")
@click.option("--detach", is_flag=True, help="Print the job's id, and don't follow it.")
@click.option("--attach", metavar="ID", help="Follow a job that was submitted earlier.")
@click.option("--stop", metavar="ID", help="Stop a job. It can be resumed by submitting it again.")
@click.option("--cache-build", is_flag=True, help="Run `redraft cache build` instead of the job.")
@click.option("--from", "runs", multiple=True, metavar="OUTPUT", help="For the cache build; may be repeated.")
@click.option("--corpus", multiple=True, metavar="PATH", help="For the cache build; may be repeated.")
@click.option("--shared-paths", is_flag=True, help="Every node has the job's local paths.")
@click.option("--restart", is_flag=True, help="Discard the job's earlier results first.")
@click.option("--yes", is_flag=True, help="Don't ask before --restart discards them.")
@json_option
def submit(
    load: Callable[..., Job], address: str, attach: str | None, stop: str | None, yes: bool, as_json: bool,
    **options: Any,
) -> None:  # fmt: skip
    """Run a job on a cluster through the Ray Jobs API, and follow its log.

    The job's file and this package are sent along. Ctrl-C leaves the job running.
    """
    from ..commands import submit as command

    if attach and stop:
        raise JobError("Give either --attach or --stop.")
    if attach or stop:
        result = command.attach(attach, address) if attach else command.stop(str(stop), address)
    else:
        job = load(["input", "output", "prompt"] if options["cache_build"] else [])
        if options["restart"] and not yes:
            confirm_restart(job.output.path)
        result = command.submit(job, address, **options)

    def describe(result: dict[str, Any]) -> str:
        name, state = result["submission_id"], result["state"]
        if state in ("pending", "running"):
            return f"{name} is {state}. {command.how_to_return(name, address)}"
        if "shards" in result or "published" in result:
            return describe_run(result) if "shards" in result else describe_build(result)
        return f"{name} has {state}."

    print_result(result, as_json, describe)


def describe_run(summary: dict[str, Any]) -> str:
    rows, shards = counted(summary["rows"], "row"), counted(summary["shards"], "shard")
    if "rows_to_compute" in summary:
        return (
            f"Would compute {summary['rows_to_compute']:,} of {rows}: "
            f"{summary['shards_to_compute']:,} of {shards}, on {counted(summary['workers'], 'worker')}."
        )
    lines = [
        f"{'Done' if summary['complete'] else 'Unfinished'}: {summary['rows_done']:,} of {rows}, "
        f"{summary['shards_done']:,} of {shards}, in {summary['output']}"
    ]
    if summary["rows_done"]:
        lines.append(f"  rows         {tally(summary['rows_by_status'])}")
        if summary.get("rows_flagged"):
            lines.append(f"  flagged      {counted(summary['rows_flagged'], 'row')}: {tally(summary['rows_by_flag'])}")
        lines.append(f"  tokens       {summary['prompt_tokens']:,} in, {summary['output_tokens']:,} out")
    if summary["drafted_tokens"]:
        lines.append(
            f"  speculation  {summary['tokens_per_step']:.2f} tokens a step, "
            f"{summary['acceptance_rate']:.0%} of drafts accepted"
        )
    lines += [f"  strategy     {name}: {note}" for name, note in summary.get("strategy_notes", {}).items()]
    if pauses := {name: count for name, count in summary.get("pauses_by_strategy", {}).items() if count}:
        lines.append(f"  pauses       {tally(pauses)}")
    if summary["cache_version"] or summary.get("cache_version_published"):
        used, accepted = summary["cache_version"], summary["accepted_by_level"].get("static", 0)
        parts = [f"version {used} gave {accepted:,} accepted tokens"] if used else []
        parts += [f"published version {new}"] if (new := summary.get("cache_version_published")) else []
        lines.append("  cache        " + "; ".join(parts))
    if summary["output_tokens"]:
        lines.append(
            f"  worker time  {duration(summary['worker_seconds'])}, "
            f"{summary['tokens_per_worker_second']:,.0f} tokens/s for each worker"
        )
    if summary.get("shards_computed"):
        lines.append(
            f"  this call    {counted(summary['shards_computed'], 'shard')} in {duration(summary['generate_seconds'])} "
            f"({summary['output_tokens_computed'] / summary['generate_seconds']:,.0f} tokens/s), "
            f"after {duration(summary['load_seconds'])} of loading"
        )
    elif "shards_computed" in summary:
        lines.append("  this call    nothing was left to compute")
    return "\n".join(lines)
