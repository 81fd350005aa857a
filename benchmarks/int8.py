"""What `model.quantize: int8` gains over float32, and how many texts it changes."""

import time
from statistics import median

from pipeline.commands.bench import score
from testbed.workloads import Workload

from . import common
from .common import show, show_header, spread


def rewrite(workload: Workload, model: str, quantize: str | None) -> tuple[float, list[str | None]]:
    """Output tokens a second, and the texts."""
    engine = common.make_engine(workload, {"name": model, "quantize": quantize})
    started = time.perf_counter()
    completions = engine.generate(workload.rows)
    speed = sum(done.output_tokens for done in completions) / (time.perf_counter() - started)
    return speed, [done.text for done in completions]


def main() -> None:
    options = common.parser(__doc__, ["proofread", "plain"])
    options.add_argument("--rows", type=common.count, help="only the first so many of each workload")
    arguments = options.parse_args()
    workloads = common.chosen_workloads(arguments, arguments.rows)
    show_header("workload", "float32", "int8", "ratio", "texts changed", "words in common")
    for workload in workloads:
        float_speeds = []
        int8_speeds = []
        for _ in range(arguments.repeats):
            speed, float_texts = rewrite(workload, arguments.model, None)
            float_speeds.append(speed)
            speed, int8_texts = rewrite(workload, arguments.model, "int8")
            int8_speeds.append(speed)
        same = score(int8_texts, float_texts)
        show(
            f"`{workload.name}`",
            spread(float_speeds),
            spread(int8_speeds),
            f"{median(int8_speeds) / median(float_speeds):.2f}",
            f"{same['rows'] - same['exact']} of {same['rows']}",
            f"{same['similarity']:.0%}",
        )


if __name__ == "__main__":
    main()
