"""How many workers a cluster gets, and what each holds. Plain arithmetic."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..config.sections import Workers
from ..errors import JobError

_GPU_WORKER_THREADS = 4


@dataclass(frozen=True)
class Node:
    cpus: float
    gpus: float
    memory: float


@dataclass(frozen=True)
class WorkerLayout:
    count: int
    cpus: float  # for each worker
    gpus: float
    memory_share: float  # of a node's memory
    memory: float = 0  # that a CPU worker needs

    def fitting(self, nodes: Sequence[Node]) -> int:
        return sum(map(self._on_node, nodes))

    def _on_node(self, node: Node) -> int:
        by_cpus = int(node.cpus / self.cpus + 1e-9) if self.cpus else math.inf
        if self.gpus:
            return int(min(by_cpus, int(node.gpus) * int(1 / self.gpus + 1e-9)))
        return int(min(by_cpus, max(1, node.memory // self.memory) if self.memory and node.memory else math.inf))


@dataclass(frozen=True)
class WorkerResources:
    """What one worker has been given."""

    name: str
    threads: int
    gpus: float
    memory_share: float


def choose_layout(settings: Workers, nodes: Sequence[Node], weight_bytes: int, most_workers: int) -> WorkerLayout:
    """`most_workers` is how many could be given any work."""
    total_gpus = int(sum(node.gpus for node in nodes))
    if settings.gpus == 0 or (settings.gpus == "auto" and not total_gpus):
        return _on_cpus(settings, [node for node in nodes if node.cpus], weight_bytes, most_workers)
    if not total_gpus:
        raise JobError(f"workers.gpus is {settings.gpus}, but Ray sees no GPU. Set it to 0 or auto.")
    asked = total_gpus if settings.count == "auto" else settings.count
    # Shares are powers of two: Ray has hung on uneven ones.
    gpus = 0.5 ** (-(-asked // total_gpus) - 1).bit_length() if settings.gpus == "auto" else settings.gpus
    on_each_gpu = int(1 / gpus + 1e-9)
    if asked > total_gpus * on_each_gpu:
        raise JobError(
            f"{asked} workers with {gpus} GPUs each don't fit on {total_gpus} GPUs. "
            "Lower workers.count or workers.gpus."
        )
    count = total_gpus * on_each_gpu if settings.count == "auto" else asked
    with_gpus = [node for node in nodes if node.gpus]
    cpus = min(_GPU_WORKER_THREADS, *(node.cpus / (node.gpus * on_each_gpu) for node in with_gpus))
    return WorkerLayout(min(count, most_workers), _holdable(cpus), gpus, gpus / max(node.gpus for node in with_gpus))


def _on_cpus(settings: Workers, nodes: Sequence[Node], weight_bytes: int, most_workers: int) -> WorkerLayout:
    if not nodes:
        raise JobError("The cluster has no node with a CPU or a GPU for a worker.")
    smallest = min(nodes, key=lambda node: node.cpus)
    count, memory = settings.count, 3 * weight_bytes + 2**30
    if count == "auto":
        fitting = min(node.memory for node in nodes) // memory
        # One for each core where memory allows: they never wait for each other, as threads do.
        on_smallest = max(1, min(smallest.cpus // 1, fitting))
        count = max(1, int(sum(node.cpus * on_smallest // smallest.cpus for node in nodes)))
    count = min(count, most_workers)
    # The most cores for each worker with which all of them still fit.
    for cpus in range(int(max(node.cpus for node in nodes)), 0, -1):
        if sum(node.cpus // cpus for node in nodes) >= count:
            return WorkerLayout(count, cpus, 0, 1 / min(count, max(node.cpus // cpus for node in nodes)), memory)
    on_each = -(-count // len(nodes))
    return WorkerLayout(count, _holdable(smallest.cpus / on_each), 0, 1 / on_each)


def _holdable(cpus: float) -> float:
    """Ray takes whole numbers above 1, and four decimals below."""
    return int(cpus) if cpus >= 1 else int(cpus * 1000) / 1000
