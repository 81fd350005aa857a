"""`redraft bench`, and its results as a table."""

from collections.abc import Callable
from typing import Any

import click

from ..config.job import Job
from ..errors import counted
from .llamacpp import llamacpp_flags
from .options import address_option, json_option, list_option, takes_job
from .terminal import print_result, table, tally

_COLUMNS: dict[str, Callable[[dict[str, Any]], str]] = {
    "strategy": lambda row: row["strategy"],
    "batch": lambda row: str(row["batch_size"]),
    "tokens/s": lambda row: f"{row['tokens_per_second']:,.1f}",
    "min-max": lambda row: f"{row['tokens_per_second_min']:,.0f}-{row['tokens_per_second_max']:,.0f}",
    "speed-up": lambda row: f"{row['speedup']:.2f}x",
    "first token": lambda row: f"{row['first_token_seconds']:.2f} s",
    "row time": lambda row: f"{row['generation_seconds']:.2f} s",
    "all rows": lambda row: f"{row['seconds']:.2f} s",
    "tokens": lambda row: f"{row['output_tokens']:,}",
    "a step": lambda row: f"{row['tokens_per_step']:.2f}",
    "accepted": lambda row: _percent(row["acceptance_rate"]),
    "same text": lambda row: str(row["equal_to_plain"]),
}
_SCORE_COLUMNS: dict[str, Callable[[dict[str, Any]], str]] = {
    "exact": lambda row: f"{row['score']['exact']}/{row['score']['rows']}",
    "similarity": lambda row: _percent(row["score"]["similarity"]),
}


@click.command("bench")
@takes_job("output")
@list_option("--strategies", str, "NAMES", "Such as suffix,auto; a+b is a chain. Plain decoding is always included.")
@list_option("--batch-sizes", int, "SIZES", "Rows in flight, such as 1,8,64. The default is the job's.")
@click.option("--rows", default=32, show_default=True, help="Rows to sample from across the input.")
@click.option("--repeats", default=3, show_default=True, help="Timed runs of each setting.")
@click.option("--expected", metavar="COLUMN", help="Score the texts against this column's answers.")
@address_option
@json_option
@llamacpp_flags
def bench_command(job: Job, as_json: bool, **options: Any) -> None:
    """Compare settings on the job's own rows.

    One worker runs, in this process or at --address, and nothing but --lookup-cache-dynamic is written.
    """
    from ..commands.bench import bench

    print_result(bench(job, **options), as_json, _describe_bench)


def _describe_bench(result: dict[str, Any]) -> str:
    columns = _COLUMNS | (_SCORE_COLUMNS if result["settings"][0]["score"] else {})
    device = counted(result["threads"], "CPU thread") if result["device"] == "cpu" else result["device"]
    left_out = f" (left out: {tally(result['rows_left_out'])})" if result["rows_left_out"] else ""
    return "\n".join(
        [
            f"{result['model']} on {device}, loaded in {result['load_seconds']:.1f} s",
            f"{counted(result['rows'], 'row')}{left_out}, medians of {result['repeats']}. "
            "Speed-up and text are against plain decoding (none) at the same batch size.",
            "",
            table(result["settings"], columns),
            "",
            "The fastest, for the job file:",
            "",
            result["job_lines"].rstrip(),
        ]
    )


def _percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.0%}"
