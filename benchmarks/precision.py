"""What `model.quantize: int8` gains over float32, and how many texts it changes."""

import time
from statistics import median

from pipeline.commands.bench import score

from .workloads import parser, show, show_header, spread, workload


def main() -> None:
    arguments = parser(__doc__, ["proofread", "plain"]).parse_args()
    show_header("workload", "float32", "int8", "ratio", "texts changed", "words in common")
    for name in arguments.workloads:
        load, texts = workload(arguments, name), {}
        speeds: dict[str | None, list[float]] = {None: [], "int8": []}
        for _ in range(arguments.repeats):
            for quantize, measured in speeds.items():
                engine, rows = load.engine({"quantize": quantize}), load.rows()
                started = time.perf_counter()
                completions = engine.generate(rows)
                measured.append(sum(done.output_tokens for done in completions) / (time.perf_counter() - started))
                texts[quantize] = [done.text for done in completions]
        same = score(texts["int8"], texts[None])
        changed = f"{same['rows'] - same['exact']} of {same['rows']}"
        ratio = median(speeds["int8"]) / median(speeds[None])
        show(name, *map(spread, speeds.values()), f"{ratio:.2f}", changed, f"{same['similarity']:.0%}")


if __name__ == "__main__":
    main()
