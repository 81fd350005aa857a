import os
from contextlib import suppress

import psutil
import pytest

from pipeline.cluster.executor import call_workers
from pipeline.cluster.placement import ResourceRequest, WorkerLayout, choose_layout
from pipeline.cluster.start import connect
from pipeline.config.sections import Workers


@pytest.fixture(scope="module")
def cluster():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_OVERRIDE_RESOURCES", '{"GPU": 2}')
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        with connect(None) as cluster:
            yield cluster


def what_workers_see(cluster, layout):
    def look():
        return {
            "gpus": os.environ["CUDA_VISIBLE_DEVICES"],
            "cores": os.sched_getaffinity(0),
            "home": os.environ["HOME"],
        }

    return call_workers(ResourceRequest(cluster, layout, False, 120, 120), lambda resources: look, [()] * layout.count)


@pytest.mark.parametrize(("gpus", "expected"), [("auto", ["0", "1"]), (0.5, ["0", "0", "1", "1"])])
def test_each_worker_sees_one_gpu(cluster, gpus, expected):
    layout = choose_layout(Workers(gpus=gpus), cluster.nodes(), 1, 100)
    assert sorted(worker["gpus"] for worker in what_workers_see(cluster, layout)) == expected


def test_cpu_workers_get_their_own_cores_no_gpu_and_the_users_home(cluster):
    if not cluster.nodes()[0].cpus == len(os.sched_getaffinity(0)) >= 2:
        pytest.skip("needs a machine of which Ray has all cores, and at least two")
    first, second = what_workers_see(cluster, WorkerLayout(2, 1, 0, 0.5))
    assert len(first["cores"]) == len(second["cores"]) == 1 and first["cores"] != second["cores"]
    assert (first["gpus"], first["home"]) == ("", os.path.expanduser("~"))


def test_embedded_ray_listens_and_connects_on_loopback_only(cluster):
    processes, peers, own = psutil.Process().children(recursive=True), set(), set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            peers |= {connection.raddr.ip for connection in process.net_connections() if connection.raddr}
            own |= {connection.laddr.ip for connection in process.net_connections()}
    assert peers and peers | own <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    [server] = [process for process in psutil.Process().children() if process.name() == "gcs_server"]
    assert os.path.exists(os.path.join(server.environ()["HOME"], "ray_bootstrap_config.yaml"))
