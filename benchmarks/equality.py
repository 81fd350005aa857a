"""How many greedy texts equal those of transformers' `generate` in float32, and how many speculation changes."""

from testbed.workloads import Workload

from . import common
from .common import in_own_process, show, show_header
from .peer_engines import make_task, run_transformers

Outputs = list[list[int]]


def our_outputs(workload: Workload, model: dict[str, str], strategy: str) -> Outputs:
    # `generate` lets a row that repeats itself run to the limit.
    engine = common.make_engine(workload, model, stop_loops=False, speculation={"strategies": strategy})
    return [list(done.tokens) for done in engine.generate(workload.rows)]


def count_equal(first: Outputs, second: Outputs) -> int:
    return sum(one == other for one, other in zip(first, second, strict=True))


def main() -> None:
    options = common.parser(__doc__, ["proofread", "rename", "plain"], is_timed=False)
    options.add_argument("--rows", type=common.count, default=32)
    options.add_argument("--dtypes", nargs="+", default=["float32"])
    arguments = options.parse_args()
    workloads = common.chosen_workloads(arguments, arguments.rows)
    show_header("workload", "dtype", "rows", "plain = generate", "drafted = generate", "drafted = plain")
    for workload in workloads:
        stock = in_own_process(run_transformers, make_task(workload, arguments.model), 32).outputs
        for dtype in arguments.dtypes:
            model = {"name": arguments.model, "dtype": dtype}
            plain = our_outputs(workload, model, "none")
            drafted = our_outputs(workload, model, "auto")
            counts = count_equal(plain, stock), count_equal(drafted, stock), count_equal(drafted, plain)
            show(f"`{workload.name}`", dtype, len(stock), *counts)


if __name__ == "__main__":
    main()
