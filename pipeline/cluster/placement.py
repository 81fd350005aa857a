"""How many workers a job gets on a cluster whose nodes come and go, and which GPUs or cores each one holds."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..config.sections import Workers
from ..errors import JobError, RedraftError
from .start import Cluster, Node

log = logging.getLogger(__name__)


_GPU_WORKER_THREADS = 4


@dataclass(frozen=True)
class WorkerLayout:
    """How many workers a run gets, and the size of each."""

    count: int
    cpus: float  # for each worker
    gpus: float
    memory_share: float  # of a node's memory
    memory: float = 0  # bytes that a CPU worker needs

    def fitting(self, nodes: Sequence[Node]) -> int:
        return sum(map(self._on_node, nodes))

    def _on_node(self, node: Node) -> int:
        by_cpus = int(node.cpus / self.cpus + 1e-9) if self.cpus else math.inf
        if self.gpus:
            return int(min(by_cpus, _workers_on_gpus(node, self.gpus)))
        by_memory = max(1, node.memory // self.memory) if self.memory and node.memory else math.inf
        return int(min(by_cpus, by_memory))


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
    gpus = 0.5 ** math.ceil(math.log2(math.ceil(asked / total_gpus))) if settings.gpus == "auto" else settings.gpus
    most_gpus = max(node.gpus for node in nodes)
    room = [(node, workers) for node in nodes if (workers := _workers_on_gpus(node, gpus))]
    if not room:
        raise JobError(f"workers.gpus is {gpus:g}, but no node has more than {most_gpus:g}. A worker can't span nodes.")
    fitting = sum(workers for _, workers in room)
    count = fitting if settings.count == "auto" else settings.count
    if count > fitting:
        raise JobError(
            f"{count} workers with {gpus:g} GPUs each don't fit on {total_gpus} GPUs. "
            "Lower workers.count or workers.gpus."
        )
    cpus = min(_GPU_WORKER_THREADS * math.ceil(gpus), *(node.cpus / workers for node, workers in room))
    return WorkerLayout(min(count, most_workers), _holdable(cpus), gpus, gpus / most_gpus)


def _workers_on_gpus(node: Node, gpus: float) -> int:
    """A worker holds a share of one GPU, or several whole ones."""
    return int(node.gpus // gpus) if gpus >= 1 else int(node.gpus) * int(1 / gpus + 1e-9)


def _on_cpus(settings: Workers, nodes: Sequence[Node], weight_bytes: int, most_workers: int) -> WorkerLayout:
    if not nodes:
        raise JobError("The cluster has no node with a CPU or a GPU for a worker.")
    smallest = min(nodes, key=lambda node: node.cpus)
    count = settings.count
    memory = 3 * weight_bytes + 2**30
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
    on_each = math.ceil(count / len(nodes))
    return WorkerLayout(count, _holdable(smallest.cpus / on_each), 0, 1 / on_each)


def _holdable(cpus: float) -> float:
    """Ray takes whole numbers above 1, and four decimals below."""
    return int(cpus) if cpus >= 1 else int(cpus * 1000) / 1000


_FIXED_WAIT_SECONDS = 60
_SCALING_WAIT_SECONDS = 900


@dataclass(frozen=True)
class ResourceRequest:
    """What a job asks of a cluster."""

    cluster: Cluster
    layout: WorkerLayout
    follows_nodes: bool  # whether nodes that join get workers beyond the layout's count
    wait_seconds: float  # for the first worker's slot
    replacement_seconds: float  # for another, once all are lost
    scales: bool = False  # whether an autoscaler adds nodes for workers that wait

    def workers(self) -> int:
        return max(1, self.layout.fitting(self.cluster.nodes())) if self.follows_nodes else self.layout.count

    def unmet(self, seconds: float) -> RedraftError:
        return _no_room(self.cluster, self.layout.cpus, self.layout.gpus, seconds)


def request_resources(
    cluster: Cluster, settings: Workers, weight_bytes: int, most: int, *, waits: bool = True
) -> ResourceRequest:
    """`most` workers could be given any work. If no node can hold one, this `waits` for one, or else supposes one."""
    ceiling = None if cluster.is_embedded else cluster.ceiling()
    scales = not cluster.is_embedded and bool(ceiling or settings.max)
    most = min(most, settings.max or most)
    if settings.wait_seconds == "auto":
        wait_seconds: float = _SCALING_WAIT_SECONDS if scales else _FIXED_WAIT_SECONDS
        replacement_seconds: float = _SCALING_WAIT_SECONDS
    else:
        wait_seconds = replacement_seconds = settings.wait_seconds

    node_gpus = int(bool(ceiling and ceiling.gpus)) if settings.gpus == "auto" else math.ceil(settings.gpus)
    nodes = cluster.nodes()
    has_fitting_node = any(node.gpus >= node_gpus if node_gpus else node.cpus or node.gpus for node in nodes)
    if not cluster.is_embedded and not has_fitting_node:
        nodes = _await_node(cluster, node_gpus, wait_seconds) if waits else [Node(1, node_gpus, 2**40)]

    if scales:
        # The nodes that are here show a worker's shape. More are to come, so the workers needn't share these.
        layout = choose_layout(settings.model_copy(update={"count": "auto"}), nodes, weight_bytes, most)
        count = layout.fitting([ceiling] if ceiling else []) if settings.count == "auto" else settings.count
        layout = replace(layout, count=max(1, min(most, settings.max or count)))
    else:
        layout = choose_layout(settings, nodes, weight_bytes, most)
    follows_nodes = not scales and not cluster.is_embedded and settings.count == "auto"
    return ResourceRequest(cluster, layout, follows_nodes, wait_seconds, replacement_seconds, scales)


def _await_node(cluster: Cluster, gpus: int, seconds: float) -> list[Node]:
    import ray

    needs = {0: "a CPU", 1: "a GPU"}.get(gpus, f"{gpus} GPUs")
    log.info(f"Waiting up to {seconds:g} s for a node with {needs} for a worker")
    request = ray.remote(lambda: None).options(num_cpus=0 if gpus else 1, num_gpus=gpus).remote()
    if not ray.wait([request], timeout=seconds)[0]:
        ray.cancel(request)
        raise _no_room(cluster, 1, gpus, seconds)
    return cluster.nodes()


def _no_room(cluster: Cluster, cpus: float, gpus: float, seconds: float) -> RedraftError:
    nodes = cluster.nodes()
    return RedraftError(
        f"No node had room for a worker with {cpus:g} CPUs and {gpus:g} GPUs within {seconds:g} s. The cluster has "
        f"{sum(node.cpus for node in nodes):g} CPUs and {sum(node.gpus for node in nodes):g} GPUs; `ray status` shows "
        "who holds them. Add a node, change workers.gpus, or raise workers.wait_seconds."
    )
