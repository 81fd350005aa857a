"""Speculation against plain decoding, on one worker, at several batch sizes."""

from pipeline import bench

from .workloads import SIX, parser, show, show_header, workload


def main() -> None:
    options = parser(__doc__, SIX)
    options.add_argument("--batch-sizes", nargs="+", type=int, default=[1, 8, 64])
    arguments = options.parse_args()
    show_header("workload", "batch", "rows", "plain", "auto", "ratio", "tokens a step", "same text")
    for name in arguments.workloads:
        job = workload(arguments, name).job("unused")
        for size in arguments.batch_sizes:
            rows = size if name == "long" else max(3, size)
            result = bench(job, batch_sizes=[size], rows=rows, repeats=arguments.repeats)
            plain, auto = result["settings"]
            speeds = (f"{setting['tokens_per_second']:.0f}" for setting in (plain, auto))
            gains = f"{auto['speedup']:.2f}", f"{auto['tokens_per_step']:.1f}"
            show(name, size, result["rows"], *speeds, *gains, auto["equal_to_plain"])


if __name__ == "__main__":
    main()
