"""The files for clusters, checked offline."""

import shlex
import tomllib
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement

from .test_docs import parsed

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
CLUSTER = yaml.safe_load((ROOT / "cluster.yaml").read_text())


def test_the_cluster_file_passes_rays_schema():
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(yaml.safe_load((ROOT / "cluster.yaml").read_text()))
    validate_config(config)
    head, gpu = (config["available_node_types"][name] for name in (config["head_node_type"], "gpu"))
    assert head["resources"] == {"CPU": 0} and gpu["min_workers"] == 0 < gpu["resources"]["GPU"]
    assert gpu["node_config"]["InstanceMarketOptions"]["MarketType"] == "spot"
    commands = " ".join(config["head_start_ray_commands"] + config["head_setup_commands"])
    assert "--dashboard-host=127.0.0.1" in commands and "0.0.0.0" not in commands and "latest" not in commands


def test_the_cluster_installs_this_version_with_versions_that_it_allows():
    *pins, wheel = shlex.split(CLUSTER["setup_commands"][0])[2:]
    allowed = {own.name: own.specifier for own in map(Requirement, PROJECT["dependencies"])}
    assert f"redraft-{PROJECT['version']}-" in wheel
    assert all(pin.partition("==")[2] in allowed[Requirement(pin).name] for pin in pins)


@pytest.mark.parametrize("name", ["kuberay/rayjob.yaml", "kuberay/nightly.yaml", "nightly.cron"])
def test_a_scheduled_command_parses_and_names_a_job_that_is_there(name):
    [line] = [line for line in (ROOT / "jobs" / name).read_text().splitlines() if "jobs/s3.yaml" in line]
    assert (ROOT / parsed(line.rpartition("redraft ")[2])["job_file"]).is_file()
