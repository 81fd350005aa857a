"""What a cache that is built from `history` gains on other rows: `redraft bench` without it, and with it."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

from pipeline import bench, build_cache
from testbed.workloads import Workload

from . import common
from .common import show, show_header


def measure(
    arguments: argparse.Namespace, workload: Workload, batch_size: int, overrides: dict[str, Any]
) -> dict[str, Any]:
    """The figures of `auto`, and whether all its texts are those of plain decoding."""
    with tempfile.TemporaryDirectory() as scratch:
        job = common.make_job(workload, arguments.model, Path(scratch), overrides)
        result = bench(job, batch_sizes=[batch_size], rows=len(workload.rows), repeats=arguments.repeats)
    assert bool(result["cache_version"]) == bool(overrides), "the cache wasn't used"
    _, auto = result["settings"]
    return auto | {"same_text": auto["equal_to_plain"] == result["rows"]}


def speed(figures: dict[str, Any]) -> str:
    return "{tokens_per_second:.0f} ({tokens_per_second_min:.0f}-{tokens_per_second_max:.0f})".format(**figures)


def main() -> None:
    options = common.parser(__doc__, ["plain", "revised"])
    options.add_argument("--batch-sizes", nargs="+", type=common.count, default=[64, 1])
    options.add_argument("--rows", type=common.count, help="only the first so many of each workload, `history` too")
    options.add_argument("--history", type=Path, metavar="FOLDER", help="keep the job and the run of `history` here")
    arguments = options.parse_args()
    workloads = common.chosen_workloads(arguments, arguments.rows)
    history = common.chosen_workload(arguments, "history").first(arguments.rows)

    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.history or Path(scratch, "history")
        common.run_job(common.make_job(history, arguments.model, folder), folder)
        cache = {"cache.url": Path(scratch, "cache")}
        built = build_cache(common.make_job(history, arguments.model, folder, cache), runs=[folder / "run"])
        print(f"The cache holds {built['tokens']:,} tokens.\n")

        show_header("workload", "batch", "tokens a step", "with", "tokens a second", "with", "ratio", "same text")
        for size in arguments.batch_sizes:
            for workload in workloads:
                without = measure(arguments, workload, size, {})
                cached = measure(arguments, workload, size, cache)
                show(
                    f"`{workload.name}`",
                    size,
                    f"{without['tokens_per_step']:.2f}",
                    f"{cached['tokens_per_step']:.2f}",
                    speed(without),
                    speed(cached),
                    f"{cached['tokens_per_second'] / without['tokens_per_second']:.2f}",
                    "yes" if without["same_text"] and cached["same_text"] else "NO",
                )


if __name__ == "__main__":
    main()
