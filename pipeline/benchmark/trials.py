"""Timing the settings on one loaded model."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import date

import torch

from ..config.job import Job
from ..engine.rewriter import Rewriter
from ..errors import JobError, RedraftError, listing
from ..ngram.segment import Segment
from .figures import Run
from .sample import Sample
from .settings import PLAIN, Request

_WARM_UP_ROWS = 2

Setting = tuple[str, int]  # a speculation's label, and the rows in flight


@dataclass(frozen=True)
class Trials:
    device: str
    threads: int
    load_seconds: float
    rows: list[int]  # of the sample, that were timed
    left_out: dict[str, int]  # by status
    runs: dict[Setting, list[Run]]


def run_trials(
    job: Job, sample: Sample, request: Request, static: Sequence[Segment], on_run: Callable[[str], None]
) -> Trials:
    on_run("Loading the model")
    started = time.perf_counter()
    rewriter = _load(job, sample, request, static)
    load_seconds = time.perf_counter() - started
    sizes = request.batch_sizes or (rewriter.capacity.rows,)

    def run(label: str, size: int, rows: Sequence[int]) -> Run:
        loop = rewriter.new_loop(request.speculations[label], size)  # which has learnt nothing
        started = time.perf_counter()
        completions = rewriter.rewrite(loop, [sample.rows[at] for at in rows], [sample.sources[at] for at in rows])
        return Run(time.perf_counter() - started, completions)

    # The warm-up touches the KV cache's memory, and finds the rows that loop.
    on_run("Warming up")
    first = run(list(request.speculations)[-1], max(sizes), range(len(sample.rows))).completions
    rows = [at for at, done in enumerate(first) if done.status in ("ok", "truncated")]
    left_out = dict(Counter(done.status for done in first if done.status not in ("ok", "truncated")))
    if not rows:
        causes = listing(dict.fromkeys(str(done.error) for done in first), 3)
        raise RedraftError(f"No row of the sample can be timed: {causes}. Raise --rows, or mend the job.")
    for label in list(request.speculations)[1:-1]:
        run(label, min(sizes), rows[:_WARM_UP_ROWS])

    runs: dict[Setting, list[Run]] = {(label, size): [] for size in sizes for label in request.speculations}
    for repeat in range(request.repeats):
        for label, size in reversed(runs) if repeat % 2 else runs:  # a machine that drifts then favours none
            on_run(f"Repeat {repeat + 1} of {request.repeats}: {'plain' if label == PLAIN else label}, batch {size}")
            runs[label, size].append(run(label, size, rows))
    device = rewriter.model.shape.device
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return Trials(name, torch.get_num_threads(), load_seconds, rows, left_out, runs)


def _load(job: Job, sample: Sample, request: Request, static: Sequence[Segment]) -> Rewriter:
    gpus = job.workers.gpus
    if gpus not in ("auto", 0) and not torch.cuda.is_available():
        raise JobError(f"workers.gpus is {gpus}, but torch sees no GPU. Set it to 0 or auto.")
    on_gpu = gpus != 0 and torch.cuda.is_available()
    changes = {
        "workers": job.workers.model_copy(update={"batch_size": max(request.batch_sizes, default="auto")}),
        # Or a looping row couldn't be told from the others.
        "sampling": job.sampling.model_copy(update={"stop_loops": True}),
    }
    return Rewriter(
        job.model_copy(update=changes),
        sample.templates,
        torch.device("cuda" if on_gpu else "cpu"),
        today=date.today(),
        truncate=job.input.on_too_long == "truncate",
        memory_share=gpus if on_gpu and gpus != "auto" else 1.0,
        static=static,
    )
