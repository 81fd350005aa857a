"""A real S3 server and a real Ray cluster of several nodes, all on loopback. The tests use them too."""

import logging
import os
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from pipeline.cluster.start import environment, starting_privately

S3_SECRET = "a-secret-that-must-not-be-stored"
Application = Callable[[dict[str, Any], Any], Iterable[bytes]]


@contextmanager
def s3_server(wrap: Callable[[Application], Application] = lambda application: application) -> Iterator[None]:
    """Ray must start after it, so that workers inherit its address."""
    from moto.server import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import make_server

    application, lock = DomainDispatcherApplication(create_backend_app), threading.Lock()

    def one_at_a_time(*request: Any) -> Iterable[bytes]:  # makes a conditional write atomic, as it is on S3
        with lock:
            return application(*request)

    logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
    server = make_server("127.0.0.1", 0, wrap(one_at_a_time), threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    own = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("AWS_")}
    settings = {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}",
        "AWS_ACCESS_KEY_ID": "tests",
        "AWS_SECRET_ACCESS_KEY": S3_SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
    }
    try:
        with environment(settings):
            yield
    finally:
        os.environ.update(own)
        server.shutdown()


class Nodes:
    """A head without a CPU for workers. Use it as a context manager."""

    def __init__(self, **head: Any) -> None:
        self._head, self._stack = head, ExitStack()

    def __enter__(self) -> "Nodes":
        with ExitStack() as stack:
            short = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))  # for sockets' paths
            stack.enter_context(environment({"RAY_TMPDIR": short}))
            stack.enter_context(starting_privately(stack))
            from ray.cluster_utils import Cluster

            quick = {
                "health_check_initial_delay_ms": 0,
                "health_check_period_ms": 500,
                "metrics_report_interval_ms": 500,
            }
            # Any other Ray on this machine holds the agent's default port, and without an agent no job starts.
            free_ports = {"dashboard_port": 0, "dashboard_agent_listen_port": 0}
            head = {"include_dashboard": False, "_system_config": quick, **free_ports, **self._head}
            self._cluster = Cluster()
            stack.callback(self._cluster.shutdown)
            self.head = self.add(num_cpus=0, **head)
            self.address: str = self._cluster.address
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def add(self, num_cpus: int = 1, **options: Any) -> Any:
        """Call it from the main thread: a node dies with the thread that started it."""
        return self._cluster.add_node(num_cpus=num_cpus, num_gpus=0, object_store_memory=80 << 20, **options)

    def kill(self, node: Any) -> None:
        self._cluster.remove_node(node, allow_graceful=False)
