"""Host work for a step with 512 rows in flight, with the model left out: its real outputs are replayed instead.

The second table shows how that time grows while a worker reads, tokenizes, decodes, checks and writes other rows.
"""

import itertools
import math
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import mean, median
from typing import Any

import numpy as np

from pipeline import Engine
from pipeline.backends.native import NativeBackend
from pipeline.cluster.placement import WorkerLayout, WorkerResources
from pipeline.config.speculation import Speculation
from pipeline.drafting.protocol import History
from pipeline.driver.plan import plan_run
from pipeline.engine.capacity import Capacity
from pipeline.engine.cost import StepCost, StepSize
from pipeline.engine.loop import DecodeLoop
from pipeline.engine.planning import Plan
from pipeline.model.gpu.layout import StepBuffer
from pipeline.model.step import Step
from pipeline.ngram.passages import KnownRow
from pipeline.output.manifest import FileRange
from pipeline.requests import Backend, FinishReason, Generation, Request
from pipeline.rewrite.rewriter import Rewriter
from pipeline.worker.config import WorkerConfig
from pipeline.worker.messages import ShardTask
from pipeline.worker.worker import Worker
from testbed.workloads import Workload

from . import common
from .common import show, show_header

ROWS = 512
# Enough for every row to get its turn in each step. With fewer, fewer rows would be worked on.
PASS_TOKENS = 2**15
_CONTROL_IDS = 32
_ROWS_A_SECOND = 50  # of text work, in one shard
_TURNS = 6  # for each repeat, since one takes only two seconds and differs from the next by a tenth
_DEVICE_SECONDS = 0.005  # for which a step waits for its GPU, without the GIL

Results = Sequence[tuple[Request, Generation]]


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


def real_results(engine: Engine, workload: Workload) -> Results:
    rewriter = engine._rewriter
    group = rewriter.prepare(workload.rows, [("", at) for at in range(len(workload.rows))])
    rewriter.run_alone(group)
    return list(group.results())


def rows_to_replay(results: Results, backend: NativeBackend) -> list[KnownRow]:
    """Enough for eight batches. Copies get other token ids past the prefix, or the dynamic level would know them.

    Rows that loop are left out, since they are too easy to draft.
    """
    start, vocabulary = backend.info.prefix_tokens, backend.info.vocabulary
    rows = [(request.prompt, done.tokens) for request, done in results if done.finish_reason != FinishReason.LOOP]

    def shifted(tokens: np.ndarray, copy: int) -> np.ndarray:
        others = _CONTROL_IDS + (tokens + 101 * copy) % (vocabulary - _CONTROL_IDS)
        return np.where(tokens < _CONTROL_IDS, tokens, others)

    return [
        KnownRow(np.concatenate([prompt[:start], shifted(prompt[start:], copy)]), start, shifted(output, copy))
        for copy in range(math.ceil(8 * ROWS / len(rows)))
        for prompt, output in rows
    ]


