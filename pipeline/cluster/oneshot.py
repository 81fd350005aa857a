"""One call each on a few workers, for the commands that only measure or look."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import Any, TypeVar

from ..config.sections import Workers
from ..errors import RedraftError
from .demand import ResourceRequest, request_resources
from .placement import WorkerResources
from .start import connect

T = TypeVar("T")


def call_workers(
    demand: ResourceRequest, build: Callable[[WorkerResources], Callable[..., T]], tasks: Sequence[tuple[Any, ...]]
) -> list[T]:
    """One worker for each task. They begin together, so that they slow each other as they would in a run."""
    from .pool import Answer, Lost, Pool, Ready  # Ray must wait until `connect` has prepared for it

    ready: list[str] = []
    answers: dict[str, T] = {}
    deadline = time.monotonic() + demand.wait_seconds
    with closing(Pool(demand.layout, demand.cluster.worker_environment, build)) as pool:
        for _ in tasks:
            pool.add_worker()
        while len(answers) < len(tasks):
            for event in pool.events(timeout=1):
                match event:
                    case Ready(worker):
                        ready.append(worker)
                        for name, task in zip(ready, tasks, strict=True) if len(ready) == len(tasks) else ():
                            pool.call(name, "__call__", *task)
                    case Answer(worker, value):
                        answers[worker] = value
                    case Lost():
                        raise event.error or RedraftError(f"The worker was lost: {event.cause}.")
            if len(pool.places) < len(tasks) and time.monotonic() > deadline:
                raise demand.unmet(demand.wait_seconds)
    return [answers[worker] for worker in ready]


def call_here_or_there(
    address: str | None, settings: Workers, weight_bytes: int, errand: Callable[[WorkerResources | None], T]
) -> T:
    """In this process, or with an `address`, on one worker of that cluster."""
    if address is None:
        return errand(None)
    with connect(address) as cluster:
        return call_workers(request_resources(cluster, settings, weight_bytes, 1), partial(partial, errand), [()])[0]
