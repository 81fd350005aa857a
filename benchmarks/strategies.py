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
from testbed.workloads import Row, Workload

from . import common
from .common import in_own_process, show, show_header

_TURN_SECONDS = 0.25

Section = dict[str, Any]  # a job's `speculation`


class Racer:
    """One strategy at work on some rows."""

    def __init__(self, engine: Engine, section: Section, batch_size: int, rows: Sequence[Row]) -> None:
        self._backend = common.backend_of(engine)
        self._backend.reconfigure(Speculation(**section), batch_size)
        self.rewriter = engine._rewriter
        self._group = self.rewriter.prepare(rows, [("", at) for at in range(len(rows))])
        self.rewriter.start(self._group)
        self.seconds = 0.0

    def progress(self) -> int:
        """In tokens of prompts and outputs, which come to the same for all strategies."""
        generations = self._group.generations
        finished = sum(
            len(request.prompt) + len(generations[request.id].tokens)
            for request in self._group.requests
            if request.id in generations
        )
        loop = self._backend.loop
        return finished + int(loop._scheduler.block_table.computed[loop._rows.live].sum())

    def take_turn(self) -> None:
        started = time.perf_counter()
        while self.rewriter.busy and time.perf_counter() - started < _TURN_SECONDS:
            self.rewriter.step()
        self.seconds += time.perf_counter() - started

    def completions(self) -> list[Completion]:
        return self.rewriter.complete(self._group)


def race(racers: dict[str, Racer]) -> dict[str, Racer]:
    while running := [racer for racer in racers.values() if racer.rewriter.busy]:
        min(running, key=Racer.progress).take_turn()
    return racers


def measure(
    workload: Workload, model: str, sections: dict[str, Section], rows_by_size: dict[int, int], repeats: int
) -> dict[int, list[str]]:
    """The workload's column of the table, for each batch size."""
    workers = {"batch_size": max(rows_by_size)}
    engines = {
        name: common.make_engine(workload, model, speculation=section, workers=workers)
        for name, section in sections.items()
    }
    # Rows that loop would flatter every lookup.
    offered = workload.rows[: 2 * max(rows_by_size.values())]
    tried = engines["none"].generate(offered)
    rows = [row for row, done in zip(offered, tried, strict=True) if done.status != "looping"]

    columns = {}
    for size, count in rows_by_size.items():
        races = [
            race({name: Racer(engine, sections[name], size, rows[:count]) for name, engine in engines.items()})
            for _ in range(repeats)
        ]
        columns[size] = column(races)
    return columns


def column(races: Sequence[dict[str, Racer]]) -> list[str]:
    """Plain decoding's speed, a cell for each other strategy, and the rows on which all wrote the same text."""
    completions = {name: racer.completions() for name, racer in races[0].items()}
    tokens = sum(done.output_tokens for done in completions["none"])
    cells = [f"{median(tokens / racers['none'].seconds for racers in races):.1f} tokens/s"]
    for name in completions:
        if name != "none":
            speedup = median(racers["none"].seconds / racers[name].seconds for racers in races)
            cells.append(cell(completions[name], speedup))
    same = sum(len({done.tokens for done in row}) == 1 for row in zip(*completions.values(), strict=True))
    return [*cells, f"{same} of {len(completions['none'])}"]


def cell(completions: Sequence[Completion], speedup: float) -> str:
    tokens = sum(done.output_tokens for done in completions)
    steps = sum(done.steps for done in completions)
    drafted = sum(done.drafted_tokens for done in completions)
    accepted = sum(done.accepted_tokens for done in completions)
    acceptance = f"{accepted / drafted:.0%}" if drafted else "-"
    return f"{tokens / steps:.2f} / {acceptance} / {speedup:.2f}"


def strategies_at_hand(models: dict[str, str | None]) -> list[str]:
    names = [name for name, strategy in REGISTRY.items() if not strategy.needs or models[strategy.needs]]
    if models["eagle3_head"]:
        names.append("suffix+eagle3")
    return [*names, "auto"]


def section_for(chain: list[str], models: dict[str, str | None]) -> Section:
    """It names only the models that the chain uses."""
    if "auto" in chain:
        return {"strategies": chain, **models}
    needed = [REGISTRY[name].needs for name in chain if name in REGISTRY]
    return {"strategies": chain, **{key: model for key, model in models.items() if key in needed}}


def main() -> None:
    options = common.parser(__doc__, ["rename", "plain", "explain"])
    options.add_argument("--head", help="from `redraft train-draft`")
    options.add_argument("--draft-model")
    options.add_argument("--strategies", nargs="+", help="the default is all that are at hand")
    options.add_argument("--batch-sizes", nargs="+", type=common.count, default=[64, 1])
    options.add_argument("--rows", nargs="+", type=common.count, default=[24, 5], help="for each batch size")
    arguments = options.parse_args()
    if len(arguments.rows) != len(arguments.batch_sizes):
        options.error("give --rows a number for each batch size")
    models = {"eagle3_head": arguments.head, "draft_model": arguments.draft_model}
    names = ["none", *(arguments.strategies or strategies_at_hand(models))]
    sections = {name: section_for(name.split("+"), models) for name in names}
    rows_by_size = dict(zip(arguments.batch_sizes, arguments.rows, strict=True))
    tables = [
        in_own_process(measure, workload, arguments.model, sections, rows_by_size, arguments.repeats)
        for workload in common.chosen_workloads(arguments)
    ]
    for size in rows_by_size:
        print(f"\nBatch {size}: tokens a step / accepted / speed\n")
        show_header("strategy", *arguments.workloads)
        for cells in zip([*sections, "same text"], *(table[size] for table in tables), strict=True):
            show(*cells)


if __name__ == "__main__":
    main()
