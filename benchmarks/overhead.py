"""The whole pipeline (Ray, parquet, 16 shards) against the bare engine on the same rows and cores."""

import time
from statistics import median

from .workloads import parser, show, show_header, spread, workload

ROWS, SHARDS = 256, 16


def main() -> None:
    arguments = parser(__doc__, ["history"]).parse_args()
    show_header("workload", "pipeline", "bare engine", "ratio")
    for name in arguments.workloads:
        load, whole, bare = workload(arguments, name), [], []
        for _ in range(arguments.repeats):
            whole.append(load.run({"input.limit": ROWS, "workers.shard_rows": ROWS // SHARDS})["tokens_per_second"])
            engine, rows = load.engine(), load.rows(ROWS)
            started = time.perf_counter()
            tokens = sum(done.output_tokens for done in engine.generate(rows))
            bare.append(tokens / (time.perf_counter() - started))
        show(name, spread(whole), spread(bare), f"{median(whole) / median(bare):.2f}")


if __name__ == "__main__":
    main()
