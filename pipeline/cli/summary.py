"""A run's summary as text."""

from typing import Any

from ..commands.report.wording import duration
from ..errors import counted
from .terminal import tally


def describe_run(summary: dict[str, Any]) -> str:
    """The summary of a run, or of a dry run."""
    rows = counted(summary["rows"], "row")
    shards = counted(summary["shards"], "shard")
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
    if cache_use := _describe_cache_use(summary):
        lines.append(f"  cache        {cache_use}")
    if summary.get("reused_tokens"):
        lines.append(f"  reused       {_describe_reuse(summary)}")
    if saved := describe_savings(summary.get("savings", {})):
        lines.append(f"  saved        {saved}")
    if summary["tokens_per_worker_second"]:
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


def _describe_reuse(summary: dict[str, Any]) -> str:
    share = summary["reused_tokens"] / (summary["prompt_tokens"] + summary["output_tokens"])
    return f"{share:.0%} of the tokens; {counted(summary['reused_rows'], 'row')} whole"


def describe_savings(savings: dict[str, dict[str, Any]]) -> str:
    """Empty if nothing was saved."""
    parts = []
    for name, own in savings.items():
        if own["tokens"]:
            time_saved = f" and {duration(own['worker_seconds'])}" if own["worker_seconds"] else ""
            parts.append(f"{name} {counted(own['tokens'], 'token')}{time_saved}")
    shows_time = any(own["tokens"] and own["worker_seconds"] for own in savings.values())
    return "; ".join(parts) + (" (worker time is an estimate)" if shows_time else "")


def _describe_cache_use(summary: dict[str, Any]) -> str:
    parts = []
    if used := summary["cache_version"]:
        by_level = summary["accepted_by_level"]  # a server doesn't tell the levels apart
        gain = f"gave {by_level.get('static', 0):,} accepted tokens" if by_level else "was used"
        parts.append(f"version {used} {gain}")
    if published := summary.get("cache_version_published"):
        parts.append(f"published version {published}")
    return "; ".join(parts)
