"""The `redraft` commands. Heavy imports wait until a command runs, so that `--help` is quick."""

import json
import signal
import sys
from typing import Any, NoReturn

import click
from click import shell_completion

from ..commands.report.wording import inert
from ..config.job import Job
from ..config.schema import job_schema
from ..errors import RedraftError, Unfinished
from . import terminal
from .bench import describe_bench
from .cache import cache
from .llamacpp import llamacpp_flags
from .options import address_option, json_option, list_option, takes_job
from .preview import preview
from .results import export, report
from .run import describe_run, retry, status, submit, verify
from .train import train_draft

_PATHS = {"[JOB]", "FILE", "OUTPUT", "PATH"}  # as help shows them


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@json_option
def completion(shell: str, as_json: bool) -> None:
    """Print the script that completes commands in a shell.

    \b
    bash, in ~/.bashrc:    eval "$(redraft completion bash)"
    zsh, in ~/.zshrc:      eval "$(redraft completion zsh)"
    fish, in config.fish:  redraft completion fish | source
    """
    kind = shell_completion.get_completion_class(shell)
    assert kind
    script = kind(click.get_current_context().find_root().command, {}, "redraft", "_REDRAFT_COMPLETE").source()
    click.echo(json.dumps({"shell": shell, "script": script}) if as_json else script)


def offer_paths(command: click.Command) -> None:
    """Once a shell has our script, it completes file names only where a parameter's type asks for them."""
    for parameter in command.params:
        if parameter.type is click.STRING and (parameter.metavar or parameter.human_readable_name) in _PATHS:
            parameter.type = click.Path(readable=False)  # checks nothing, so that URLs and globs pass
    for inner in command.commands.values() if isinstance(command, click.Group) else ():
        offer_paths(inner)


@click.command()
@json_option
def schema(as_json: bool) -> None:
    """Print a JSON Schema of the job file, for editors."""
    click.echo(json.dumps(job_schema(), indent=None if as_json else 2))


class _Commands(click.Group):
    """Ends every expected error with a few lines and its exit status, and under --json with one document too."""

    def add_command(self, cmd: click.Command, name: str | None = None) -> None:
        offer_paths(cmd)
        super().add_command(cmd, name)

    def invoke(self, context: click.Context) -> Any:
        as_json = "--json" in context.args
        terminal.show_logs()
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            return super().invoke(context)
        except RedraftError as error:
            _fail(str(error), error.exit_status, as_json, error.result if isinstance(error, Unfinished) else {})
        except KeyboardInterrupt:
            kept = " Finished work is kept. To resume, run it again: the same command goes on from there."
            _fail("Stopped." + kept * (context.invoked_subcommand in ("run", "retry", "train-draft")), 1, as_json, {})
        except Exception as error:
            if as_json and not isinstance(error, click.exceptions.Exit):
                click.echo(json.dumps({"error": str(error), "exit_status": getattr(error, "exit_code", 1)}))
            raise


def _fail(message: str, exit_status: int, as_json: bool, result: dict[str, Any]) -> NoReturn:
    if "shards_done" in result and not as_json:
        terminal.print_result(result, as_json, describe_run)
    terminal.errors.print(f"Error: {inert(message)}")
    if as_json:
        click.echo(json.dumps({"error": message, **result, "exit_status": exit_status}))
    sys.exit(exit_status)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="redraft")
def main() -> None:
    """Rewrite documents in bulk with a language model."""


@main.command()
@takes_job()
@address_option
@click.option("--dry-run", is_flag=True, help="Say what would be computed, and write nothing.")
@click.option("--restart", is_flag=True, help="Discard the job's earlier results first.")
@click.option("--yes", is_flag=True, help="Don't ask before --restart discards them.")
@json_option
@llamacpp_flags
def run(job: Job, address: str | None, dry_run: bool, restart: bool, yes: bool, as_json: bool) -> None:
    """Run a job, or resume it.

    With --input, --output, --model and --prompt, the job file may be left out.
    """
    from ..driver.plan import plan_run
    from ..driver.run import describe_plan, execute

    plan = plan_run(job, restart=restart)
    if plan.discards_earlier and not yes and not dry_run:
        terminal.confirm_restart(job.output.path)
    with terminal.progress_display() as show:
        summary = describe_plan(plan, address) if dry_run else execute(plan, address, show_progress=show)
    terminal.print_result(summary, as_json, describe_run)


@main.command()
@takes_job("output")
@list_option("--strategies", str, "NAMES", "Such as suffix,auto; a+b is a chain. Plain decoding is always included.")
@list_option("--batch-sizes", int, "SIZES", "Rows in flight, such as 1,8,64. The default is the job's.")
@click.option("--rows", default=32, show_default=True, help="Rows to sample from across the input.")
@click.option("--repeats", default=3, show_default=True, help="Timed runs of each setting.")
@click.option("--expected", metavar="COLUMN", help="Score the texts against this column's answers.")
@address_option
@json_option
@llamacpp_flags
def bench(job: Job, as_json: bool, **options: Any) -> None:
    """Compare settings on the job's own rows.

    One worker runs, in this process or at --address, and nothing but --lookup-cache-dynamic is written.
    """
    from ..commands.bench import bench as measure

    terminal.print_result(measure(job, **options), as_json, describe_bench)


for command in cache, completion, export, preview, report, retry, schema, status, submit, train_draft, verify:
    main.add_command(command)
