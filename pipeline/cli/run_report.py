"""A run's summary as text."""

from typing import Any

from ..commands.report.wording import duration
from ..errors import counted
from .terminal import tally


def describe_run(summary: dict[str, Any]) -> str:
    rows, shards = counted(summary["rows"], "row"), counted(summary["shards"], "shard")
    if "rows_to_compute" in summary:
        return (
            f"Would compute {summary['rows_to_compute']:,} of {rows}: "
            f"{summary['shards_to_compute']:,} of {shards}, on {counted(summary['workers'], 'worker')}."
        )
    lines = [
        f"{'Done' if summary['complete'] else 'Unfinished'}: {summary['rows_done']:,} of {rows}, "
        f"{summary['shards_done']:,} of {shards}, in {summary['output']}"
    ]
    if summary["rows_done"]:
        lines.append(f"  rows         {tally(summary['rows_by_status'])}")
        if summary.get("rows_flagged"):
            lines.append(f"  flagged      {counted(summary['rows_flagged'], 'row')}: {tally(summary['rows_by_flag'])}")
        lines.append(f"  tokens       {summary['prompt_tokens']:,} in, {summary['output_tokens']:,} out")
    if summary["drafted_tokens"]:
        lines.append(
            f"  speculation  {summary['tokens_per_step']:.2f} tokens a step, "
            f"{summary['acceptance_rate']:.0%} of drafts accepted"
        )
    lines += [f"  strategy     {name}: {note}" for name, note in summary.get("strategy_notes", {}).items()]
    if pauses := {name: count for name, count in summary.get("pauses_by_strategy", {}).items() if count}:
        lines.append(f"  pauses       {tally(pauses)}")
    if summary["cache_version"] or summary.get("cache_version_published"):
        used, accepted = summary["cache_version"], summary["accepted_by_level"].get("static", 0)
        parts = [f"version {used} gave {accepted:,} accepted tokens"] if used else []
        parts += [f"published version {new}"] if (new := summary.get("cache_version_published")) else []
        lines.append("  cache        " + "; ".join(parts))
    if summary["output_tokens"]:
        lines.append(
            f"  worker time  {duration(summary['worker_seconds'])}, "
            f"{summary['tokens_per_worker_second']:,.0f} tokens/s for each worker"
        )
    if summary.get("shards_computed"):
        lines.append(
            f"  this call    {counted(summary['shards_computed'], 'shard')} in {duration(summary['generate_seconds'])} "
            f"({summary['output_tokens_computed'] / summary['generate_seconds']:,.0f} tokens/s), "
            f"after {duration(summary['load_seconds'])} of loading"
        )
    elif "shards_computed" in summary:
        lines.append("  this call    nothing was left to compute")
    return "\n".join(lines)
