"""Timing the settings on one loaded model."""

import logging
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch

from ..cluster.placement import WorkerResources
from ..errors import RedraftError, listing
from ..input.sample import Sample
from ..worker.config import ResolvedJob
from ..worker.loading import load
from .bench import PLAIN, BenchPlan, Run, Setting, Trials

log = logging.getLogger(__name__)


def run_trials(setup: ResolvedJob, sample: Sample, request: BenchPlan, resources: WorkerResources | None) -> Trials:
    log.info("Loading the model")
    job, started = setup.job, time.perf_counter()
    changes = {
        "workers": job.workers.model_copy(update={"batch_size": max(request.batch_sizes, default="auto")}),
        # Or a looping row couldn't be told from the others.
        "sampling": job.sampling.model_copy(update={"stop_loops": True}),
    }
    loaded = load(replace(setup, job=job.model_copy(update=changes)), resources, list(request.speculations.values()))
    rewriter, speculations = loaded.rewriter, dict(zip(request.speculations, loaded.speculations, strict=True))
    load_seconds = time.perf_counter() - started
    sizes = request.batch_sizes or (rewriter.capacity.rows,)

    def run(label: str, size: int, rows: Sequence[int]) -> Run:
        loop = rewriter.new_loop(speculations[label], size)  # which has learnt nothing
        started = time.perf_counter()
        completions = rewriter.rewrite(loop, [sample.rows[at] for at in rows], [sample.sources[at] for at in rows])
        return Run(time.perf_counter() - started, completions, loop.notes(), dict(loop.pauses()))

    # The warm-up touches the KV cache's memory, and finds the rows that loop.
    log.info("Warming up")
    first = run(list(request.speculations)[-1], max(sizes), range(len(sample.rows))).completions
    rows = [at for at, done in enumerate(first) if done.status in ("ok", "truncated")]
    left_out = dict(Counter(done.status for done in first if done.status not in ("ok", "truncated")))
    if not rows:
        causes = listing(dict.fromkeys(str(done.error) for done in first), 3)
        raise RedraftError(f"No row of the sample can be timed: {causes}. Raise --rows, or mend the job.")

    runs: dict[Setting, list[Run]] = {(label, size): [] for size in sizes for label in request.speculations}
    for repeat in range(request.repeats):
        for label, size in reversed(runs) if repeat % 2 else runs:  # a machine that drifts then favours none
            log.info(f"Repeat {repeat + 1} of {request.repeats}: {'plain' if label == PLAIN else label}, batch {size}")
            runs[label, size].append(run(label, size, rows))
    return Trials(loaded.device_name, torch.get_num_threads(), loaded.cache_version, load_seconds, rows, left_out, runs)
