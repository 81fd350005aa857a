"""`redraft preview`."""

from typing import Any

import click
from rich.console import Console
from rich.text import Text

from ..commands.report.wording import duration, escape_controls
from ..config.job import Job
from ..errors import counted
from .options import address_option, json_option, takes_job
from .terminal import escape_unprintable, print_result, tally

_MOST_CHARACTERS = 6000
_UNUSED_SOURCE = 300  # characters to show of a row that has no rewrite
_MARGIN = "  │ "  # so that no line of a document can pass for ours


@click.command()
@takes_job("output")
@click.option("--rows", default=3, show_default=True, help="Rows to show, from across the input.")
@click.option("--show-prompt", is_flag=True, help="Show each prompt exactly as the model gets it.")
@click.option("--seconds", default=60.0, show_default=True, help="Measure the speed for about so long; 0 skips it.")
@click.option("--price", type=float, metavar="AMOUNT", help="What one worker costs for an hour.")
@address_option
@json_option
def preview(job: Job, as_json: bool, **options: Any) -> None:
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
    for row in rows:
        verdict = ", ".join([row["status"], *row["flags"]])
        heading = Text.assemble((escape_controls(f"{row['file']}, row {row['row']}: "), "bold"))
        console.print(heading.append(verdict, "green" if verdict == "ok" else "yellow"))
        if row["error"]:
            console.print(Text(f"  {escape_controls(row['error'])}"))
        blocks = [("prompt", Text(escape_controls(prompt), "dim")) for prompt in row.get("prompts", ())]
        blocks += [("reasoning", Text(escape_controls(row["reasoning"]), "dim"))] if row["reasoning"] else []
        if row["output"] is not None:
            blocks.append(("changes", _diff(row, in_colour=bool(console.color_system and not console.no_color))))
        elif row["source"].strip():
            blocks.append(("source begins", Text(escape_controls(row["source"][:_UNUSED_SOURCE]), "dim")))
        for title, text in blocks:
            if len(blocks) > 1 or title != "changes":
                console.print(Text(f"  {title}"))
            for line in text.split(allow_blank=True):
                console.print(Text(_MARGIN) + line)
        console.print()


def _diff(row: dict[str, Any], *, in_colour: bool) -> Text:
    from ..commands.report.diffs import short_diff, show_line_breaks

    text = Text()
    for kind, before, after in short_diff(row["source"], row["output"], _MOST_CHARACTERS):
        if kind == "changed":
            for words, style, form in (before, "red strike", "[-%s-]"), (after, "green underline", "{+%s+}"):
                if words:
                    text.append(("%s" if in_colour else form) % escape_controls(show_line_breaks(words)), style)
        elif kind == "gap":
            text.append(f"\n[… {before} …]\n", "dim")
        else:
            text.append(escape_controls(before))
    return text


def describe_estimate(estimate: dict[str, Any]) -> str:
    sample, margin = estimate["sample"], estimate["output_tokens_margin"]
    spread = " (from few rows, so roughly)" if margin is None else f" (±{margin:,})" if margin else ""
    lines = [
        f"Estimate for the job's {counted(estimate['rows'], 'row')}, from {sample['rows_tokenized']:,} tokenized "
        f"and {sample['rows_rewritten']:,} rewritten",
        f"  tokens    {estimate['prompt_tokens']:,} in, {estimate['output_tokens']:,} out{spread}",
        f"  too long  {counted(estimate['rows_too_long'], 'row')}; chunking.max_tokens splits long documents"
        if estimate["rows_too_long"]
        else "  too long  none in the sample",
    ]
    if workers := estimate["workers"]:
        lines.append(
            f"  time      {duration(3600 * estimate['hours'])} after loading, on {counted(workers, 'worker')} "
            f"({estimate['device']}): {_amount(estimate['worker_hours'])} worker hours"
        )
    if estimate["cost"] is not None:
        lines.append(f"  cost      {_amount(estimate['cost'])}")
    flagged = f"; flags: {tally(sample['rows_by_flag'])}" if sample["rows_by_flag"] else ""
    return "\n".join([*lines, f"  rewrites  {tally(sample['rows_by_status'])}{flagged}"])


def _amount(value: float) -> str:
    return f"{value:,.4f}" if 0 < value < 0.1 else f"{value:,.2f}"
