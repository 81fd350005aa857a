"""The commands that start, check and follow a run."""

import shlex
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import click
from rich.live import Live
from rich.text import Text

from ..commands.report.wording import escape_controls
from ..config.job import Job
from ..errors import JobError, counted
from .cache import describe_build
from .llamacpp import llamacpp_flags
from .options import address_option, json_option, list_option, overrides_option, takes_job, takes_job_loader
from .summary import describe_run
from .terminal import confirm_restart, print_result, progress_display, stderr

_MAX_IDLE_POLLS = 30  # after so many polls without a change or a driver, `--watch` takes the run for stopped


@click.command("run")
@takes_job()
@address_option
@click.option("--dry-run", is_flag=True, help="Say what would be computed, and write nothing.")
@click.option("--restart", is_flag=True, help="Discard the job's earlier results first.")
@click.option("--yes", is_flag=True, help="Don't ask before --restart discards them.")
@json_option
@llamacpp_flags
def run_command(job: Job, address: str | None, dry_run: bool, restart: bool, yes: bool, as_json: bool) -> None:
    """Run a job, or resume it.

    With --input, --output, --model and --prompt, the job file may be left out.
    """
    from ..cluster.start import preload
    from ..worker.imports import worker_modules

    with preload([] if dry_run else worker_modules(job), address) as forkserver:
        from ..driver.plan import plan_run
        from ..driver.run import describe_plan, execute

        plan = plan_run(job, restart=restart)
        if plan.discards_earlier and not yes and not dry_run:
            confirm_restart(job.output.path)
        with progress_display() as show:
            if dry_run:
                summary = describe_plan(plan, address)
            else:
                summary = execute(plan, address, show_progress=show, forkserver=forkserver)
    print_result(summary, as_json, describe_run)
    if not as_json and not dry_run and summary["rows"] and all(file.format == "text" for file in plan.input.files):
        export = escape_controls(shlex.join(["redraft", "export", job.output.path]))
        click.echo(f"Next, write a folder:  {export} --to rewritten/")
        if not job.has_several_rewrites:
            click.echo(f"Or read the changes:   {export} --to edits.patch\nOr write them back:    {export} --in-place")


@click.command("retry")
@click.argument("output")
@list_option("--status", str, "NAMES", "Rows with these statuses. The default is those that failed or were cut.")
@list_option("--flag", str, "NAMES", "Rows with these flags.")
@overrides_option
@address_option
@click.option("--dry-run", is_flag=True, help="Count the rows, and write nothing.")
@json_option
def retry_command(
    output: str,
    status: list[str],
    flag: list[str],
    overrides: dict[str, Any],
    address: str | None,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Run again the rows that failed or were cut.

    --set changes the run's job for these rows alone, as in --set sampling.max_new_tokens=2000.
    """
    from ..commands.retry import retry_rows

    with progress_display() as show:
        result = retry_rows(
            output, overrides, statuses=status, flags=flag, address=address, dry_run=dry_run, show_progress=show
        )
    print_result(result, as_json, _describe_retried)


@click.command("verify")
@click.argument("output")
@click.option("--recompute", default=0, metavar="N", help="Decode N rows again without speculation, and compare.")
@overrides_option
@address_option
@json_option
def verify_command(output: str, as_json: bool, **options: Any) -> None:
    """Prove that each input row is there once.

    It reads every part. After it has found a damaged one, `redraft run` makes that again.
    """
    from ..commands.verify import verify

    print_result(verify(output, **options), as_json, _describe_verified)


@click.command("status")
@click.argument("output")
@click.option("--watch", is_flag=True, help="Keep looking until the run ends.")
@click.option(
    "--interval", type=click.FloatRange(0.01, 3600), default=2, show_default=True, help="Seconds between two looks."
)
@json_option
def status_command(output: str, watch: bool, interval: float, as_json: bool) -> None:
    """Show a run's progress and speed, during or after it."""
    from ..output.status import status

    result = status(output)
    if watch:
        result = _watch(output, result, interval)
    print_result(result, as_json, describe_run)
    if watch and not result["complete"]:
        sys.exit(1)


@click.command("submit")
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
def submit_command(
    load: Callable[..., Job],
    address: str,
    attach: str | None,
    stop: str | None,
    yes: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Run a job on a cluster through the Ray Jobs API, and follow its log.

    The job's file and this package are sent along. Ctrl-C leaves the job running.
    """
    from ..commands import submit as jobs

    if attach and stop:
        raise JobError("Give either --attach or --stop.")
    if attach:
        result = jobs.attach(attach, address)
    elif stop:
        result = jobs.stop(stop, address)
    else:
        job = load(["input", "output", "prompt"] if options["cache_build"] else [])
        if options["restart"] and not yes:
            confirm_restart(job.output.path)
        result = jobs.submit(job, address, **options)

    def describe(result: dict[str, Any]) -> str:
        name = result["submission_id"]
        state = result["state"]
        if state in ("pending", "running"):
            return f"{name} is {state}. {jobs.how_to_return(name, address)}"
        if "shards" in result:
            return describe_run(result)
        if "published" in result:
            return describe_build(result)
        return f"{name} has {state}."

    print_result(result, as_json, describe)


def _watch(output: str, summary: dict[str, Any], interval: float) -> dict[str, Any]:
    """Poll until the run completes or stops, or the user interrupts. Returns the last summary."""
    from ..output.folder import OutputFolder
    from ..output.status import status

    idle_polls = 0
    poll_seconds = 0.0
    with _status_display() as show, suppress(KeyboardInterrupt):
        while idle_polls < _MAX_IDLE_POLLS and not summary["complete"]:
            show(escape_controls(describe_run(summary)))
            time.sleep(max(interval, 4 * poll_seconds))  # polling a large run reads thousands of footers
            previous = summary
            started = time.monotonic()
            summary = status(output)
            poll_seconds = time.monotonic() - started
            is_idle = summary == previous and not OutputFolder(output).has_driver()
            idle_polls = idle_polls + 1 if is_idle else 0
    return summary


@contextmanager
def _status_display() -> Iterator[Callable[[str], None]]:
    """A terminal shows the whole summary in place. A log gets its first line whenever that changes."""
    if stderr.is_terminal:
        with Live(console=stderr, transient=True, auto_refresh=False) as live:
            yield lambda text: live.update(Text(text), refresh=True)
        return
    last_line = ""

    def show(text: str) -> None:
        nonlocal last_line
        line = text.partition("\n")[0]
        if line != last_line:
            last_line = line
            stderr.print(line)

    yield show


def _describe_retried(result: dict[str, Any]) -> str:
    rows = counted(result["rows_retried"], "row")
    if "dry_run" in result:
        return f"Would retry {rows}."
    return f"Retried {rows}.\n{describe_run(result)}"


def _describe_verified(result: dict[str, Any]) -> str:
    lines = [f"Each row is there once: {counted(result['rows'], 'row')} in {counted(result['shards'], 'sound part')}."]
    recomputed = result["recomputed"]
    if rows := recomputed["rows"]:
        lines.append(f"Decoded {counted(rows, 'row')} again: {recomputed['equal']:,} equal.")
        if ties := recomputed["near_tie"]:
            lines.append(f"{counted(ties, 'row differs', 'rows differ')} only at a near tie, which rounding decides.")
    return "\n".join(lines)
