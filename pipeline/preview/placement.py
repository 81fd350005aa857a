"""Running a preview's trials as the run would place its workers."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

from ..cluster.layout import Layout, Seat
from ..cluster.start import Cluster
from ..errors import RedraftError
from .messages import Findings, Task


def run_trials(
    cluster: Cluster, layout: Layout, build: Callable[[Seat], Any], tasks: Sequence[Task], wait_seconds: float
) -> list[Findings]:
    """One worker for each task. They begin together, so that they slow each other as they would in a run."""
    from ..cluster.pool import Answer, Lost, Pool, Ready  # Ray must wait until `connect` has prepared for it

    ready: list[str] = []
    answers: dict[str, Findings] = {}
    deadline = time.monotonic() + wait_seconds
    with closing(Pool(layout, cluster.worker_environment, build)) as pool:
        for _ in tasks:
            pool.add_worker()
        while len(answers) < len(tasks):
            match pool.next_event(timeout=1):
                case Ready(worker):
                    ready.append(worker)
                    for name, task in zip(ready, tasks, strict=True) if len(ready) == len(tasks) else ():
                        pool.call(name, "run", task)
                case Answer(worker, findings):
                    answers[worker] = findings
                case Lost(_, cause):
                    raise RedraftError(f"The preview lost its worker: {cause}")
                case None if not pool.any_placed() and time.monotonic() > deadline:
                    raise RedraftError(f"Ray found no room for a worker in {wait_seconds:g} s. Check `ray status`.")
    return [answers[worker] for worker in ready]
