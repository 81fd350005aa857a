"""Joining a Ray cluster, or starting one in this process that talks to nothing but loopback."""

import logging
import os
import re
import secrets
import signal
import site
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import JobError, brief
from . import ray_compat
from .forkserver import ForkServer
from .scratch import record_agents, scratch_home

_PACKAGE_PARENT = Path(__file__).resolve().parents[2]
_PYTHON_PATH = [] if _PACKAGE_PARENT.name in ("site-packages", "dist-packages") else [str(_PACKAGE_PARENT)]
# Cards from before Ampere, as Ray names them. The driver may have no GPU of its own to ask.
_OLD_GPU = re.compile(r"accelerator_type:(T4G?|[KMPV]\d+S?|RTX-8000|TITAN.*|GeForce-(GTX-|RTX-20).*)")


@dataclass(frozen=True)
class Node:
    cpus: float
    gpus: float
    memory: float


class Cluster:
    def __init__(self, worker_environment: Mapping[str, str], *, is_embedded: bool = False) -> None:
        self.worker_environment = dict(worker_environment)
        self.is_embedded = is_embedded

    def nodes(self) -> list[Node]:
        import ray

        alive = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        return [Node(node.get("CPU", 0), node.get("GPU", 0), node.get("memory", 0)) for node in alive]

    def has_bfloat16(self) -> bool:
        """Whether no node has a GPU that only emulates it."""
        import ray

        return not any(_OLD_GPU.fullmatch(name) for node in ray.nodes() if node["Alive"] for name in node["Resources"])

    def ceiling(self) -> Node | None:
        """All that an autoscaler may provide, if the cluster has one that can still add nodes."""
        most = ray_compat.autoscaler_maximum()
        can_add = most.get("CPU", 0) > sum(node.cpus for node in self.nodes())
        return Node(most["CPU"], most.get("GPU", 0), 0) if can_add else None


@contextmanager
def preload(modules: Sequence[str], address: str | None) -> Iterator[ForkServer | None]:
    """Begin to import `modules` for the workers, if `connect` is going to embed Ray. Pass it what this gives."""
    if not modules or address or _has_joined() or sys.platform != "linux":
        yield None
        return
    with closing(ForkServer(modules, _PYTHON_PATH)) as forkserver:
        yield forkserver


@contextmanager
def connect(address: str | None, forkserver: ForkServer | None = None) -> Iterator[Cluster]:
    """Use the Ray that this process has already joined, else the one at `address`, else an embedded one."""
    if _has_joined():
        yield Cluster({})
        return
    with ExitStack() as stack:
        yield _join(address, stack) if address else _embed(stack, forkserver)


def _has_joined() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def _join(address: str, stack: ExitStack) -> Cluster:
    if address.startswith(("http://", "https://")):
        raise JobError(f"--address takes the head node's host:port, or 'auto'; {address} is its dashboard.")
    try:
        _init(stack, address=address)
    except Exception as error:  # Ray raises several kinds, by where connecting stops
        if "version mismatch" in str(error).lower():
            raise JobError(
                f"Can't join the Ray cluster at {address}: a driver needs the cluster's own Ray and Python versions. "
                f"Install those, or use `redraft submit`, which runs the driver on the cluster.\n{error}"
            ) from error
        raise JobError(f"Can't join the Ray cluster at {address}: {brief(error)}") from error
    return Cluster({})


def _embed(stack: ExitStack, forkserver: ForkServer | None) -> Cluster:
    real_home = os.path.expanduser("~")
    with starting_privately(stack), ray_compat.lean_head(forkserver):
        _init(
            stack,
            address="local",
            include_dashboard=False,
            object_store_memory=100 << 20,  # no document passes through it
            # Else Ray starts a process for each core, needed or not, and waits for them all.
            _system_config={"enable_worker_prestart": False, "prestart_worker_first_driver": False},
        )
    return Cluster({"HOME": real_home}, is_embedded=True)


@contextmanager
def starting_privately(stack: ExitStack) -> Iterator[None]:
    """Nodes that start within this block keep to loopback. `stack` must last as long as they do."""
    # A head node asks cloud metadata addresses where it runs, unless its HOME holds this file.
    home = stack.enter_context(scratch_home())
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    real_home = os.path.expanduser("~")
    private = {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # binds to loopback, on Linux too
        "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32),
        # These are read before a worker gets the real HOME back.
        "FSSPEC_CONFIG_DIR": os.environ.get("FSSPEC_CONFIG_DIR") or os.path.join(real_home, ".config", "fsspec"),
        "PYTHONUSERBASE": site.getuserbase(),
    }
    stack.enter_context(environment(private))
    with environment({"HOME": str(home)}):
        ray_compat.forget_auth_token()
        stack.callback(ray_compat.forget_auth_token)
        stack.enter_context(ray_compat.loopback_only())
        yield
        record_agents(home)


def _init(stack: ExitStack, **options: Any) -> None:
    import ray

    on_termination = signal.getsignal(signal.SIGTERM)
    stack.enter_context(redirect_stdout(sys.stderr))  # where Ray would report a lost node
    stack.callback(ray.shutdown)
    job_config = ray_compat.job_config(_PYTHON_PATH)
    ray.init(job_config=job_config, log_to_driver=False, logging_level=logging.ERROR, **options)
    if on_termination is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, on_termination)  # Ray has replaced it


@contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
