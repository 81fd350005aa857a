"""The `redraft cache` commands."""

from typing import Any

import click

from ..config.job import Job
from . import cache_report as report
from .options import address_option, json_option, takes_job
from .terminal import print_result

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

    print_result(build_cache(job, **options), as_json, report.describe_build)


@cache.command("list")
@_takes_cache_job
@json_option
def list_versions(job: Job, as_json: bool) -> None:
    """List the versions, and the runs that pin them."""
    from ..commands.cache import manage

    print_result(manage.list_versions(job), as_json, report.describe_list)


@cache.command()
@_takes_cache_job
@json_option
def show(job: Job, as_json: bool) -> None:
    """Check the version that cache.version names, and list its sources."""
    from ..commands.cache import manage

    print_result(manage.show(job), as_json, report.describe_show)


@cache.command()
@_takes_cache_job
@click.option("--from", "runs", multiple=True, metavar="OUTPUT", help="The run to replay. The default is the job's.")
@click.option("--rows", type=click.IntRange(1), default=1000, show_default=True, help="Replay the first so many.")
@json_option
def evaluate(job: Job, runs: tuple[str, ...], rows: int, as_json: bool) -> None:
    """Replay a finished run without the model, and show what each level gains."""
    from ..commands.cache import evaluate as evaluation

    print_result(evaluation.evaluate(job, runs, rows), as_json, report.describe_evaluation)


@cache.command()
@_takes_cache_job
@click.option("--to", type=click.IntRange(1), metavar="VERSION", help="The default is the last one that differs.")
@json_option
def rollback(job: Job, to: int | None, as_json: bool) -> None:
    """Publish an earlier version's content as the newest."""
    from ..commands.cache import manage

    print_result(manage.rollback(job, to), as_json, report.describe_version)


@cache.command()
@_takes_cache_job
@click.option("--keep", type=click.IntRange(1), default=5, show_default=True, help="The newest so many stay.")
@click.option("--release", multiple=True, metavar="OUTPUT", help="Drop the pin of this abandoned run.")
@click.option("--dry-run", is_flag=True, help="Say what would be removed.")
@json_option
def prune(job: Job, keep: int, release: tuple[str, ...], dry_run: bool, as_json: bool) -> None:
    """Remove old versions, but none that an unfinished run has pinned."""
    from ..commands.cache import manage

    print_result(manage.prune(job, keep, release, dry_run), as_json, report.describe_prune)


@cache.command("import")
@_takes_cache_job
@click.option("--from", "file", required=True, metavar="FILE", help="A llama.cpp cache, made with this tokenizer.")
@json_option
def import_file(job: Job, file: str, as_json: bool) -> None:
    """Add a llama.cpp n-gram cache file."""
    from ..commands.cache import manage

    print_result(manage.import_file(job, file), as_json, report.describe_import)


@cache.command("export")
@_takes_cache_job
@click.option("--to", "file", required=True, metavar="FILE", help="For llama.cpp's --lookup-cache-static.")
@click.option("--dynamic", is_flag=True, help="Contexts of 1 to 4 tokens, for --lookup-cache-dynamic.")
@json_option
def export_file(job: Job, file: str, dynamic: bool, as_json: bool) -> None:
    """Write the cache as a llama.cpp n-gram cache file."""
    from ..commands.cache import manage

    print_result(manage.export_file(job, file, dynamic=dynamic), as_json, report.describe_export)
