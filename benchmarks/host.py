"""Host work for a step with 512 rows in flight, with the model left out: its real outputs are replayed instead."""

import time
from statistics import median
from typing import Any

import numpy as np

from pipeline.config.sections import Speculation
from pipeline.drafting.protocol import History
from pipeline.engine.capacity import Capacity
from pipeline.engine.cost import Load, StepCost
from pipeline.engine.loop import DecodeLoop
from pipeline.engine.planning import Plan
from pipeline.engine.rewriter import Rewriter
from pipeline.engine.rows import Request
from pipeline.model.gpu.layout import Layout
from pipeline.model.step import Step

from .workloads import parser, show, show_header, workload

ROWS = 512
# Enough for every row to get its turn in each step. With fewer, fewer rows would be worked on.
PASS_TOKENS = 2**15


class Replay:
    """Stands in for the model and the sampler. Packing a step for the device counts as host work; replaying doesn't."""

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


def microseconds_a_row(rewriter: Rewriter, rows: list[tuple[np.ndarray, tuple[int, ...]]], **speculation: Any) -> float:
    longest = max(len(prompt) + len(output) for prompt, output in rows)
    answers = np.zeros((len(rows), longest + 1), np.int64)
    for at, (prompt, output) in enumerate(rows):
        answers[at, len(prompt) : len(prompt) + len(output)] = output
    settings, cost = Speculation.model_validate(speculation), StepCost()
    for tokens in 1, 256, 1024, 8192:  # a GPU's curve, so that the budget has something to weigh
        cost.add_probe(Load(tokens, tokens, tokens, tokens), 5e-3 + 1e-5 * tokens)
    replay: Any = Replay(answers)
    chain, capacity = rewriter.new_chain(settings, ROWS), Capacity(ROWS, PASS_TOKENS, ROWS * (longest // 8 + 8))
    budget = cost if chain.names and settings.budget == "auto" else None
    loop = DecodeLoop(replay, capacity, replay, rewriter.rules, chain, budget, rewriter.prefix, rewriter.max_context)
    waiting = [Request(at, prompt, len(output), at) for at, (prompt, output) in enumerate(rows)] * (4096 // len(rows))
    loop.add(waiting)
    left, started = len(waiting), time.perf_counter()
    while left > ROWS:
        left -= len(loop.step())
    return 1e6 * (time.perf_counter() - started - replay.seconds) / replay.rows


def main() -> None:
    arguments = parser(__doc__, ["proofread", "plain", "explain"]).parse_args()
    show_header("workload", "auto", "every draft sent", "no speculation")
    for name in arguments.workloads:
        load = workload(arguments, name)
        engine, fields = load.engine(), load.rows()
        tickets: list[Any] = engine._rewriter.codec.prepare(fields, range(len(fields)), [0] * len(fields))
        outputs = [done.tokens for done in engine.generate(fields)]
        rows = [(ticket.request.prompt, output) for ticket, output in zip(tickets, outputs, strict=True)]
        times = (
            median(microseconds_a_row(engine._rewriter, rows, **setting) for _ in range(arguments.repeats))
            for setting in ({}, {"budget": "off"}, {"strategies": "none"})
        )
        show(name, *(f"{value:.2f} µs" for value in times))


if __name__ == "__main__":
    main()
