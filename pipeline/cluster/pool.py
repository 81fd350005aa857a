"""A pool of Ray actors, each pinned to its GPU or its cores, with one call in flight."""

import os
import socket
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import ray

from ..errors import RedraftError, brief
from .placement import WorkerLayout, WorkerResources


class Slot(NamedTuple):
    node: str
    slot: str  # its GPUs, or its group of cores; empty for the whole node


@dataclass(frozen=True)
class Ready:
    worker: str


@dataclass(frozen=True)
class Answer:
    worker: str
    value: Any


@dataclass(frozen=True)
class Lost:
    """The worker is gone. `error` is set if it gave up, in words for the user."""

    worker: str
    cause: str
    place: Slot | None
    with_its_node: bool = False
    was_preempted: bool = False  # the cloud had announced that it takes the node back
    error: RedraftError | None = None


Event = Ready | Answer | Lost


class _Host:
    """The actor. It builds its worker only once it knows its cores, since thread pools keep those they start on."""

    def place(self) -> tuple[str, str]:
        return ray.get_runtime_context().get_node_id(), ",".join(map(str, ray.get_gpu_ids()))

    def start(
        self,
        build: Callable[[WorkerResources], Any],
        resources: WorkerResources,
        environment: Mapping[str, str],
        cores: range | None,
        node_cpus: int,
    ) -> None:
        os.environ.update(environment)
        os.environ.update(dict.fromkeys(("OMP_NUM_THREADS", "RAYON_NUM_THREADS"), str(resources.threads)))
        # With OpenMP's default, threads that wait for a core taken by another program spin so long that all crawl.
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")
        if not resources.gpus:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Ray shows every GPU to an actor that asked for none
        allowed = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
        # Where Ray has only a quota of a larger machine, fixed cores would collide with the neighbours'.
        if cores and len(allowed) == node_cpus >= cores.stop:
            os.sched_setaffinity(0, allowed[cores.start : cores.stop])
        self._worker = build(replace(resources, name=f"{socket.gethostname()}/{resources.name}"))

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._worker, method)(*arguments)


class Pool:
    """A worker waits for a node that has room for it, which is what makes an autoscaler add one."""

    def __init__(
        self, layout: WorkerLayout, environment: Mapping[str, str], build: Callable[[WorkerResources], Any]
    ) -> None:
        self._layout, self._environment, self._build = layout, environment, build
        self._actors: dict[str, Any] = {}
        self._calls: dict[Any, tuple[str, str]] = {}  # by reference: the worker, and the actor's method
        self._retired: set[Slot] = set()
        self._parked: list[tuple[Slot, Any]] = []
        self._started = 0
        self.places: dict[str, Slot] = {}  # of the workers that have found one

    @property
    def workers(self) -> list[str]:
        return list(self._actors)

    def add_worker(self) -> None:
        name = f"worker-{self._started}"
        self._started += 1
        self._actors[name] = ray.remote(_Host).options(num_cpus=self._layout.cpus, num_gpus=self._layout.gpus).remote()
        self._send(name, "place")

    def call(self, worker: str, method: str, *arguments: Any) -> None:
        self._send(worker, "call", method, *arguments)

    def events(self, timeout: float) -> list[Event]:
        """All that have happened, or else the first within `timeout`."""
        if not self._calls:
            time.sleep(timeout)
        waiting = list(self._calls)
        done, others = ray.wait(waiting, timeout=timeout)
        done += ray.wait(others, num_returns=len(others), timeout=0)[0] if done and others else []
        return [event for reference in done if (event := self._event(reference))]

    def retire(self, place: Slot) -> None:
        """No new worker starts there. An idle actor takes the place instead, so that Ray offers others."""
        self._retired.add(place)

    def release(self, worker: str) -> None:
        ray.kill(self._actors.pop(worker))
        self.places.pop(worker, None)
        self._calls = {reference: call for reference, call in self._calls.items() if call[0] != worker}

    def close(self) -> None:
        for worker in self.workers:
            self.release(worker)
        for _, actor in self._parked:
            ray.kill(actor)

    def _send(self, worker: str, method: str, *arguments: Any) -> None:
        self._calls[getattr(self._actors[worker], method).remote(*arguments)] = worker, method

    def _event(self, reference: Any) -> Event | None:
        worker, method = self._calls.pop(reference)
        try:
            value = ray.get(reference)
        except ray.exceptions.RayError as error:
            return self._lose(worker, error)
        if method == "place":
            self._start(worker, *value)
            return None
        return Ready(worker) if method == "start" else Answer(worker, value)

    def _lose(self, worker: str, error: Exception) -> Lost:
        place = self.places.get(worker)
        self.release(worker)
        cause = getattr(error, "cause", None) or error
        if isinstance(cause, RedraftError):
            return Lost(worker, str(cause), place, error=cause)
        was_preempted = getattr(error, "preempted", False)
        if was_preempted or (place and not _node(place.node).get("Alive")):
            return Lost(worker, "its node is gone", place, with_its_node=True, was_preempted=was_preempted)
        died = place and isinstance(error, ray.exceptions.RayActorError)
        return Lost(worker, "its process died" if died else f"{type(cause).__name__}: {brief(cause)}", place)

    def _start(self, worker: str, node: str, gpus: str) -> None:
        layout, taken = self._layout, {*self.places.values(), *(place for place, _ in self._parked)}
        group = next(group for group in range(len(taken) + 1) if (node, f"cores {group}") not in taken)
        place = Slot(node, f"GPU {gpus}" if layout.gpus else f"cores {group}")
        if self._retired & {place, Slot(node, "")}:
            self._parked.append((place, self._actors.pop(worker)))
            return
        self.places[worker], threads = place, max(1, int(layout.cpus))
        cores = range(group * threads, (group + 1) * threads) if not layout.gpus and layout.cpus >= 1 else None
        node_cpus = int(_node(node).get("Resources", {}).get("CPU", 0))
        resources = WorkerResources(worker, threads, layout.gpus, layout.memory_share)
        self._send(worker, "start", self._build, resources, self._environment, cores, node_cpus)


def _node(node: str) -> dict[str, Any]:
    return next((entry for entry in ray.nodes() if entry["NodeID"] == node), {})
