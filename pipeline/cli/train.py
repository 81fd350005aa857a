"""`redraft train-draft`, and its result as text."""

from typing import Any

import click

from ..config.job import Job
from ..errors import counted
from .options import json_option, takes_job
from .terminal import print_result


@click.command("train-draft")
@takes_job("input", "output", "prompt")
@click.option("--from", "runs", multiple=True, metavar="OUTPUT", help="A finished run, or a glob; may be repeated.")
@click.option("--to", required=True, metavar="PATH", help="The head's folder.")
@click.option("--epochs", default=8, show_default=True, help="Passes over the rows.")
@click.option("--rows", default=50_000, show_default=True, help="Learn from at most so many.")
@click.option("--restart", is_flag=True, help="Replace the head or the training that the folder holds.")
@json_option
def train_draft_command(job: Job, as_json: bool, **options: Any) -> None:
    """Train an EAGLE-3 head on finished runs.

    It runs in this process. If it is stopped, the same command goes on from its last checkpoint.
    """
    from ..commands.train.train import train_draft

    print_result(train_draft(job, **options), as_json, _describe_training)


def _describe_training(result: dict[str, Any]) -> str:
    rows = counted(result["rows"], "row")
    epochs = counted(result["epochs"], "epoch")
    lines = [f"Trained on {rows} ({counted(result['tokens'], 'token')}) for {epochs}."]
    if result["left_out"]:
        lines.append(f"Left out {counted(result['left_out'], 'row or piece', 'rows or pieces')}; the warnings say why.")
    if result["accuracy_by_depth"]:
        shares = ", ".join(f"{share:.0%}" for share in result["accuracy_by_depth"])
        lines.append(f"Right guesses by depth, on {counted(result['held_out_rows'], 'held-out row')}: {shares}.")
    return "\n".join([*lines, "", "For the job file:", "", "speculation:", f"  eagle3_head: {result['head']}"])
