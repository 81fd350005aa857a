"""What a job asks of a cluster whose nodes come and go."""

import logging
from dataclasses import dataclass, replace

from ..config.sections import Workers
from ..errors import RedraftError
from .placement import Node, WorkerLayout, choose_layout
from .start import Cluster

log = logging.getLogger(__name__)

_FIXED_WAIT_SECONDS, _SCALING_WAIT_SECONDS = 60, 900


@dataclass(frozen=True)
class ResourceRequest:
    cluster: Cluster
    layout: WorkerLayout
    follows_nodes: bool  # whether nodes that join get workers beyond the layout's count
    wait_seconds: float  # for the first worker's place
    replacement_seconds: float  # for another, once all are lost
    scales: bool = False

    def workers(self) -> int:
        return max(1, self.layout.fitting(self.cluster.nodes())) if self.follows_nodes else self.layout.count

    def unmet(self, seconds: float) -> RedraftError:
        return _no_room(self.cluster, self.layout.cpus, self.layout.gpus, seconds)


def request_resources(
    cluster: Cluster, settings: Workers, weight_bytes: int, most: int, *, waits: bool = True
) -> ResourceRequest:
    """`most` workers could be given any work. If no node can hold one, this `waits` for one, or else supposes one."""
    ceiling, gpus = None if cluster.is_embedded else cluster.ceiling(), settings.gpus
    scales = not cluster.is_embedded and bool(ceiling or settings.max)
    again = _SCALING_WAIT_SECONDS if settings.wait_seconds == "auto" else settings.wait_seconds
    wait = _FIXED_WAIT_SECONDS if settings.wait_seconds == "auto" and not scales else again
    needs_gpu = bool(ceiling and ceiling.gpus) if gpus == "auto" else gpus > 0
    nodes, most = cluster.nodes(), min(most, settings.max or most)
    if not cluster.is_embedded and not any(node.gpus if needs_gpu else node.cpus or node.gpus for node in nodes):
        nodes = _await_node(cluster, needs_gpu, wait) if waits else [Node(1, needs_gpu, 2**40)]
    if not scales:
        layout = choose_layout(settings, nodes, weight_bytes, most)
        return ResourceRequest(cluster, layout, settings.count == "auto" and not cluster.is_embedded, wait, again)
    # The nodes that are here show a worker's shape. More are to come, so the workers needn't share these.
    layout = choose_layout(settings.model_copy(update={"count": "auto"}), nodes, weight_bytes, most)
    count = settings.max or (
        layout.fitting([ceiling] if ceiling else []) if settings.count == "auto" else settings.count
    )
    return ResourceRequest(cluster, replace(layout, count=max(1, min(most, count))), False, wait, again, scales=True)


def _await_node(cluster: Cluster, needs_gpu: bool, seconds: float) -> list[Node]:
    import ray

    log.info(f"Waiting up to {seconds:g} s for a node with a {'GPU' if needs_gpu else 'CPU'} for a worker")
    request = ray.remote(lambda: None).options(num_cpus=0 if needs_gpu else 1, num_gpus=int(needs_gpu)).remote()
    if not ray.wait([request], timeout=seconds)[0]:
        ray.cancel(request)
        raise _no_room(cluster, 1, needs_gpu, seconds)
    return cluster.nodes()


def _no_room(cluster: Cluster, cpus: float, gpus: float, seconds: float) -> RedraftError:
    nodes = cluster.nodes()
    return RedraftError(
        f"No node had room for a worker with {cpus:g} CPUs and {gpus:g} GPUs within {seconds:g} s. The cluster has "
        f"{sum(node.cpus for node in nodes):g} CPUs and {sum(node.gpus for node in nodes):g} GPUs; `ray status` shows "
        "who holds them. Add a node, change workers.gpus, or raise workers.wait_seconds."
    )
