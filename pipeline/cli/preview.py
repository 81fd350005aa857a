"""`redraft preview`, and its diffs and estimate as text."""

from typing import Any

import click
from rich.console import Console
from rich.text import Text

from ..commands.report.wording import duration, escape_controls
from ..config.job import Job
from ..errors import counted
from .options import address_option, json_option, takes_job
from .terminal import escape_unprintable, print_result, tally

_MAX_DIFF_CHARACTERS = 6000
_SOURCE_CHARACTERS = 300  # shown of a row that has no rewrite
_MARGIN = "  │ "  # so that no line of a document can be mistaken for the command's own output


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

    result = preview_job(job, **options)
    if not as_json:
        escape_unprintable()
        show_rows(result["rows"], Console(soft_wrap=True))
    print_result(result, as_json, lambda result: describe_estimate(result["estimate"]))


def show_rows(rows: list[dict[str, Any]], console: Console) -> None:
    in_colour = bool(console.color_system and not console.no_color)
    for row in rows:
        verdict = ", ".join([row["status"], *row["flags"]])
        heading = Text.assemble((escape_controls(f"{row['file']}, row {row['row']}: "), "bold"))
        console.print(heading.append(verdict, "green" if verdict == "ok" else "yellow"))
        if row["error"]:
            console.print(Text(f"  {escape_controls(row['error'])}"))
        blocks = [("prompt", Text(escape_controls(prompt), "dim")) for prompt in row.get("prompts", ())]
        if row["reasoning"]:
            blocks.append(("reasoning", Text(escape_controls(row["reasoning"]), "dim")))
        if row["output"] is not None:
            blocks.append(("changes", _diff(row, in_colour=in_colour)))
        elif row["source"].strip():
            blocks.append(("source begins", Text(escape_controls(row["source"][:_SOURCE_CHARACTERS]), "dim")))
        for title, text in blocks:
            if len(blocks) > 1 or title != "changes":
                console.print(Text(f"  {title}"))
            for line in text.split(allow_blank=True):
                console.print(Text(_MARGIN) + line)
        console.print()


def _diff(row: dict[str, Any], *, in_colour: bool) -> Text:
    from ..commands.report.diffs import short_diff, show_line_breaks

    text = Text()
    for kind, before, after in short_diff(row["source"], row["output"], _MAX_DIFF_CHARACTERS):
        if kind == "changed":
            if before:
                removed = escape_controls(show_line_breaks(before))
                text.append(removed if in_colour else f"[-{removed}-]", "red strike")
            if after:
                added = escape_controls(show_line_breaks(after))
                text.append(added if in_colour else f"{{+{added}+}}", "green underline")
        elif kind == "gap":
            text.append(f"\n[… {before} …]\n", "dim")
        else:
            text.append(escape_controls(before))
    return text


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
    flagged = f"; flags: {tally(sample['rows_by_flag'])}" if sample["rows_by_flag"] else ""
    return "\n".join([*lines, f"  rewrites  {tally(sample['rows_by_status'])}{flagged}"])


def _describe_margin(margin: int | None) -> str:
    if margin is None:
        return " (from few rows, so roughly)"
    return f" (±{margin:,})" if margin else ""


def _amount(value: float) -> str:
    return f"{value:,.4f}" if 0 < value < 0.1 else f"{value:,.2f}"
