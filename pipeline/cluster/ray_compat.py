"""Every use of a name that is private to Ray, each with its reason and a test in `tests/cluster/test_ray_compat.py`.

Ray may change these in any release, so only tested versions are allowed. To allow another, run that test and
`tests/faults` with it, then widen RAY_VERSIONS and the range in `pyproject.toml`.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from .forkserver import ForkServer

RAY_VERSIONS = ">=2.61,<2.62"


def autoscaler_maximum() -> dict[str, float]:
    """All the resources that the cluster's autoscaler may provide; empty without one.

    Workers are requested up to this, since waiting workers are what makes it add nodes. No public call tells it.
    """
    from ray._private.state import state

    read = state.get_max_resources_from_cluster_config
    try:
        return read() or {}
    except Exception:  # only Ray's current autoscaler reports it
        return {}


@contextmanager
def loopback_only() -> Iterator[None]:
    """Nodes that start in this block bind to loopback.

    The public switch is an environment variable, which Ray reads once, and the caller may have imported Ray already.
    """
    from ray._private import ray_constants

    before = ray_constants.ENABLE_RAY_CLUSTER
    ray_constants.ENABLE_RAY_CLUSTER = False
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = before


@contextmanager
def lean_head(forkserver: ForkServer | None) -> Iterator[None]:
    """A head that starts in this block has only the processes that a run needs. `ray.init` has no switch for them."""
    from ray._private import node

    full = node.Node

    class LeanNode(full):  # type: ignore[misc, valid-type]
        def skip(self, **_: Any) -> None:
            pass

        # The autoscaler, the dashboard, which runs even when it is turned off, and the forwarding of workers' logs.
        start_monitor = start_api_server = start_log_monitor = skip

        def start_raylet(self, *arguments: Any) -> None:
            with ExitStack() as stack:
                if forkserver and self.get_resource_and_label_spec().num_gpus:
                    forkserver.close()  # CUDA fails in a fork if an import has touched it
                elif forkserver:
                    settings = self._ray_params
                    settings.worker_path = stack.enter_context(forkserver.in_place_of(settings.worker_path))
                super().start_raylet(*arguments)

    node.Node = LeanNode
    try:
        yield
    finally:
        node.Node = full


def post_note(text: str) -> None:
    """Tell the driver something in the middle of a call."""
    from ray.experimental import internal_kv

    internal_kv._internal_kv_put(_note_prefix() + text, "")


def take_notes() -> list[str]:
    """What this job's workers have posted since the last call."""
    from ray.experimental import internal_kv

    keys = internal_kv._internal_kv_list(_note_prefix())
    for key in keys:
        internal_kv._internal_kv_del(key)
    return [key.decode().removeprefix(_note_prefix()) for key in keys]


def _note_prefix() -> str:
    import ray

    return f"redraft/{ray.get_runtime_context().get_job_id()}/"


def forget_auth_token() -> None:
    """Ray keeps the first token that it reads, but each embedded cluster has its own."""
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    AuthenticationTokenLoader.instance().reset_cache()


def job_config(python_path: Sequence[str]) -> Any:
    """For `ray.init`: workers get these folders on their path, and not the driver's working folder.

    Ray would put that first, where a user's own pipeline.py hides this package. It refrains only for a job with a
    `working_dir`, which it would upload.
    """
    from ray.job_config import JobConfig

    class WithoutWorkingFolder(JobConfig):
        def _runtime_env_has_working_dir(self) -> bool:
            return True

    return WithoutWorkingFolder(_py_driver_sys_path=list(python_path))


def server_ray_version(client: Any) -> str:
    """Of the cluster behind a JobSubmissionClient, whose public `get_version` gives only the version of the API."""
    return client._do_request("GET", "/api/version").json()["ray_version"]
