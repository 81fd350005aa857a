"""Each private name of Ray's that we use still does what we use it for."""

import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from pipeline.cluster import ray_compat
from pipeline.cluster.start import connect, environment
from testbed.loopback import Nodes

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def nodes():
    with Nodes(include_dashboard=True) as nodes:
        nodes.add()
        yield nodes


def test_the_tested_versions_are_the_ones_that_an_install_allows():
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    [ray] = [own for own in map(Requirement, dependencies) if own.name == "ray"]
    assert ray.specifier == SpecifierSet(ray_compat.RAY_VERSIONS)


def test_no_other_file_uses_a_private_name_of_rays():
    private = re.compile(r"\bray(\.\w+)*\._[a-z]|_client\._[a-z]")
    files = [file.name for file in (ROOT / "pipeline").rglob("*.py") if private.search(file.read_text())]
    assert files == ["ray_compat.py"]


def test_loopback_only_decides_the_address_of_a_new_node():
    """In a process that has imported Ray with its default, which is to use the machine's network."""
    program = (
        "import ray; from ray._private import ray_constants; from pipeline.cluster import ray_compat\n"
        "assert ray_constants.ENABLE_RAY_CLUSTER\n"
        "with ray_compat.loopback_only():\n"
        "    assert not ray_constants.ENABLE_RAY_CLUSTER\n"
        "    print(ray.util.get_node_ip_address())\n"
        "assert ray_constants.ENABLE_RAY_CLUSTER"
    )
    variables = os.environ | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}
    address = subprocess.check_output([sys.executable, "-c", program], env=variables, cwd=ROOT, text=True)
    assert address.strip() in ("127.0.0.1", "::1")


def test_a_forgotten_token_is_read_again():
    from ray._raylet import AuthenticationTokenLoader

    def token_with(variable, forget):
        with environment({"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": variable}):
            if forget:
                ray_compat.forget_auth_token()
            return AuthenticationTokenLoader.instance().get_raw_token()

    try:
        assert [token_with("a", True), token_with("b", False), token_with("b", True)] == ["a", "a", "b"]
    finally:
        ray_compat.forget_auth_token()


def test_the_clusters_version_is_rays_own_and_not_that_of_its_api(nodes):
    import ray
    from ray.job_submission import JobSubmissionClient

    client = JobSubmissionClient(f"http://{nodes.head.webui_url}")
    assert ray_compat.server_ray_version(client) == ray.__version__ != client.get_version()


def test_workers_get_our_folder_on_their_path_and_not_the_drivers_working_folder(nodes, tmp_path, monkeypatch):
    import ray

    monkeypatch.chdir(tmp_path)
    with connect(nodes.address):
        path = json.loads(ray.get(ray.remote(lambda: json.dumps(__import__("sys").path)).remote()))
    assert str(ROOT) in path and str(tmp_path) not in path


def test_the_autoscalers_maximum_is_what_it_has_reported(nodes):
    import ray
    from ray.core.generated import autoscaler_pb2

    config = autoscaler_pb2.ClusterConfig()
    config.node_group_configs.add(name="gpu", max_count=3, resources={"CPU": 8, "GPU": 2})
    with connect(nodes.address) as cluster:
        assert not any(ray_compat.autoscaler_maximum().values()) and cluster.ceiling() is None
        ray._private.worker.global_worker.gcs_client.report_cluster_config(config.SerializeToString())
        assert (cluster.ceiling().cpus, cluster.ceiling().gpus) == (24, 6)
