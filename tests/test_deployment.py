"""The files for AWS and Kubernetes, checked offline."""

import os
import re
import shlex
import shutil
import subprocess
import sysconfig
import tomllib
from pathlib import Path

import pytest
import yaml
from docker.utils.build import exclude_paths
from packaging.requirements import Requirement

from .test_docs import parsed

ROOT = Path(__file__).parent.parent
KUBERAY = ROOT / "jobs" / "kuberay"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
DOCKERFILE = (KUBERAY / "Dockerfile").read_text()
IMAGE_COMMANDS = re.findall(r"^RUN (.*)", DOCKERFILE, re.MULTILINE)


@pytest.fixture(scope="module")
def cluster():
    """With Ray's defaults for the keys that the file leaves out."""
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(yaml.safe_load((ROOT / "cluster.yaml").read_text()))
    validate_config(config)
    return config


@pytest.fixture(params=["head", "worker", "image"])
def setup_commands(request, cluster):
    return IMAGE_COMMANDS if request.param == "image" else cluster[f"{request.param}_setup_commands"]


def ray_cluster(name):
    spec = yaml.safe_load((KUBERAY / name).read_text())["spec"]
    return spec.get("jobTemplate", spec)["rayClusterSpec"]


def test_the_cluster_has_a_private_head_and_spot_workers_that_scale_from_zero(cluster):
    head, gpu = (cluster["available_node_types"][name] for name in (cluster["head_node_type"], "gpu"))
    assert head["resources"] == {"CPU": 0} and gpu["min_workers"] == 0 < gpu["resources"]["GPU"]
    assert gpu["node_config"]["InstanceMarketOptions"]["MarketType"] == "spot"
    commands = " ".join(cluster["head_start_ray_commands"] + cluster["head_setup_commands"])
    assert "--dashboard-host=127.0.0.1" in commands and "0.0.0.0" not in commands and "latest" not in commands
    assert cluster["auth_mode"] == "token"


def test_no_node_gets_rays_default_machine_image(cluster):
    from ray.autoscaler._private.aws.config import _check_ami

    _check_ami(cluster)  # fills in the default
    for node_type in cluster["available_node_types"].values():
        assert node_type["node_config"]["ImageId"].startswith("resolve:ssm:/aws/service/deeplearning/ami/x86_64/")


def test_one_command_installs_boto3_with_s3fs_and_versions_that_redraft_allows(setup_commands):
    [command] = [command for command in setup_commands if "pip install" in command]
    *others, own = [word for word in shlex.split(command)[2:] if not word.startswith("-")]
    assert own in (".[s3,fp8]", f"$HOME/dist/redraft-{PROJECT['version']}-py3-none-any.whl[s3,fp8]")
    assert others.index("aiobotocore") < others.index("boto3")  # pip settles them in this order
    allowed = {own.name: own.specifier for own in map(Requirement, PROJECT["dependencies"])}
    pins = {Requirement(pin).name: pin.partition("==")[2] for pin in others if "==" in pin}
    assert {"ray", "torch"} <= pins.keys()
    assert all(version in allowed[name] for name, version in pins.items())


def test_every_image_and_manifest_has_the_ray_that_gets_installed(cluster):
    [version] = set(re.findall(r"ray\[default\]==([\d.]+)", " ".join(cluster["head_setup_commands"] + IMAGE_COMMANDS)))
    [base] = re.findall(r"^FROM (.*)", DOCKERFILE, re.MULTILINE)
    assert base == cluster["docker"]["worker_image"] == f"rayproject/ray:{version}-py311-gpu"
    assert cluster["docker"]["head_image"] == f"rayproject/ray:{version}-py311-cpu"
    assert ray_cluster("rayjob.yaml")["rayVersion"] == ray_cluster("nightly.yaml")["rayVersion"] == version


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
def test_a_worker_without_pythons_headers_fails_its_setup(cluster, tmp_path):
    [check] = [command for command in cluster["worker_setup_commands"] if "Python.h" in command]
    assert check in IMAGE_COMMANDS

    def passes(headers):
        (tmp_path / "python3-config").write_text(f"#!/bin/sh\necho -I{headers}")
        (tmp_path / "python3-config").chmod(0o755)
        variables = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
        return subprocess.run(["bash", "-c", check], env=variables, capture_output=True).returncode == 0

    assert passes(sysconfig.get_path("include")) and not passes(tmp_path)


def test_nodes_are_sent_only_the_wheel(cluster):
    assert list(cluster["file_mounts"].values()) == ["./dist"] and "*.tar.gz" in cluster["rsync_exclude"]


def test_the_image_gets_what_the_install_and_the_manifests_need_and_no_documents(tmp_path):
    private = ["out/run/part-0.parquet", "contracts/a.md", "notes.md", "jobs/data/own.parquet", ".env", ".git/config"]
    sources = [str(file.relative_to(ROOT)) for name in ("pipeline", "redraft") for file in (ROOT / name).rglob("*")]
    needed = {"pyproject.toml", PROJECT["readme"], "jobs/s3.yaml"}
    needed |= {name for name in sources if (ROOT / name).is_file() and "__pycache__" not in name}
    for name in [*private, *needed, "pipeline/__pycache__/errors.pyc"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    patterns = [line for line in (ROOT / ".dockerignore").read_text().splitlines() if not line.startswith("#")]
    assert {name for name in exclude_paths(str(tmp_path), patterns) if (tmp_path / name).is_file()} == needed


@pytest.mark.parametrize("name", ["rayjob.yaml", "nightly.yaml"])
def test_a_manifest_has_a_token_and_a_service_account_that_exists(name):
    account = yaml.safe_load((KUBERAY / "serviceaccount.yaml").read_text())
    spec = ray_cluster(name)
    assert spec["authOptions"] == {"mode": "token"} and account["kind"] == "ServiceAccount"
    for group in [spec["headGroupSpec"], *spec.get("workerGroupSpecs", [])]:
        pod = group["template"]["spec"]
        assert pod["serviceAccountName"] == account["metadata"]["name"]
        assert [container["image"] for container in pod["containers"]] == [f"redraft:{PROJECT['version']}"]


@pytest.mark.parametrize("name", ["kuberay/rayjob.yaml", "kuberay/nightly.yaml", "nightly.cron"])
def test_a_scheduled_command_parses_and_names_a_job_that_is_there(name):
    [line] = [line for line in (ROOT / "jobs" / name).read_text().splitlines() if "jobs/s3.yaml" in line]
    assert (ROOT / parsed(line.rpartition("redraft ")[2])["job_file"]).is_file()
