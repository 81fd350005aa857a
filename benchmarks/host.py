"""Host work for a step with 512 rows in flight, with the model left out: its real outputs are replayed instead."""

import math
import time
from collections.abc import Sequence
from statistics import median
from typing import Any

import numpy as np

from pipeline import Engine
from pipeline.backends.native import NativeBackend
from pipeline.config.speculation import Speculation
from pipeline.drafting.protocol import History
from pipeline.engine.capacity import Capacity
from pipeline.engine.cost import StepCost, StepSize
from pipeline.engine.loop import DecodeLoop
from pipeline.engine.planning import Plan
from pipeline.model.gpu.layout import StepBuffer
from pipeline.model.step import Step
from pipeline.ngram.passages import KnownRow
from pipeline.requests import Request
from testbed.workloads import Workload

from . import common
from .common import show, show_header

ROWS = 512
# Enough for every row to get its turn in each step. With fewer, fewer rows would be worked on.
PASS_TOKENS = 2**15
_CONTROL_IDS = 32


class GpuCost(StepCost):
    """Learns, as it always does, but from times like those of an 8B model on a large GPU."""

    def __init__(self) -> None:
        super().__init__()
        for tokens in 1, 256, 1024, 8192:
            size = StepSize(tokens, tokens, 0, tokens)
            self.add_probe(size, self._seconds(size))

    def add_step(self, size: StepSize, seconds: float) -> None:
        super().add_step(size, self._seconds(size))

    def _seconds(self, size: StepSize) -> float:
        return 5e-3 + 4e-8 * size.context + 2e-5 * size.tokens


class Replay:
    """Stands in for the model and the sampler. Packing a step for the device counts as host work; replaying doesn't."""

    is_greedy = True

    def __init__(self, answers: np.ndarray) -> None:
        self._answers = answers  # [rows, positions], by a request's key
        self.seconds = 0.0
        self.rows = 0  # summed over the steps

    def forward(self, step: Step) -> Any:
        StepBuffer(len(step.tokens), len(step.sampled), ROWS, 4).pack(step)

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


def real_rows(engine: Engine, workload: Workload) -> list[KnownRow]:
    """Each prompt with the model's output. Rows that loop are left out, since they are too easy to draft."""
    rewriter = engine._rewriter
    group = rewriter.prepare(workload.rows, [("", at) for at in range(len(workload.rows))])
    return [
        KnownRow(request.prompt, rewriter.backend.info.prefix_tokens, np.array(done.tokens, np.int32))
        for request, done in zip(group.requests, rewriter.run_alone(group), strict=True)
        if done.status != "looping"
    ]


def with_copies(rows: Sequence[KnownRow], vocabulary: int) -> list[KnownRow]:
    """Enough for eight batches. Copies get other token ids past the prefix, or the dynamic level would know them."""

    def shifted(tokens: np.ndarray, copy: int) -> np.ndarray:
        others = _CONTROL_IDS + (tokens + 101 * copy) % (vocabulary - _CONTROL_IDS)
        return np.where(tokens < _CONTROL_IDS, tokens, others)

    return [
        KnownRow(np.concatenate([prompt[:start], shifted(prompt[start:], copy)]), start, shifted(output, copy))
        for copy in range(math.ceil(8 * ROWS / len(rows)))
        for prompt, start, output in rows
    ]


def microseconds_a_row(backend: NativeBackend, rows: Sequence[KnownRow], speculation: Speculation) -> float:
    longest = max(len(prompt) + len(output) for prompt, _, output in rows)
    answers = np.zeros((len(rows), longest + 1), np.int64)
    for at, (prompt, _, output) in enumerate(rows):
        answers[at, len(prompt) : len(prompt) + len(output)] = output
    replay: Any = Replay(answers)
    chain = backend.speculator.new_chain(speculation, ROWS)
    capacity = Capacity(ROWS, PASS_TOKENS, ROWS * (longest // 8 + 8))
    cost = GpuCost() if chain.names and speculation.budget == "auto" else None
    loop = DecodeLoop(replay, capacity, replay, backend.stopping, chain, cost, backend.prefix, backend.max_context)
    loop.add([Request(at, row.prompt, len(row.output), key=at) for at, row in enumerate(rows)])

    unfinished = len(rows)
    started = time.perf_counter()
    while unfinished > ROWS:  # only while the batch is full
        unfinished -= len(loop.step())
    return 1e6 * (time.perf_counter() - started - replay.seconds) / replay.rows


def main() -> None:
    options = common.parser(__doc__, ["proofread", "history"])
    options.add_argument("--rows", type=common.count, help="only the first so many of each workload")
    arguments = options.parse_args()
    workloads = common.chosen_workloads(arguments, arguments.rows)
    settings = {"auto": {}, "every draft sent": {"budget": "off"}, "no speculation": {"strategies": "none"}}
    show_header("workload", *settings)
    for workload in workloads:
        engine = common.make_engine(workload, arguments.model)
        backend = common.backend_of(engine)
        rows = with_copies(real_rows(engine, workload), backend.info.vocabulary)
        cells = []
        for section in settings.values():
            speculation = Speculation.model_validate(section)
            times = [microseconds_a_row(backend, rows, speculation) for _ in range(arguments.repeats)]
            cells.append(f"{median(times):.2f} µs")
        show(f"`{workload.name}`", *cells)


if __name__ == "__main__":
    main()
