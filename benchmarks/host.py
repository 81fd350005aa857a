"""Host work for a step with 512 rows in flight, with the model left out: its real outputs are replayed instead."""

import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from pipeline.commands.cache.access import pinned_model
from pipeline.ngram.rows import KnownRow

from pipeline.backends.native import Rewriter
from pipeline.commands.cache.runs import find_runs, known_rows
from pipeline.config.speculation import Speculation
from pipeline.drafting.protocol import History
from pipeline.engine.capacity import Capacity
from pipeline.engine.cost import Load, StepCost
from pipeline.engine.loop import DecodeLoop
from pipeline.engine.planning import Plan
from pipeline.model.gpu.layout import Layout
from pipeline.model.step import Step
from pipeline.requests import Request

from .workloads import parser, show, show_header, workload

ROWS = 512
# Enough for every row to get its turn in each step. With fewer, fewer rows would be worked on.
PASS_TOKENS = 2**15
_CONTROL_IDS = 32


class GpuCost(StepCost):
    """Learns, as it always does, but from times like those of an 8B model on a large GPU."""

    def __init__(self) -> None:
        super().__init__()
        for tokens in 1, 256, 1024, 8192:
            self.add_probe(load := Load(tokens, tokens, 0, tokens), self._seconds(load))

    def add_step(self, load: Load, seconds: float) -> None:
        super().add_step(load, self._seconds(load))

    def _seconds(self, load: Load) -> float:
        return 5e-3 + 4e-8 * load.context + 2e-5 * load.tokens


class Replay:
    """Stands in for the model and the sampler. Packing a step for the device counts as host work; replaying doesn't."""

    takes_the_best = True

    def __init__(self, answers: np.ndarray) -> None:
        self._answers = answers  # [rows, positions], by a request's key
        self.seconds, self.rows = 0.0, 0

    def forward(self, step: Step) -> Any:
        Layout(len(step.tokens), len(step.sampled), ROWS, 4).pack(step)

    def copy_pages(self, sources: np.ndarray, targets: np.ndarray) -> None:
        pass

    def begin(self, slots: np.ndarray) -> None:
        pass

    def sample(self, logits: Any, plan: Plan, history: History, keys: np.ndarray) -> np.ndarray:
        started = time.perf_counter()
        drawn = self._answers[keys[plan.sample_slots], plan.step.positions[plan.step.sampled] + 1]
        self.seconds += time.perf_counter() - started
        self.rows += len(plan.slots)
        return drawn


def enough(rows: Sequence[KnownRow], vocabulary: int) -> list[KnownRow]:
    """Copies get other token ids past the prefix, or the dynamic level would know them by heart."""

    def shifted(tokens: np.ndarray, copy: int) -> np.ndarray:
        return np.where(
            tokens < _CONTROL_IDS, tokens, _CONTROL_IDS + (tokens + 101 * copy) % (vocabulary - _CONTROL_IDS)
        )

    return [
        KnownRow(np.concatenate([prompt[:start], shifted(prompt[start:], copy)]), start, shifted(output, copy))
        for copy in range(-(-8 * ROWS // len(rows)))
        for prompt, start, output in rows
    ]


def microseconds_a_row(rewriter: Rewriter, rows: Sequence[KnownRow], **speculation: Any) -> float:
    longest = max(len(prompt) + len(output) for prompt, _, output in rows)
    answers = np.zeros((len(rows), longest + 1), np.int64)
    for at, (prompt, _, output) in enumerate(rows):
        answers[at, len(prompt) : len(prompt) + len(output)] = output
    settings, cost = Speculation.model_validate(speculation), GpuCost()
    replay: Any = Replay(answers)
    chain, capacity = (
        rewriter.speculator.new_chain(settings, ROWS),
        Capacity(ROWS, PASS_TOKENS, ROWS * (longest // 8 + 8)),
    )
    budget = cost if chain.names and settings.budget == "auto" else None
    loop = DecodeLoop(replay, capacity, replay, rewriter.rules, chain, budget, rewriter.prefix, rewriter.max_context)
    waiting = [Request(at, row.prompt, len(row.output), at) for at, row in enumerate(rows)]
    loop.add(waiting)
    left, started = len(waiting), time.perf_counter()
    while left > ROWS:
        left -= len(loop.step())
    return 1e6 * (time.perf_counter() - started - replay.seconds) / replay.rows


def main() -> None:
    options = parser(__doc__, ["proofread", "explain", "history"])
    options.add_argument("--history", type=Path, help="where the run of `history` is, or is to be kept")
    arguments = options.parse_args()
    show_header("workload", "auto", "every draft sent", "no speculation")
    for name in arguments.workloads:
        load = workload(arguments, name)
        with tempfile.TemporaryDirectory() as folder:
            output = arguments.history if name == "history" and arguments.history else Path(folder)
            load.run(output=output)
            [run], model = find_runs([str(output)]), pinned_model(load.job(output))
            known = [row for shard in sorted(run.shards) for row in known_rows(run.shard(shard), model)]
        engine = load.engine()
        rows = enough(known, engine._rewriter.model.vocabulary)
        times = (
            median(microseconds_a_row(engine._rewriter, rows, **setting) for _ in range(arguments.repeats))
            for setting in ({}, {"budget": "off"}, {"strategies": "none"})
        )
        show(name, *(f"{value:.2f} µs" for value in times))


if __name__ == "__main__":
    main()
