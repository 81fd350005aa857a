"""A pool of Ray actors, each pinned to its GPU or its cores, with one call in flight."""

import logging
import os
import socket
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import ray

from ..errors import RedraftError, brief
from . import ray_compat
from .forkserver import IMPORT_DEFAULTS
from .placement import WorkerLayout, WorkerResources

log = logging.getLogger(__name__)


class Slot(NamedTuple):
    """Where a worker runs."""

    node: str
    name: str  # its GPUs, or its group of cores

    @property
    def whole_node(self) -> "Slot":
        return Slot(self.node, "")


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
    slot: Slot | None
    with_its_node: bool = False
    was_preempted: bool = False  # the cloud had announced that it takes the node back
    error: RedraftError | None = None


Event = Ready | Answer | Lost


class _NoteHandler(logging.Handler):
    """Tells the driver what a worker that is still loading waits for."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.INFO:
            ray_compat.post_note(record.getMessage())


class _Actor:
    """It builds its worker only once it knows its cores, since thread pools keep those they start on."""

    def locate(self) -> tuple[str, str]:
        return ray.get_runtime_context().get_node_id(), ",".join(map(str, ray.get_gpu_ids()))

    def ping(self) -> None:
        return

    def start(
        self,
        build: Callable[[WorkerResources], Any],
        resources: WorkerResources,
        environment: Mapping[str, str],
        cores: range | None,
        node_cpus: int,
    ) -> None:
        os.environ.update({**IMPORT_DEFAULTS, **os.environ, **environment})
        os.environ.update(dict.fromkeys(("OMP_NUM_THREADS", "RAYON_NUM_THREADS"), str(resources.threads)))
        if not resources.gpus:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Ray shows every GPU to an actor that asked for none
        allowed = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
        # Where Ray has only a quota of a larger machine, fixed cores would collide with the neighbours'.
        if cores and len(allowed) == node_cpus >= cores.stop:
            os.sched_setaffinity(0, allowed[cores.start : cores.stop])
        logger = logging.getLogger(__name__.partition(".")[0])
        logger.setLevel(logging.INFO)
        logger.addHandler(notes := _NoteHandler())
        self._worker = build(replace(resources, name=f"{socket.gethostname()}/{resources.name}"))
        logger.removeHandler(notes)

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._worker, method)(*arguments)


class Pool:
    """A worker waits for a node that has room for it, which is what makes an autoscaler add one."""

    def __init__(
        self, layout: WorkerLayout, environment: Mapping[str, str], build: Callable[[WorkerResources], Any]
    ) -> None:
        self._layout = layout
        self._environment = environment
        self._build = build
        self._actors: dict[str, Any] = {}
        self._calls: dict[Any, tuple[str, str]] = {}  # by reference: the worker, and the actor's method
        self._retired: set[Slot] = set()
        self._parked: list[tuple[Slot, Any]] = []
        self._started = 0
        self._notes_shown: set[str] = set()
        self.slots: dict[str, Slot] = {}  # of the workers that have found one

    @property
    def workers(self) -> list[str]:
        return list(self._actors)

    def add_worker(self) -> None:
        name = f"worker-{self._started}"
        self._started += 1
        self._actors[name] = ray.remote(_Actor).options(num_cpus=self._layout.cpus, num_gpus=self._layout.gpus).remote()
        self._send(name, "locate")

    def call(self, worker: str, method: str, *arguments: Any) -> None:
        self._send(worker, "call", method, *arguments)

    def events(self, timeout: float) -> list[Event]:
        """All that have happened, or else the first within `timeout`."""
        if not self._calls:
            time.sleep(timeout)
        waiting = list(self._calls)
        done, others = ray.wait(waiting, timeout=timeout)
        if any(method == "start" for _, method in self._calls.values()):
            self._show_notes()
        if done and others:
            done += ray.wait(others, num_returns=len(others), timeout=0)[0]
        return [event for reference in done if (event := self._event(reference))]

    def retire(self, slot: Slot) -> None:
        """No new worker starts there. An idle actor takes the slot instead, so that Ray offers others."""
        self._retired.add(slot)

    def release(self, worker: str) -> None:
        ray.kill(self._actors.pop(worker))
        self.slots.pop(worker, None)
        self._calls = {reference: call for reference, call in self._calls.items() if call[0] != worker}

    def close(self) -> None:
        for worker in self.workers:
            self.release(worker)
        for _, actor in self._parked:
            ray.kill(actor)

    def _show_notes(self) -> None:
        for note in ray_compat.take_notes():
            if note not in self._notes_shown:
                self._notes_shown.add(note)
                log.info(note)

    def _send(self, worker: str, method: str, *arguments: Any) -> None:
        self._calls[getattr(self._actors[worker], method).remote(*arguments)] = worker, method

    def _event(self, reference: Any) -> Event | None:
        worker, method = self._calls.pop(reference)
        try:
            value = ray.get(reference)
        except ray.exceptions.ActorUnavailableError:
            # Ray doesn't know yet whether the process has died or its whole node. Ask until it does.
            self._send(worker, "ping")
            return None
        except ray.exceptions.RayError as error:
            return self._lose(worker, error)
        if method == "ping":  # it lives, but the answer to its last call is lost
            return self._lose(worker, ConnectionError("the connection to it broke"))
        if method == "locate":
            self._start(worker, *value)
            return None
        return Ready(worker) if method == "start" else Answer(worker, value)

    def _lose(self, worker: str, error: Exception) -> Lost:
        slot = self.slots.get(worker)
        self.release(worker)
        cause = getattr(error, "cause", None) or error
        if isinstance(cause, RedraftError):
            return Lost(worker, str(cause), slot, error=cause)
        was_preempted = getattr(error, "preempted", False)
        if was_preempted or (slot and not _node(slot.node).get("Alive")):
            return Lost(worker, "its node is gone", slot, with_its_node=True, was_preempted=was_preempted)
        died = slot and isinstance(error, ray.exceptions.RayActorError)
        return Lost(worker, "its process died" if died else f"{type(cause).__name__}: {brief(cause)}", slot)

    def _start(self, worker: str, node: str, gpus: str) -> None:
        layout = self._layout
        taken = {*self.slots.values(), *(slot for slot, _ in self._parked)}
        group = next(group for group in range(len(taken) + 1) if (node, f"cores {group}") not in taken)
        slot = Slot(node, f"GPU {gpus}" if layout.gpus else f"cores {group}")
        if self._retired & {slot, slot.whole_node}:
            self._parked.append((slot, self._actors.pop(worker)))
            return
        self.slots[worker] = slot
        threads = max(1, int(layout.cpus))
        cores = range(group * threads, (group + 1) * threads) if not layout.gpus and layout.cpus >= 1 else None
        node_cpus = int(_node(node).get("Resources", {}).get("CPU", 0))
        resources = WorkerResources(worker, threads, layout.gpus, layout.memory_share)
        self._send(worker, "start", self._build, resources, self._environment, cores, node_cpus)


def _node(node: str) -> dict[str, Any]:
    return next((entry for entry in ray.nodes() if entry["NodeID"] == node), {})
