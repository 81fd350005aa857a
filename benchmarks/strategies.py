"""Every strategy on one worker: tokens a step, acceptance, and speed as a multiple of plain decoding's."""

from pipeline import bench
from pipeline.config.strategies import REGISTRY

from .workloads import parser, show, show_header, workload


def main() -> None:
    options = parser(__doc__, ["rename", "plain", "explain"])
    options.add_argument("--head", help="from `redraft train-draft`")
    options.add_argument("--draft-model")
    options.add_argument("--strategies", nargs="+", help="the default is all that are at hand")
    options.add_argument("--batch-sizes", nargs="+", type=int, default=[1, 64])
    options.add_argument("--rows", type=int, help="the default is 3 for one at a time, and else a batch")
    arguments = options.parse_args()
    models = {"eagle3_head": arguments.head, "draft_model": arguments.draft_model}
    at_hand = [name for name, own in REGISTRY.items() if not own.needs or models[own.needs]]
    names = arguments.strategies or [*at_hand, *(["suffix+eagle3"] if arguments.head else []), "auto"]
    for size in arguments.batch_sizes:
        columns = []
        for name in arguments.workloads:
            job = workload(arguments, name).job("unused", {"speculation": models})
            rows = arguments.rows or max(3, size)
            columns.append(bench(job, strategies=names, batch_sizes=[size], rows=rows, repeats=arguments.repeats))
        print(f"\nBatch {size}: tokens a step / accepted / speed\n")
        show_header("strategy", *arguments.workloads)
        for settings in zip(*(column["settings"] for column in columns), strict=True):
            show(settings[0]["strategy"], *map(cell, settings))
        same = (min(setting["equal_to_plain"] for setting in column["settings"]) for column in columns)
        show("same text", *(f"{count} of {column['rows']}" for count, column in zip(same, columns, strict=True)))


def cell(setting: dict) -> str:
    if setting["strategy"] == "none":
        return f"{setting['tokens_per_second']:.1f} tokens/s"
    accepted = "-" if setting["acceptance_rate"] is None else f"{setting['acceptance_rate']:.0%}"
    return f"{setting['tokens_per_step']:.2f} / {accepted} / {setting['speedup']:.2f}"


if __name__ == "__main__":
    main()
