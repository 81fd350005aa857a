"""The cache commands' results as text."""

from datetime import datetime
from typing import Any

import click

from ..config.job import Job
from ..errors import counted, listing
from .options import address_option, json_option, takes_job
from .terminal import print_result, table

_takes_cache_job = takes_job("input", "output", "prompt")


@click.group()
def cache() -> None:
    """Look after a domain's n-gram cache.

    Of the job, these commands need only model.name and the cache section.
    """


@cache.command()
@_takes_cache_job
@click.option("--from", "runs", multiple=True, metavar="OUTPUT", help="A finished run, or a glob; may be repeated.")
@click.option("--corpus", multiple=True, metavar="PATH", help="Plain text: a file, folder or glob; may be repeated.")
@click.option("--leave-out", multiple=True, metavar="SOURCE", help="Take this run or file out, and keep it out.")
@click.option("--force", is_flag=True, help="Publish even if the new version drafts worse.")
@address_option
@json_option
def build(job: Job, as_json: bool, **options: Any) -> None:
    """Compact the cache, fold in runs and text, and publish a new version."""
    from ..commands.cache.build import build_cache

    print_result(build_cache(job, **options), as_json, describe_build)


@cache.command("list")
@_takes_cache_job
@json_option
def list_versions(job: Job, as_json: bool) -> None:
    """List the versions, and the runs that pin them."""
    from ..commands.cache import manage as upkeep

    print_result(upkeep.list_versions(job), as_json, describe_list)


@cache.command()
@_takes_cache_job
@json_option
def show(job: Job, as_json: bool) -> None:
    """Check the version that cache.version names, and list its sources."""
    from ..commands.cache import manage as upkeep

    print_result(upkeep.show(job), as_json, describe_show)


@cache.command()
@_takes_cache_job
@click.option("--from", "runs", multiple=True, metavar="OUTPUT", help="The run to replay. The default is the job's.")
@click.option("--rows", type=click.IntRange(1), default=1000, show_default=True, help="Replay the first so many.")
@json_option
def evaluate(job: Job, runs: tuple[str, ...], rows: int, as_json: bool) -> None:
    """Replay a finished run without the model, and show what each level gains."""
    from ..commands.cache import evaluation

    print_result(evaluation.evaluate(job, runs, rows), as_json, describe_evaluation)


@cache.command()
@_takes_cache_job
@click.option("--to", type=click.IntRange(1), metavar="VERSION", help="The default is the last one that differs.")
@json_option
def rollback(job: Job, to: int | None, as_json: bool) -> None:
    """Publish an earlier version's content as the newest."""
    from ..commands.cache import manage as upkeep

    print_result(upkeep.rollback(job, to), as_json, describe_version)


@cache.command()
@_takes_cache_job
@click.option("--keep", type=click.IntRange(1), default=5, show_default=True, help="The newest so many stay.")
@click.option("--release", multiple=True, metavar="OUTPUT", help="Drop the pin of this abandoned run.")
@click.option("--dry-run", is_flag=True, help="Say what would be removed.")
@json_option
def prune(job: Job, keep: int, release: tuple[str, ...], dry_run: bool, as_json: bool) -> None:
    """Remove old versions, but none that an unfinished run has pinned."""
    from ..commands.cache import manage as upkeep

    print_result(upkeep.prune(job, keep, release, dry_run), as_json, describe_prune)


@cache.command("import")
@_takes_cache_job
@click.option("--from", "file", required=True, metavar="FILE", help="A llama.cpp cache, made with this tokenizer.")
@json_option
def import_file(job: Job, file: str, as_json: bool) -> None:
    """Add a llama.cpp n-gram cache file."""
    from ..commands.cache import exchange

    print_result(exchange.import_file(job, file), as_json, describe_import)


@cache.command("export")
@_takes_cache_job
@click.option("--to", "file", required=True, metavar="FILE", help="For llama.cpp's --lookup-cache-static.")
@click.option("--dynamic", is_flag=True, help="Contexts of 1 to 4 tokens, for --lookup-cache-dynamic.")
@json_option
def export_file(job: Job, file: str, dynamic: bool, as_json: bool) -> None:
    """Write the cache as a llama.cpp n-gram cache file."""
    from ..commands.cache import exchange

    print_result(exchange.export_file(job, file, dynamic=dynamic), as_json, describe_export)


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