class ReplayedLoop:
    """A decode loop over `rows`, which counts only while its batch is full."""

    def __init__(self, backend: NativeBackend, rows: Sequence[KnownRow], speculation: Speculation) -> None:
        longest = max(len(prompt) + len(output) for prompt, _, output in rows)
        answers = np.zeros((len(rows), longest + 1), np.int64)
        for at, (prompt, _, output) in enumerate(rows):
            answers[at, len(prompt) : len(prompt) + len(output)] = output
        replay: Any = Replay(answers)
        chain = backend.speculator.new_chain(speculation, ROWS)
        capacity = Capacity(ROWS, PASS_TOKENS, ROWS * (longest // 8 + 8))
        cost = GpuCost() if chain.names and speculation.budget == "auto" else None
        source_start = backend.info.prefix_tokens
        loop = DecodeLoop(replay, capacity, replay, backend.stopping, chain, cost, source_start, backend.max_context)
        loop.add([Request(at, row.prompt, len(row.output), key=at) for at, row in enumerate(rows)])
        self.replay, self._loop, self._unfinished = replay, loop, len(rows)
        self.steps = 0
        self.seconds = 0.0  # from the first step's start to the last one's end

    @property
    def is_full(self) -> bool:
        return self._unfinished > ROWS

    def step(self) -> None:
        if not self.steps:
            self._started = time.perf_counter()
        self._unfinished -= len(self._loop.step())
        self.steps += 1
        self.seconds = time.perf_counter() - self._started


def microseconds_a_row(loop: ReplayedLoop) -> float:
    while loop.is_full:
        loop.step()
    return 1e6 * (loop.seconds - loop.replay.seconds) / loop.replay.rows


class BusyGpu(Backend):
    """Each step is one of `loop`. The worker's own requests get the model's real outputs when the next shard comes."""

    def __init__(self, backend: NativeBackend, results: Results) -> None:
        self.info = replace(backend.info, learns=False)
        self.loop: ReplayedLoop | None = None
        self._outputs = {request.prompt.tobytes(): generation for request, generation in results}
        self._finished: list[Request] = []
        self._running: Sequence[Request] = ()

    def add(self, requests: Sequence[Request]) -> None:
        self._finished += self._running
        self._running = requests

    def step(self) -> list[Generation]:
        if self.loop and self.loop.is_full:
            self.loop.step()
        time.sleep(_DEVICE_SECONDS)
        finished, self._finished = self._finished, []
        return [replace(self._outputs[request.prompt.tobytes()], id=request.id) for request in finished]

    def clear(self) -> None:
        self._finished, self._running = [], ()


class FedWorker:
    """A real worker, which gets the same rows as a new shard again and again."""

    def __init__(self, worker: Worker, gpu: BusyGpu, rows: FileRange, shards: Iterator[int]) -> None:
        self._worker, self._gpu = worker, gpu
        self._tasks = (ShardTask(shard, (rows,)) for shard in shards)
        self._settle([next(self._tasks), next(self._tasks)])  # the first shard pays for imports

    def measure(self, loop: ReplayedLoop, *, is_fed: bool) -> tuple[float, float]:
        """The milliseconds of a step that aren't the device's, and the rows a second that were written meanwhile."""
        self._gpu.loop = loop
        fed = written = 0
        while loop.is_full:
            is_due = is_fed and fed <= loop.seconds + 0.5  # a call may take a second
            written += len(self._worker.advance([next(self._tasks)] if is_due else [], []).receipts)
            fed += is_due
        self._settle([])
        host_seconds = loop.seconds - loop.replay.seconds - (loop.steps - 1) * _DEVICE_SECONDS
        return 1e3 * host_seconds / loop.steps, written * _ROWS_A_SECOND / loop.seconds

    def _settle(self, tasks: list[ShardTask]) -> None:
        """Until all shards are written but the one that keeps the backend busy."""
        while len(self._worker.advance(tasks, []).rows_done) > 1:
            tasks = []


def show_text_work(engine: Engine, workload: Workload, model: str, results: Results, repeats: int) -> None:
    backend = common.backend_of(engine)
    rows = rows_to_replay(results, backend)
    shard = replace(workload, rows=list(itertools.islice(itertools.cycle(workload.rows), _ROWS_A_SECOND)))
    shards = itertools.count()
    with tempfile.TemporaryDirectory() as scratch:
        plan = plan_run(common.make_job(shard, model, Path(scratch)))
        manifest = plan.manifest(WorkerLayout(1, 1, 0, 1))
        with plan.folder.leased() as lease:

            def start_worker(gpus: int) -> FedWorker:
                gpu = BusyGpu(backend, results)
                rewriter = Rewriter(engine._rewriter.codec, gpu)
                resolved = plan.resolve(manifest, 0)
                config = WorkerConfig(resolved, lambda *_: rewriter, manifest.run_id, 0, manifest.kept, lease, True)
                worker = Worker(config, WorkerResources("benchmark", 1, gpus, 1))
                return FedWorker(worker, gpu, (manifest.files[0], 0, _ROWS_A_SECOND), shards)

            with_thread, with_helper = start_worker(gpus=0), start_worker(gpus=1)
            turns = [
                ("none", with_helper, False),
                ("in a helper process, as on a GPU", with_helper, True),
                ("on a second thread, as on a CPU", with_thread, True),
            ]
            runs: dict[str, list[tuple[float, float]]] = {label: [] for label, _, _ in turns}
            for label, worker, is_fed in turns * _TURNS * repeats:
                runs[label].append(worker.measure(ReplayedLoop(backend, rows, Speculation()), is_fed=is_fed))

    show_header(f"text work beside `{workload.name}`", "rows a second", "host time for a step", "growth")
    alone = mean(milliseconds for milliseconds, _ in runs["none"])
    for label, own in runs.items():
        milliseconds, rate = map(mean, zip(*own, strict=True))
        show(label, f"{rate:.0f}", f"{milliseconds:.2f} ms", f"{milliseconds / alone - 1:.0%}")


def main() -> None:
    options = common.parser(__doc__, ["proofread", "history"])
    options.add_argument("--rows", type=common.count, default=32, help="the first so many of each workload")
    arguments = options.parse_args()
    settings = {"auto": {}, "every draft sent": {"budget": "off"}, "no speculation": {"strategies": "none"}}
    speculations = list(map(Speculation.model_validate, settings.values()))
    show_header("workload", *settings)
    for workload in common.chosen_workloads(arguments, arguments.rows):
        engine = common.make_engine(workload, arguments.model)
        backend = common.backend_of(engine)
        results = real_results(engine, workload)
        rows = rows_to_replay(results, backend)
        cells = []
        for speculation in speculations:
            times = [microseconds_a_row(ReplayedLoop(backend, rows, speculation)) for _ in range(arguments.repeats)]
            cells.append(f"{median(times):.2f} µs")
        show(f"`{workload.name}`", *cells)
    print()
    show_text_work(engine, workload, arguments.model, results, arguments.repeats)  # of the last workload


if __name__ == "__main__":
    main()
