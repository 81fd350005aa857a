"""The `redraft` command group: error handling, shell completion and the job file's schema.

Every command in this package imports its implementation only when it runs, so that `--help` is quick.
"""

import json
import signal
import sys
from typing import Any, NoReturn

import click
from click import shell_completion

from ..commands.report.wording import escape_controls
from ..config.schema import job_schema
from ..errors import RedraftError, Unfinished
from .bench import bench_command
from .cache import cache_group
from .export import export_command
from .options import json_option
from .preview import preview_command
from .report import report_command
from .run import retry_command, run_command, status_command, submit_command, verify_command
from .summary import describe_run
from .terminal import print_result, show_logs, stderr
from .train import train_draft_command

_PATH_METAVARS = {"[JOB]", "FILE", "OUTPUT", "PATH"}
_RESUMABLE_COMMANDS = ("run", "retry", "train-draft")


class _MainGroup(click.Group):
    """Reports an expected error in a few lines, with its exit status. With --json, it prints a JSON document too."""

    def add_command(self, cmd: click.Command, name: str | None = None) -> None:
        _enable_path_completion(cmd)
        super().add_command(cmd, name)

    def invoke(self, context: click.Context) -> Any:
        as_json = "--json" in context.args
        show_logs()
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            return super().invoke(context)
        except RedraftError as error:
            result = error.result if isinstance(error, Unfinished) else {}
            _fail(str(error), error.exit_status, as_json, result)
        except KeyboardInterrupt:
            message = "Stopped."
            if context.invoked_subcommand in _RESUMABLE_COMMANDS:
                message += " Finished work is kept. To resume, run it again: the same command goes on from there."
            _fail(message, 1, as_json, {})
        except Exception as error:
            if as_json and not isinstance(error, click.exceptions.Exit):
                click.echo(json.dumps({"error": str(error), "exit_status": getattr(error, "exit_code", 1)}))
            raise


@click.group(cls=_MainGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="redraft")
def main() -> None:
    """Rewrite documents in bulk with a language model."""


@click.command("completion")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@json_option
def completion_command(shell: str, as_json: bool) -> None:
    """Print the script that completes commands in a shell.

    \b
    bash, in ~/.bashrc:    eval "$(redraft completion bash)"
    zsh, in ~/.zshrc:      eval "$(redraft completion zsh)"
    fish, in config.fish:  redraft completion fish | source
    """
    script_class = shell_completion.get_completion_class(shell)
    assert script_class
    root = click.get_current_context().find_root().command
    script = script_class(root, {}, "redraft", "_REDRAFT_COMPLETE").source()
    click.echo(json.dumps({"shell": shell, "script": script}) if as_json else script)


@click.command("schema")
@json_option
def schema_command(as_json: bool) -> None:
    """Print a JSON Schema of the job file, for editors."""
    click.echo(json.dumps(job_schema(), indent=None if as_json else 2))


def _fail(message: str, exit_status: int, as_json: bool, result: dict[str, Any]) -> NoReturn:
    if "shards_done" in result and not as_json:
        print_result(result, as_json, describe_run)
    stderr.print(f"Error: {escape_controls(message)}")
    if as_json:
        click.echo(json.dumps({"error": message, **result, "exit_status": exit_status}))
    sys.exit(exit_status)


def _enable_path_completion(command: click.Command) -> None:
    """With click's completion script, a shell completes file names only for parameters of type `Path`."""
    for parameter in command.params:
        metavar = parameter.metavar or parameter.human_readable_name
        if parameter.type is click.STRING and metavar in _PATH_METAVARS:
            parameter.type = click.Path(readable=False)  # checks nothing, so that URLs and globs pass
    if isinstance(command, click.Group):
        for subcommand in command.commands.values():
            _enable_path_completion(subcommand)


main.add_command(run_command)
main.add_command(retry_command)
main.add_command(verify_command)
main.add_command(status_command)
main.add_command(submit_command)
main.add_command(preview_command)
main.add_command(bench_command)
main.add_command(export_command)
main.add_command(report_command)
main.add_command(cache_group)
main.add_command(train_draft_command)
main.add_command(completion_command)
main.add_command(schema_command)
