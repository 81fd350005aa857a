"""The cache commands' results as text."""

from datetime import datetime
from typing import Any

from ..errors import counted, listing
from .terminal import table

Result = dict[str, Any]


def describe_version(result: Result) -> str:
    return (
        f"Version {result['version']} ({result['note']}): {counted(result['tokens'], 'token')}, "
        f"{_size(result['bytes'])}, in {result['cache']}"
    )


def describe_build(result: Result) -> str:
    kept = "Only removed what is too old. " if result["only_aged_out"] else "Kept the current version. "
    lines = [("Published. " if result["published"] else kept) + describe_version(result)]
    lines += [f"  {key:9}{listing(result[key], 5)}" for key in ("added", "removed") if result[key]]
    if skipped := [f"{label} ({why})" for label, why in result["skipped"].items()]:
        lines.append(f"  skipped  {listing(skipped, 5)}")
    if held := result["held_out"]:
        lines.append(
            f"  replay   {held['new_tokens_per_step']:.2f} tokens a step with the new version and "
            f"{held['current_tokens_per_step']:.2f} before it, on {counted(held['rows'], 'held-out row')}"
        )
    else:
        lines.append("  replay   none: no row has been held out yet; about one in 16 of a run is")
    if not result["published"]:
        lines.append("The new version drafts worse. To publish it all the same, add --force.")
    return "\n".join(lines)


def describe_list(result: Result) -> str:
    if not result["versions"]:
        return f"There is no cache in {result['cache']} yet."
    columns = {
        "version": lambda row: row["version"],
        "created": lambda row: _time(row["created_at"]),
        "tokens": lambda row: f"{row['tokens']:,}",
        "size": lambda row: _size(row["bytes"]),
        "segments": lambda row: row["segments"],
        "made by": lambda row: row["note"] + "".join(f"; pinned by {holder}" for holder in row["pinned_by"]),
    }
    return f"{result['cache']}\n{table(result['versions'], columns)}"


def describe_show(result: Result) -> str:
    columns = {
        "id": lambda row: row["id"],
        "kind": lambda row: row["kind"],
        "written": lambda row: _time(row["written_at"]),
        "tokens": lambda row: f"{row['tokens']:,}",
        "source": lambda row: row["label"],
    }
    left_out = f"\nLeft out: {listing(result['left_out'])}" if result["left_out"] else ""
    return f"{describe_version(result)}\n{table(result['sources'], columns)}{left_out}"


def describe_evaluation(result: Result) -> str:
    columns = {
        "strategy": lambda row: row["strategy"],
        "levels": lambda row: " + ".join(row["levels"]),
        "tokens a step": lambda row: f"{row['tokens_per_step']:.2f}",
        "accepted of drafted": lambda row: ", ".join(
            f"{level} {row['accepted_by_level'][level]:,}/{row['drafted_by_level'][level]:,}" for level in row["levels"]
        ),
    }
    version = f"cache version {result['cache_version']}" if result["cache_version"] else "no static level"
    size = f"{counted(result['rows'], 'row')}, {counted(result['output_tokens'], 'token')}"
    return f"{size}, {version}\n{table(result['results'], columns)}"


def describe_prune(result: Result) -> str:
    removed, kept, pinned = (listing(map(str, result[key])) or "none" for key in ("removed", "kept", "pinned"))
    verb = "Would remove" if result["dry_run"] else "Removed"
    return f"{verb} versions: {removed} ({_size(result['bytes_freed'])}). Kept: {kept}. Pinned: {pinned}."


def describe_import(result: Result) -> str:
    if result["published"]:
        return describe_version(result)
    return "Nothing was imported: the file is empty, or the cache holds it already or has left it out."


def describe_export(result: Result) -> str:
    return f"Wrote {counted(result['records'], 'context')} of version {result['version']} to {result['file']}."


def _size(size: int) -> str:
    return f"{size / 2**20:,.1f} MB" if size >= 2**20 else f"{size / 2**10:,.0f} kB"


def _time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds).strftime("%Y-%m-%d %H:%M")
