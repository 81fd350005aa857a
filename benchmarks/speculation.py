"""Speculative against plain decoding at several batch sizes: `redraft bench` on each workload."""

import tempfile
from pathlib import Path

from pipeline import bench
from testbed.workloads import Workload

from . import common
from .common import show, show_header


def rows_for(workload: Workload, batch_size: int) -> int:
    """One full batch. A single short row is too little to time."""
    return batch_size if workload.name == "long" else max(3, batch_size)


def main() -> None:
    options = common.parser(__doc__, common.SIX_WORKLOADS)
    options.add_argument("--batch-sizes", nargs="+", type=common.count, default=[64, 8, 1])
    options.add_argument("--draft-model", help="which `auto` may then draft with")
    arguments = options.parse_args()
    workloads = common.chosen_workloads(arguments)
    overrides = {"speculation.draft_model": arguments.draft_model} if arguments.draft_model else {}
    show_header("workload", "batch", "rows", "plain", "auto", "ratio", "tokens a step", "same text")
    for workload in workloads:
        with tempfile.TemporaryDirectory() as scratch:
            job = common.make_job(workload, arguments.model, Path(scratch), overrides)
            for size in arguments.batch_sizes:
                result = bench(job, batch_sizes=[size], rows=rows_for(workload, size), repeats=arguments.repeats)
                plain, auto = result["settings"]
                speeds = f"{plain['tokens_per_second']:.1f}", f"{auto['tokens_per_second']:.1f}"
                gains = f"{auto['speedup']:.2f}", f"{auto['tokens_per_step']:.1f}"
                show(f"`{workload.name}`", size, result["rows"], *speeds, *gains, auto["equal_to_plain"])


if __name__ == "__main__":
    main()
