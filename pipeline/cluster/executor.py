"""Plain functions as Ray tasks on one CPU each."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import ray

from ..errors import RedraftError, brief
from .spreading import Spread
from .start import Cluster


def spreading_over(cluster: Cluster) -> Spread:
    return partial(_spread, cluster)


def _spread(cluster: Cluster, function: Callable[..., Any], calls: Sequence[tuple[Any, ...]]) -> Iterator[Any]:
    # Few at a time, so that results which wait for their turn don't fill the object store.
    window = 2 + int(sum(node.cpus for node in cluster.nodes()))
    task, running = ray.remote(_call), deque[Any]()
    try:
        for arguments in calls:
            running.append(
                (task.remote(cluster.worker_environment, function, arguments), partial(function, *arguments))
            )
            if len(running) >= window:
                yield _result(cluster, *running.popleft())
        while running:
            yield _result(cluster, *running.popleft())
    finally:
        for reference, _ in running:
            ray.cancel(reference)


def _call(environment: Mapping[str, str], function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    os.environ.update({**environment, "CUDA_VISIBLE_DEVICES": "", "RAYON_NUM_THREADS": "1"})
    return function(*arguments)


def _result(cluster: Cluster, reference: Any, here: Callable[[], Any]) -> Any:
    while not ray.wait([reference], timeout=1)[0]:
        if not any(node.cpus for node in cluster.nodes()):  # only a head is left, and no other may ever come
            ray.cancel(reference)
            return here()
    try:
        return ray.get(reference)
    except ray.exceptions.RayError as error:
        cause = error.cause if isinstance(error, ray.exceptions.RayTaskError) else error
        if isinstance(cause, RedraftError):
            raise cause from None
        raise RedraftError(f"A task failed: {type(cause).__name__}: {brief(cause)}") from error
