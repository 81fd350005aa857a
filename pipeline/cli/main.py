"""The `redraft` commands. Heavy imports wait until a command runs, so that `--help` is quick."""

import json
import signal
import sys
from typing import Any, NoReturn

import click

from ..config.job import Job
from ..errors import JobError, RedraftError
from ..report.wording import inert
from . import terminal
from .bench_report import describe_bench
from .cache import cache
from .completion import completion, offer_paths
from .options import json_option, list_option, takes_job
from .preview import preview
from .report import report
from .status import status


class _Commands(click.Group):
    """Ends every expected error with a few lines and its exit status, and under --json with one document too."""

    def add_command(self, cmd: click.Command, name: str | None = None) -> None:
        offer_paths(cmd)
        super().add_command(cmd, name)

    def invoke(self, context: click.Context) -> Any:
        as_json = "--json" in context.args
        terminal.show_logs()
        try:
            return super().invoke(context)
        except RedraftError as error:
            _fail(str(error), error.exit_status, as_json)
        except KeyboardInterrupt:
            kept = " Finished shards are kept; the same command goes on from there."
            _fail("Stopped." + (kept if context.invoked_subcommand == "run" else ""), 1, as_json)
        except Exception as error:
            if as_json and not isinstance(error, click.exceptions.Exit):
                click.echo(json.dumps({"error": str(error), "exit_status": getattr(error, "exit_code", 1)}))
            raise


def _fail(message: str, exit_status: int, as_json: bool) -> NoReturn:
    terminal.errors.print(f"Error: {inert(message)}")
    if as_json:
        click.echo(json.dumps({"error": message, "exit_status": exit_status}))
    sys.exit(exit_status)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="redraft")
def main() -> None:
    """Rewrite documents in bulk with a language model."""


@main.command()
@takes_job()
@click.option("--address", metavar="HOST:PORT", help="Join this Ray cluster instead of starting Ray here.")
@click.option("--dry-run", is_flag=True, help="Say what would be computed, and write nothing.")
@click.option("--restart", is_flag=True, help="Discard the job's earlier results first.")
@click.option("--yes", is_flag=True, help="Don't ask before --restart discards them.")
@json_option
def run(job: Job, address: str | None, dry_run: bool, restart: bool, yes: bool, as_json: bool) -> None:
    """Run a job, or resume it.

    With --input, --output, --model and --prompt, the job file may be left out.
    """
    from ..batch.driver import execute
    from ..batch.preparation import prepare

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    prepared = prepare(job, restart=restart)
    if prepared.discards and not yes and not dry_run:
        _confirm(f"Discard the results in {job.output.path}?")
    with terminal.progress_display() as show:
        summary = execute(prepared, address, dry_run=dry_run, on_progress=show)
    terminal.print_result(summary, as_json, terminal.describe_run)


@main.command()
@takes_job("output")
@list_option("--strategies", str, "NAMES", "Such as suffix,auto; a+b is a chain. Plain decoding is always included.")
@list_option("--batch-sizes", int, "SIZES", "Rows in flight, such as 1,8,64. The default is the job's.")
@click.option("--rows", default=32, show_default=True, help="Rows to sample from across the input.")
@click.option("--repeats", default=3, show_default=True, help="Timed runs of each setting.")
@click.option("--expected", metavar="COLUMN", help="Score the texts against this column's answers.")
@json_option
def bench(job: Job, as_json: bool, **options: Any) -> None:
    """Compare settings on the job's own rows.

    One worker runs in this process, and nothing is written.
    """
    from ..benchmark.command import bench as measure

    terminal.print_result(measure(job, **options), as_json, describe_bench)


main.add_command(cache)
main.add_command(completion)
main.add_command(preview)
main.add_command(report)
main.add_command(status)


def _confirm(question: str) -> None:
    try:
        confirmed = click.confirm(question, err=True)
    except click.Abort:
        confirmed = False
    if not confirmed:
        raise JobError("Nothing was discarded. To restart without a question, add --yes.")
