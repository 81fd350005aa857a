"""What a static level built from `history` gains, on rows that didn't build it."""

import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
from pipeline.commands.cache.access import open_store, required_version
from pipeline.ngram.rows import KnownRow
from pipeline.ngram.segment import Segment

from pipeline import Job, build_cache
from pipeline.cache.fetch import open_segments
from pipeline.config.speculation import Speculation
from pipeline.drafting.registry import make_chain
from pipeline.drafting.replay import LEAST_CHANCE, replay
from pipeline.ngram.levels import Levels

from .workloads import Workload, parser, show, show_header, spread, workload

SIZES_MB = [0.08, 0.16, 0.32, 0.64, 1024]


def static_level(job: Job) -> list[Segment]:
    store, _ = open_store(job)
    return open_segments(store.pinned(required_version(store)))


def compare(load: Workload, static: list[Segment], batch: int, repeats: int) -> list[KnownRow]:
    """Prints a line, and returns the rows for replaying."""
    rewriter, fields = load.engine()._rewriter, load.rows()
    speeds: list[list[float]] = [[], []]
    strides: list[list[float]] = [[], []]
    texts = set()
    for repeat in range(repeats):
        for side in (1, 0) if repeat % 2 else (0, 1):
            chain = make_chain(Speculation(), batch, Levels(32, static if side else []))
            loop, started = rewriter.new_loop(Speculation(), batch, chain), time.perf_counter()
            completions = rewriter.rewrite(loop, fields, [("", 0)] * len(fields))
            tokens = sum(done.output_tokens for done in completions)
            speeds[side].append(tokens / (time.perf_counter() - started))
            strides[side].append(tokens / sum(done.steps for done in completions))
            texts.add(tuple(done.text for done in completions))
    (before, after), gain = map(median, strides), median(speeds[1]) / median(speeds[0])
    steps = f"{before:.2f}", f"{after:.2f}", f"{after / before:.2f}"
    show(load.name, batch, *steps, *map(spread, speeds), f"{gain:.2f}", "yes" if len(texts) == 1 else "NO")
    requests = rewriter.codec.prepare(fields, [("", 0)] * len(fields)).requests
    return [
        KnownRow(request.prompt, loop.source_start, np.array(done.tokens))
        for request, done in zip(requests, completions, strict=True)
    ]


def main() -> None:
    options = parser(__doc__, ["plain", "revised"])
    options.add_argument("--history", type=Path, help="where the run of `history` is, or is to be kept")
    options.add_argument("--batch-sizes", nargs="+", type=int, default=[1, 64])
    arguments = options.parse_args()
    history = workload(arguments, "history")
    with tempfile.TemporaryDirectory() as folder:
        output = arguments.history or Path(folder, "history")
        history.run(output=output)
        jobs = [
            history.job(output, {"cache.url": folder, "cache.domain": f"at-most-{size}", "cache.max_mb": size})
            for size in SIZES_MB
        ]
        tokens = [build_cache(job, runs=[output])["tokens"] for job in jobs]
        levels, rows = [static_level(job) for job in jobs], {}
        show_header(
            "workload", "batch", "tokens a step", "with", "ratio", "tokens a second", "with", "ratio", "same text"
        )
        for name in arguments.workloads:
            for batch in arguments.batch_sizes:
                rows[name] = compare(workload(arguments, name), levels[-1], batch, arguments.repeats)
        print("\nTokens a step against the cache's size, by replay\n")
        show_header("tokens in the cache", *rows)
        for size, static in zip([0, *tokens], [[], *levels], strict=True):
            results = (
                replay(make_chain(Speculation(), 1, Levels(32, static)), own, LEAST_CHANCE) for own in rows.values()
            )
            show(f"{size:,}", *(f"{result.tokens_per_step:.2f}" for result in results))


if __name__ == "__main__":
    main()
