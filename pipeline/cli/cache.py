"""The `redraft cache` commands, and their results as text."""

from datetime import datetime
from typing import Any

import click

from ..commands.report.wording import share
from ..config.job import Job
from ..errors import counted, listing
from .options import address_option, json_option, takes_job
from .terminal import print_result, table

Result = dict[str, Any]

_takes_cache_job = takes_job("input", "output", "prompt")


@click.group("cache")
def cache_group() -> None:
    """Look after a domain's cache of n-grams and results.

    Of the job, these commands need only model.name and the cache section.
    """


@cache_group.command("build")
@_takes_cache_job
@click.option("--from", "runs", multiple=True, metavar="OUTPUT", help="A finished run, or a glob; may be repeated.")
@click.option("--corpus", multiple=True, metavar="PATH", help="Plain text: a file, folder or glob; may be repeated.")
@click.option("--leave-out", multiple=True, metavar="SOURCE", help="Take this run or file out, and keep it out.")
@click.option("--force", is_flag=True, help="Publish even if the new version drafts worse.")
@address_option
@json_option
def build_command(job: Job, as_json: bool, **options: Any) -> None:
    """Compact the cache, fold in runs and text, and publish a new version."""
    from ..commands.cache.build import build_cache

    print_result(build_cache(job, **options), as_json, describe_build)


@cache_group.command("list")
@_takes_cache_job
@json_option
def list_command(job: Job, as_json: bool) -> None:
    """List the versions, and the runs that pin them."""
    from ..commands.cache.manage import list_versions

    print_result(list_versions(job), as_json, _describe_list)


@cache_group.command("show")
@_takes_cache_job
@json_option
def show_command(job: Job, as_json: bool) -> None:
    """Check the version that cache.version names, and list its sources."""
    from ..commands.cache.manage import show

    print_result(show(job), as_json, _describe_show)


@cache_group.command("evaluate")
@_takes_cache_job
@click.option("--from", "runs", multiple=True, metavar="OUTPUT", help="The run to replay. The default is the job's.")
@click.option("--rows", type=click.IntRange(1), default=1000, show_default=True, help="Replay the first so many.")
@json_option
def evaluate_command(job: Job, runs: tuple[str, ...], rows: int, as_json: bool) -> None:
    """Replay a finished run without the model, and show what each level and reuse gain."""
    from ..commands.cache.evaluate import evaluate

    print_result(evaluate(job, runs, rows), as_json, _describe_evaluation)


@cache_group.command("rollback")
@_takes_cache_job
@click.option("--to", type=click.IntRange(1), metavar="VERSION", help="The default is the last one that differs.")
@json_option
def rollback_command(job: Job, to: int | None, as_json: bool) -> None:
    """Publish an earlier version's content as the newest."""
    from ..commands.cache.manage import rollback

    print_result(rollback(job, to), as_json, _describe_version)


@cache_group.command("prune")
@_takes_cache_job
@click.option("--keep", type=click.IntRange(1), default=5, show_default=True, help="The newest so many stay.")
@click.option("--release", multiple=True, metavar="OUTPUT", help="Drop the pin of this abandoned run.")
@click.option("--dry-run", is_flag=True, help="Say what would be removed.")
@json_option
def prune_command(job: Job, keep: int, release: tuple[str, ...], dry_run: bool, as_json: bool) -> None:
    """Remove old versions, but none that an unfinished run has pinned."""
    from ..commands.cache.manage import prune

    print_result(prune(job, keep, release, dry_run), as_json, _describe_prune)


@cache_group.command("import")
@_takes_cache_job
@click.option("--from", "file", required=True, metavar="FILE", help="A llama.cpp cache, made with this tokenizer.")
@json_option
def import_command(job: Job, file: str, as_json: bool) -> None:
    """Add a llama.cpp n-gram cache file."""
    from ..commands.cache.manage import import_file

    print_result(import_file(job, file), as_json, _describe_import)


