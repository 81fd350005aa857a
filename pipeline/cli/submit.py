"""The `redraft submit` command."""

from collections.abc import Callable
from typing import Any

import click

from ..config.job import Job
from ..errors import JobError
from .cache_report import describe_build
from .options import json_option, takes_job_loader
from .run_report import describe_run
from .terminal import confirm_restart, print_result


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
