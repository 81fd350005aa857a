"""Every strategy on one worker: tokens a step, acceptance, and speed as a multiple of plain decoding's.

A shared machine's speed drifts by more than the strategies differ. So each has an engine of its own, and they take
short turns, the one that is furthest behind first. That needs memory for all their KV caches.
"""

import time
from collections.abc import Sequence
from statistics import median
from typing import Any

from pipeline import Completion, Engine
from pipeline.config.speculation import REGISTRY, Speculation

from .processes import alone
from .workloads import Workload, parser, show, show_header, workload

_TURN_SECONDS = 0.25


class Racer:
    def __init__(self, engine: Engine, speculation: Speculation, size: int, rows: Sequence[dict[str, Any]]) -> None:
        self._codec, self.loop = engine._rewriter.codec, engine._rewriter.new_loop(speculation, size)
        self._work = self._codec.prepare(rows, [("", at) for at in range(len(rows))])
        self.loop.add(self._work.longest_first())
        self.seconds = 0.0

    def progress(self) -> int:
        """In tokens of prompts and outputs, which come to the same for all."""
        finished = self._work.finished
        ended = (len(own.prompt) + len(finished[own.id].tokens) for own in self._work.requests if own.id in finished)
        return sum(ended) + int(self.loop._scheduler.block_table.computed[self.loop._rows.live].sum())

    def take_turn(self) -> None:
        started = time.perf_counter()
        while self.loop.busy and time.perf_counter() - started < _TURN_SECONDS:
            for finished in self.loop.step():
                self._work.record(finished)
        self.seconds += time.perf_counter() - started

    def completions(self) -> list[Completion]:
        return self._codec.complete(self._work, self.loop.strategies)


def race(racers: list[Racer]) -> list[Racer]:
    while running := [racer for racer in racers if racer.loop.busy]:
        min(running, key=Racer.progress).take_turn()
    return racers


def columns_of(
    load: Workload, sections: dict[str, dict[str, Any]], rows_by_size: dict[int, int], repeats: int
) -> dict[int, list[str]]:
    """For each batch size: a cell for each of `sections`, whose first is plain decoding, and one for the texts."""
    workers = {"batch_size": max(rows_by_size)}
    engines = [(load.engine(speculation=own, workers=workers), Speculation(**own)) for own in sections.values()]
    # Rows that loop would flatter every lookup.
    offered = load.rows(2 * max(rows_by_size.values()))
    tried = engines[1][0].generate(offered)
    rows = [row for row, done in zip(offered, tried, strict=True) if done.status != "looping"]
    columns = {}
    for size, count in rows_by_size.items():
        heats = [race([Racer(*engine, size, rows[:count]) for engine in engines]) for _ in range(repeats)]
        results = [racer.completions() for racer in heats[0]]
        speed = median(sum(done.output_tokens for done in results[0]) / racers[0].seconds for racers in heats)
        ratios = [median(racers[0].seconds / racers[at].seconds for racers in heats) for at in range(len(engines))]
        same = sum(len({done.tokens for done in row}) == 1 for row in zip(*results, strict=True))
        cells = map(cell, results[1:], ratios[1:])
        columns[size] = [f"{speed:.1f} tokens/s", *cells, f"{same} of {len(results[0])}"]
    return columns


def cell(completions: Sequence[Completion], speedup: float) -> str:
    tokens, steps, drafted, accepted = (
        sum(getattr(done, name) for done in completions)
        for name in ("output_tokens", "steps", "drafted_tokens", "accepted_tokens")
    )
    return f"{tokens / steps:.2f} / {f'{accepted / drafted:.0%}' if drafted else '-'} / {speedup:.2f}"


def section_for(chain: list[str], models: dict[str, str | None]) -> dict[str, Any]:
    needed = models if "auto" in chain else [REGISTRY[name].needs for name in chain if name in REGISTRY]
    return {"strategies": chain, **{key: model for key, model in models.items() if key in needed}}


def main() -> None:
    options = parser(__doc__, ["rename", "plain", "explain"])
    options.add_argument("--head", help="from `redraft train-draft`")
    options.add_argument("--draft-model")
    options.add_argument("--strategies", nargs="+", help="the default is all that are at hand")
    options.add_argument("--batch-sizes", nargs="+", type=int, default=[1, 64])
    options.add_argument("--rows", nargs="+", type=int, default=[5, 32], help="for each batch size")
    arguments = options.parse_args()
    if len(arguments.rows) != len(arguments.batch_sizes):
        options.error("give --rows a number for each batch size")
    models = {"eagle3_head": arguments.head, "draft_model": arguments.draft_model}
    at_hand = [name for name, own in REGISTRY.items() if not own.needs or models[own.needs]]
    names = arguments.strategies or [*at_hand, *(["suffix+eagle3"] if arguments.head else []), "auto"]
    sections = {name: section_for(name.split("+"), models) for name in ["none", *names]}
    rows_by_size = dict(zip(arguments.batch_sizes, arguments.rows, strict=True))
    tables = [
        alone(columns_of, workload(arguments, name), sections, rows_by_size, arguments.repeats)
        for name in arguments.workloads
    ]
    for size in rows_by_size:
        print(f"\nBatch {size}: tokens a step / accepted / speed\n")
        show_header("strategy", *arguments.workloads)
        for cells in zip([*sections, "same text"], *(table[size] for table in tables), strict=True):
            show(*cells)


if __name__ == "__main__":
    main()