@cache_group.command("export")
@_takes_cache_job
@click.option("--to", "file", required=True, metavar="FILE", help="For llama.cpp's --lookup-cache-static.")
@click.option("--dynamic", is_flag=True, help="Contexts of 1 to 4 tokens, for --lookup-cache-dynamic.")
@json_option
def export_command(job: Job, file: str, dynamic: bool, as_json: bool) -> None:
    """Write the cache as a llama.cpp n-gram cache file."""
    from ..commands.cache.manage import export_file

    print_result(export_file(job, file, dynamic=dynamic), as_json, _describe_export)


def _describe_version(result: Result) -> str:
    return (
        f"Version {result['version']} ({result['note']}): {counted(result['tokens'], 'token')}, "
        f"{counted(result['results'], 'result')}, {_size(result['bytes'])}, in {result['cache']}"
    )


def describe_build(result: Result) -> str:
    if result["published"]:
        outcome = "Published."
    elif result["only_aged_out"]:
        outcome = "Only removed what is too old."
    else:
        outcome = "Kept the current version."
    lines = [f"{outcome} {_describe_version(result)}"]
    lines += [f"  {key:9}{listing(result[key], 5)}" for key in ("added", "removed") if result[key]]
    if skipped := [f"{label} ({why})" for label, why in result["skipped"].items()]:
        lines.append(f"  skipped  {listing(skipped, 5)}")
    if held_out := result["held_out"]:
        lines.append(
            f"  replay   {held_out['new_tokens_per_step']:.2f} tokens a step with the new version and "
            f"{held_out['current_tokens_per_step']:.2f} before it, on {counted(held_out['rows'], 'held-out row')}"
        )
    else:
        lines.append("  replay   none: no row has been held out yet; about one in 16 of a run is")
    if not result["published"]:
        lines.append("The new version drafts worse. To publish it all the same, add --force.")
    return "\n".join(lines)


def _describe_list(result: Result) -> str:
    if not result["versions"]:
        return f"There is no cache in {result['cache']} yet."
    columns = {
        "version": lambda row: row["version"],
        "created": lambda row: _time(row["created_at"]),
        "tokens": lambda row: f"{row['tokens']:,}",
        "results": lambda row: f"{row['results']:,}",
        "size": lambda row: _size(row["bytes"]),
        "segments": lambda row: row["segments"],
        "made by": lambda row: row["note"] + "".join(f"; pinned by {holder}" for holder in row["pinned_by"]),
    }
    return f"{result['cache']}\n{table(result['versions'], columns)}"


def _describe_show(result: Result) -> str:
    columns = {
        "id": lambda row: row["id"],
        "kind": lambda row: row["kind"],
        "written": lambda row: _time(row["written_at"]),
        "tokens": lambda row: f"{row['tokens']:,}",
        "results": lambda row: f"{row['results']:,}",
        "source": lambda row: row["label"],
    }
    left_out = f"\nLeft out: {listing(result['left_out'])}" if result["left_out"] else ""
    return f"{_describe_version(result)}\n{table(result['sources'], columns)}{left_out}"


def _describe_evaluation(result: Result) -> str:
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
    reuse = result["reuse"]
    reused = f"{share(reuse['share_of_tokens'])} of the tokens, and {counted(reuse['reused_rows'], 'whole row')}"
    return f"{size}, {version}\n{table(result['results'], columns)}\nReuse would have saved {reused}."


def _describe_prune(result: Result) -> str:
    removed, kept, pinned = (listing(map(str, result[key])) or "none" for key in ("removed", "kept", "pinned"))
    verb = "Would remove" if result["dry_run"] else "Removed"
    return f"{verb} versions: {removed} ({_size(result['bytes_freed'])}). Kept: {kept}. Pinned: {pinned}."


def _describe_import(result: Result) -> str:
    if result["published"]:
        return _describe_version(result)
    return "Nothing was imported: the file is empty, or the cache holds it already or has left it out."


def _describe_export(result: Result) -> str:
    return f"Wrote {counted(result['records'], 'context')} of version {result['version']} to {result['file']}."


def _size(size: int) -> str:
    return f"{size / 2**20:,.1f} MB" if size >= 2**20 else f"{size / 2**10:,.0f} kB"


def _time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds).strftime("%Y-%m-%d %H:%M")
