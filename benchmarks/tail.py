"""How long one of two workers stands idle at the end of a run, with a stand-in whose time follows its tokens."""

import argparse
import os
import tempfile
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from random import Random
from statistics import median

import pyarrow.parquet as pq

from pipeline.cluster.start import connect
from pipeline.config.job import Job
from pipeline.driver.plan import plan_run
from pipeline.driver.run import execute
from pipeline.requests import Generation, Request
from testbed.stand_in import StandIn, load_stand_in, model_folder
from testbed.workloads import Workload, built_in

from .common import count, make_job, show, show_header

_WORKERS = 2
_BATCH_ROWS = 64
_PASS_TOKENS = 512
_TOKENS_A_STEP = 3  # that a row gains, with its drafts
_EMPTY_STEP_TOKENS = 8  # reading the weights takes as long as computing so many tokens


@dataclass
class _Row:
    request: Request
    prompt_left: int
    output_left: int


class Paced(StandIn):
    """It batches like the native backend on a CPU. An output's length is its prompt's, give or take 30%."""

    def __init__(self, job: Job, token_seconds: float, arrivals: Path) -> None:
        super().__init__(job)
        self.info = replace(self.info, batch_size=_BATCH_ROWS)
        self._token_seconds = token_seconds
        self._rows: deque[_Row] = deque()
        # The workers start together, since these runs are so short that a late start would hide all else.
        (arrivals / str(os.getpid())).touch()
        while len(list(arrivals.iterdir())) < _WORKERS:
            time.sleep(0.01)

    def add(self, requests: Sequence[Request]) -> None:
        for request in requests:
            output = round(len(request.prompt) * Random(request.key).uniform(0.7, 1.3))
            self._rows.append(_Row(request, len(request.prompt), output))

    def step(self) -> list[Generation]:
        batch = [self._rows.popleft() for _ in range(min(len(self._rows), _BATCH_ROWS))]
        prefilled = written = 0
        for row in batch:
            chunk = min(row.prompt_left, _PASS_TOKENS - prefilled)
            row.prompt_left -= chunk
            prefilled += chunk
            if not row.prompt_left:
                gained = min(row.output_left, _TOKENS_A_STEP)
                row.output_left -= gained
                written += gained
        time.sleep((_EMPTY_STEP_TOKENS + prefilled + written) * self._token_seconds)
        self._rows.extendleft(row for row in reversed(batch) if row.output_left)
        return [self.answer(row.request) for row in batch if not row.output_left]


def workloads() -> dict[str, Workload]:
    words = " ".join(row["text"] for row in built_in("long").rows).split()
    random = Random(0)
    lengths = sorted(min(len(words), 10 + int(random.lognormvariate(4, 1))) for _ in range(1000))
    rows = [{"text": " ".join(words[:length])} for length in lengths]
    return {
        "1,000 rows, shortest first": Workload("sorted", "{text}", 0, rows),
        "200 rows, shortest first": Workload("sorted", "{text}", 0, rows[::5]),
        "200 rows, in no order": Workload("mixed", "{text}", 0, random.sample(rows[::5], 200)),
        "64 rows of `proofread`": built_in("proofread"),
        "8 rows of `long`": built_in("long"),
    }


def run_and_idle_seconds(workload: Workload, seconds: float) -> tuple[float, float]:
    """The stand-in is as fast as to need `seconds` for the tokens alone, if the workers share them evenly."""
    tokens = 2 * sum(len((workload.prompt + row["text"]).split()) for row in workload.rows)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        settings = {"workers.count": _WORKERS, "speculation.strategies": "none", "checks": False, "cache.reuse": False}
        job = make_job(replace(workload, max_new_tokens=2**16), str(model_folder(folder)), folder, settings)
        (folder / "arrivals").mkdir()
        backend = partial(Paced, token_seconds=seconds * _WORKERS / tokens, arrivals=folder / "arrivals")
        execute(plan_run(job), load=partial(load_stand_in, backend=backend))
        shards = pq.read_table(folder / "run" / "_redraft" / "stats.parquet").to_pylist()
    started = min(shard["started_at"] for shard in shards)
    ends = {shard["worker"]: shard["finished_at"] for shard in sorted(shards, key=lambda shard: shard["finished_at"])}
    first_end = min(ends.values()) if len(ends) == _WORKERS else started
    return max(ends.values()) - started, max(ends.values()) - first_end


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--seconds", type=count, default=8, help="that a run takes at the least")
    options.add_argument("--repeats", type=count, default=1)
    arguments = options.parse_args()
    with connect(None):  # it sends what is printed meanwhile to stderr
        runs = {
            label: [run_and_idle_seconds(workload, arguments.seconds) for _ in range(arguments.repeats)]
            for label, workload in workloads().items()
        }
    show_header("input", "run (s)", "one worker idle (s)", "share of the run")
    for label, own in runs.items():
        run, idle = map(median, zip(*own, strict=True))
        show(label, f"{run:.1f}", f"{idle:.1f}", f"{idle / run:.0%}")


if __name__ == "__main__":
    main()
