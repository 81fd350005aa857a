"""A pool of Ray actors, each pinned to its GPU or its cores, with one call in flight."""

import os
import socket
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import ray

from ..errors import RedraftError, brief
from .layout import Layout, Seat


@dataclass(frozen=True)
class Ready:
    worker: str


@dataclass(frozen=True)
class Answer:
    worker: str
    value: Any


@dataclass(frozen=True)
class Lost:
    worker: str
    cause: str


class _Host:
    """The actor. It builds its worker only once it knows its cores, since thread pools keep those they start on."""

    def place(self) -> str:
        return ray.get_runtime_context().get_node_id()

    def start(
        self,
        build: Callable[[Seat], Any],
        seat: Seat,
        environment: Mapping[str, str],
        cores: range | None,
        node_cpus: int,
    ) -> None:
        os.environ.update(environment)
        os.environ.update(dict.fromkeys(("OMP_NUM_THREADS", "RAYON_NUM_THREADS"), str(seat.threads)))
        # With OpenMP's default, threads that wait for a core taken by another program spin so long that all crawl.
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")
        if not seat.gpus:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Ray shows every GPU to an actor that asked for none
        allowed = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
        # Where Ray has only a quota of a larger machine, fixed cores would collide with the neighbours'.
        if cores and len(allowed) == node_cpus >= cores.stop:
            os.sched_setaffinity(0, allowed[cores.start : cores.stop])
        self._worker = build(replace(seat, name=f"{socket.gethostname()}/{seat.name}"))

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._worker, method)(*arguments)


class Pool:
    """A RedraftError in a worker is raised here as it is. Any other failure loses that worker."""

    def __init__(self, layout: Layout, environment: Mapping[str, str], build: Callable[[Seat], Any]) -> None:
        self._layout, self._environment, self._build = layout, environment, build
        self._actors: dict[str, Any] = {}
        self._calls: dict[Any, tuple[str, str]] = {}  # by reference: the worker, and the actor's method
        self._core_groups: dict[str, tuple[str, int]] = {}  # by worker: its node, and which of the node's groups
        self._started = 0

    def __len__(self) -> int:
        return len(self._actors)

    def add_worker(self) -> None:
        name = f"worker-{self._started}"
        self._started += 1
        self._actors[name] = ray.remote(_Host).options(num_cpus=self._layout.cpus, num_gpus=self._layout.gpus).remote()
        self._send(name, "place")

    def call(self, worker: str, method: str, *arguments: Any) -> None:
        self._send(worker, "call", method, *arguments)

    def next_event(self, timeout: float) -> Ready | Answer | Lost | None:
        done, _ = ray.wait(list(self._calls), timeout=timeout)
        return self._event(done[0]) if done else None

    def any_placed(self) -> bool:
        return bool(self._core_groups)

    def release(self, worker: str) -> None:
        ray.kill(self._actors.pop(worker))
        self._core_groups.pop(worker, None)
        self._calls = {reference: call for reference, call in self._calls.items() if call[0] != worker}

    def close(self) -> None:
        for worker in list(self._actors):
            self.release(worker)

    def _send(self, worker: str, method: str, *arguments: Any) -> None:
        self._calls[getattr(self._actors[worker], method).remote(*arguments)] = worker, method

    def _event(self, reference: Any) -> Ready | Answer | Lost | None:
        worker, method = self._calls.pop(reference)
        try:
            value = ray.get(reference)
        except ray.exceptions.RayError as error:
            cause = error.cause if isinstance(error, ray.exceptions.RayTaskError) else error
            if isinstance(cause, RedraftError):
                raise cause from None
            self.release(worker)
            return Lost(worker, f"{type(cause).__name__}: {brief(cause)}")
        if method == "place":
            self._start(worker, value)
            return None
        return Ready(worker) if method == "start" else Answer(worker, value)

    def _start(self, worker: str, node: str) -> None:
        layout, taken = self._layout, set(self._core_groups.values())
        group = next(group for group in range(len(taken) + 1) if (node, group) not in taken)
        self._core_groups[worker] = node, group
        threads = max(1, int(layout.cpus))
        cores = range(group * threads, (group + 1) * threads) if not layout.gpus and layout.cpus >= 1 else None
        node_cpus = next(int(entry["Resources"].get("CPU", 0)) for entry in ray.nodes() if entry["NodeID"] == node)
        seat = Seat(worker, threads, layout.gpus, layout.memory_share)
        self._send(worker, "start", self._build, seat, self._environment, cores, node_cpus)
