"""`redraft preview`, and its estimate as text."""

from typing import Any

import click
from rich.console import Console

from ..commands.report.wording import duration
from ..config.job import Job
from ..errors import counted
from .options import address_option, json_option, takes_job
from .summary import describe_savings
from .terminal import escape_unprintable, print_result, table, tally


@click.command("preview")
@takes_job("output")
@click.option("--rows", default=3, show_default=True, help="Rows to show, from across the input.")
@click.option("--show-prompt", is_flag=True, help="Show each prompt exactly as the model gets it.")
@click.option("--seconds", default=60.0, show_default=True, help="Measure the speed for about so long; 0 skips it.")
@click.option("--price", type=float, metavar="AMOUNT", help="What one worker costs for an hour.")
@address_option
@json_option
def preview_command(job: Job, as_json: bool, **options: Any) -> None:
    """Rewrite a few rows, show what changed, and estimate the whole job.

    Nothing is written, and the job needs no output.
    """
    from ..commands.preview import preview_job
    from .preview_rows import show_rows

    result = preview_job(job, **options)
    if not as_json:
        escape_unprintable()
        show_rows(result["rows"], Console(soft_wrap=True))
    print_result(result, as_json, lambda result: describe_estimate(result["estimate"]))


def describe_estimate(estimate: dict[str, Any]) -> str:
    sample = estimate["sample"]
    margin = _describe_margin(estimate["output_tokens_margin"])
    lines = [
        f"Estimate for the job's {counted(estimate['rows'], 'row')}, from {sample['rows_tokenized']:,} tokenized "
        f"and {sample['rows_rewritten']:,} rewritten",
        f"  tokens    {estimate['prompt_tokens']:,} in, {estimate['output_tokens']:,} out{margin}",
    ]
    if too_long := estimate["rows_too_long"]:
        lines.append(f"  too long  {counted(too_long, 'row')}; chunking.max_tokens splits long documents")
    else:
        lines.append("  too long  none in the sample")
    if workers := estimate["workers"]:
        lines.append(
            f"  time      {duration(3600 * estimate['hours'])} after loading, on {counted(workers, 'worker')} "
            f"({estimate['device']}): {_amount(estimate['worker_hours'])} worker hours"
        )
    if estimate["cost"] is not None:
        lines.append(f"  cost      {_amount(estimate['cost'])}")
    if saved := describe_savings(estimate["savings"]):
        lines.append(f"  saved     {saved}")
    lines.append(f"  rewrites  {_describe_outcomes(sample)}")
    if len(estimate["variants"]) > 1:
        lines += ["", _describe_variants(estimate["variants"])]
    return "\n".join(lines)


def _describe_variants(variants: list[dict[str, Any]]) -> str:
    columns = {
        "variant": lambda own: own["name"],
        "tokens out": lambda own: f"{own['mean_output_tokens']:,.0f}",
        "of the work": lambda own: f"{own['share_of_work']:.0%}",
    }
    if variants[0]["worker_hours"] is not None:
        columns["worker hours"] = lambda own: _amount(own["worker_hours"])
    if variants[0]["cost"] is not None:
        columns["cost"] = lambda own: _amount(own["cost"])
    return table(variants, {**columns, "rewrites": _describe_outcomes})


def _describe_outcomes(rows: dict[str, Any]) -> str:
    flagged = f"; flags: {tally(rows['rows_by_flag'])}" if rows["rows_by_flag"] else ""
    return tally(rows["rows_by_status"]) + flagged


def _describe_margin(margin: int | None) -> str:
    if margin is None:
        return " (from few rows, so roughly)"
    return f" (±{margin:,})" if margin else ""


def _amount(value: float) -> str:
    return f"{value:,.4f}" if 0 < value < 0.1 else f"{value:,.2f}"
