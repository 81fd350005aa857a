"""Work on a cluster other than a run's: plain functions as tasks, and a single call on a few workers."""

import os
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any, TypeVar

from ..config.sections import Workers
from ..errors import RedraftError, brief
from .placement import ResourceRequest, WorkerResources, request_resources
from .start import Cluster, connect

# Ray is imported within functions, since that must wait until `connect` has prepared its environment.

T = TypeVar("T")

# Calls a function with each tuple of arguments, and yields the results in order.
TaskMap = Callable[[Callable[..., Any], Sequence[tuple[Any, ...]]], Iterator[Any]]


def map_here(function: Callable[..., Any], calls: Sequence[tuple[Any, ...]]) -> Iterator[Any]:
    """The TaskMap that needs no cluster."""
    return (function(*arguments) for arguments in calls)


def map_on(cluster: Cluster) -> TaskMap:
    """Each call is a Ray task on one CPU."""
    return partial(_map_on, cluster)


def _map_on(cluster: Cluster, function: Callable[..., Any], calls: Sequence[tuple[Any, ...]]) -> Iterator[Any]:
    import ray

    # Few at a time, so that results which wait for their turn don't fill the object store.
    window = 2 + int(sum(node.cpus for node in cluster.nodes()))
    task = ray.remote(_run_task)
    running: deque[tuple[Any, Callable[[], Any]]] = deque()
    try:
        for arguments in calls:
            reference = task.remote(cluster.worker_environment, function, arguments)
            running.append((reference, partial(function, *arguments)))
            if len(running) >= window:
                yield _result(cluster, *running.popleft())
        while running:
            yield _result(cluster, *running.popleft())
    finally:
        for reference, _ in running:
            ray.cancel(reference)


def _run_task(environment: Mapping[str, str], function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    os.environ.update({**environment, "CUDA_VISIBLE_DEVICES": "", "RAYON_NUM_THREADS": "1"})
    return function(*arguments)


def _result(cluster: Cluster, reference: Any, run_here: Callable[[], Any]) -> Any:
    import ray

    while not ray.wait([reference], timeout=1)[0]:
        if not any(node.cpus for node in cluster.nodes()):  # only a head is left, and no other may ever come
            ray.cancel(reference)
            return run_here()
    try:
        return ray.get(reference)
    except ray.exceptions.RayError as error:
        cause = error.cause if isinstance(error, ray.exceptions.RayTaskError) else error
        if isinstance(cause, RedraftError):
            raise cause from None
        raise RedraftError(f"A task failed: {type(cause).__name__}: {brief(cause)}") from error


def call_workers(
    request: ResourceRequest, build: Callable[[WorkerResources], Callable[..., T]], calls: Sequence[tuple[Any, ...]]
) -> list[T]:
    """Build a worker for each of `calls`, and call it once. All begin together, to slow each other as in a run."""
    from .pool import Answer, Lost, Pool, Ready

    ready: list[str] = []
    answers: dict[str, T] = {}
    deadline = time.monotonic() + request.wait_seconds
    with closing(Pool(request.layout, request.cluster.worker_environment, build)) as pool:
        for _ in calls:
            pool.add_worker()
        while len(answers) < len(calls):
            for event in pool.events(timeout=1):
                match event:
                    case Ready(worker):
                        ready.append(worker)
                        if len(ready) == len(calls):
                            for name, arguments in zip(ready, calls, strict=True):
                                pool.call(name, "__call__", *arguments)
                    case Answer(worker, value):
                        answers[worker] = value
                    case Lost():
                        raise event.error or RedraftError(f"The worker was lost: {event.cause}.")
            if len(pool.slots) < len(calls) and time.monotonic() > deadline:
                raise request.unmet(request.wait_seconds)
    return [answers[worker] for worker in ready]


def call_once(
    function: Callable[[WorkerResources | None], T], address: str | None, settings: Workers, weight_bytes: int
) -> T:
    """In this process, or with an `address`, on one worker of that cluster."""
    if address is None:
        return function(None)
    with connect(address) as cluster:
        request = request_resources(cluster, settings, weight_bytes, most=1)
        [result] = call_workers(request, lambda resources: partial(function, resources), [()])
    return result
