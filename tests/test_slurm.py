"""The sbatch file, without Slurm's daemons: small scripts stand in for its commands, and record their calls."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from subprocess import PIPE, STDOUT

import psutil
import pytest

from .faults.conftest import wait_for
from .tables import sentences, write

SCRIPT = Path(__file__).parent.parent / "jobs" / "slurm.sbatch"

RECORD = f"""#!{sys.executable} -S
import json, os, signal, subprocess, sys, time
arguments, variables = sys.argv[1:], os.environ
def record(**more):
    call = dict(name=os.path.basename(sys.argv[0]), arguments=arguments, variables=dict(variables), pid=os.getpid())
    with open(variables["CALLS"], "a") as calls:
        print(json.dumps(call | more), file=calls)
"""
STAND_INS = {
    "scontrol": """
record()
os.kill(os.getppid(), signal.SIGTERM)
""",
    "srun": """
command = [word for word in arguments if not word.startswith("--")]
if "--label" in arguments:
    sys.exit(print("0: 127.0.1.1\\n1: 127.0.0.2"))
nodes = [dict(SLURMD_NODENAME="n1"), dict(SLURMD_NODENAME="n2", SLURM_CPUS_ON_NODE="6", CUDA_VISIBLE_DEVICES="2,3")]
tasks = [subprocess.Popen(command, env=variables | node) for node in nodes]
for task in tasks:
    task.wait()
""",
    "ray": """
record(home=os.listdir(variables["HOME"]))
if variables["SLURMD_NODENAME"] == variables.get("BROKEN_NODE"):
    sys.exit("no space left")
time.sleep(0.5 * (variables["SLURMD_NODENAME"] == "n2"))
record(name="up")
[folder] = [word.partition("=")[2] for word in arguments if word.startswith("--temp-dir=")]
with open(f"{folder}/ray_current_cluster", "w") as file:
    file.write("127.0.0.2:4321")
time.sleep(60)
""",
    "redraft": """
signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.3), record(name="stopped"), sys.exit(1)))
record()
time.sleep(float(variables.get("SECONDS_OF_WORK", 0)))
sys.exit(int(variables.get("STATUS", 0)))
""",
}


class Allocation:
    def __init__(self, folder, scratch):
        self.folder, self.scratch = folder, scratch
        (folder / "bin").mkdir()
        (folder / "home").mkdir()
        (folder / "calls").touch()
        for name, body in STAND_INS.items():
            (folder / "bin" / name).write_text(RECORD + body)
            (folder / "bin" / name).chmod(0o755)

    def start(self, *arguments, **variables):
        granted = {
            "PATH": f"{self.folder}/bin:{Path(sys.executable).parent}:{os.environ['PATH']}",
            "HOME": str(self.folder / "home"),
            "CALLS": str(self.folder / "calls"),
            "REDRAFT_SCRATCH": str(self.scratch),
            "SLURM_JOB_ID": "7",
            "SLURM_JOB_NUM_NODES": "1",
            "SLURMD_NODENAME": "n1",
            "SLURM_CPUS_ON_NODE": "1",
            "CUDA_VISIBLE_DEVICES": "",
        }
        own = {name: value for name, value in os.environ.items() if not name.startswith("SLURM")}
        command = ["bash", SCRIPT, *map(str, arguments)]
        return subprocess.Popen(command, env=own | granted | variables, stdout=PIPE, stderr=STDOUT, text=True)

    def finish(self, job):
        """The job's exit status and log, once it has left no process and no file behind."""
        log = job.communicate(timeout=120)[0]
        assert not list(self.scratch.iterdir()), log
        assert not [call for call in self.calls() if psutil.pid_exists(call["pid"])], log
        return job.returncode, log

    def run(self, *arguments, **variables):
        return self.finish(self.start(*arguments, **variables))

    def calls(self, name=None):
        calls = map(json.loads, (self.folder / "calls").read_text().splitlines())
        return [call for call in calls if name in (None, call["name"])]


@pytest.fixture
def slurm(tmp_path):
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:  # short, for Ray's sockets
        yield Allocation(tmp_path, Path(scratch))


def resources(call):
    return json.loads(call["variables"]["RAY_OVERRIDE_RESOURCES"])


@pytest.mark.parametrize(
    ("granted", "expected"),
    [
        ({"CUDA_VISIBLE_DEVICES": "1,3", "SLURM_MEM_PER_NODE": "2048"}, {"CPU": 4, "GPU": 2, "memory": 2**31}),
        ({"CUDA_VISIBLE_DEVICES": "NoDevFiles", "SLURM_MEM_PER_CPU": "1024"}, {"CPU": 4, "GPU": 0, "memory": 2**32}),
        ({"SLURM_MEM_PER_NODE": "0"}, {"CPU": 4, "GPU": 0}),
    ],
)
def test_one_node_runs_the_job_on_what_was_granted_and_exits_with_its_status(slurm, granted, expected):
    status, _ = slurm.run("my job.yaml", "--limit=3", SLURM_CPUS_ON_NODE="4", STATUS="2", **granted)
    [call] = slurm.calls()
    assert (status, call["arguments"], resources(call)) == (2, ["run", "my job.yaml", "--limit=3"], expected)


@pytest.mark.parametrize(
    ("arguments", "variables", "words"),
    [
        (["job.yaml", "--restart", "--yes"], {}, "at each requeue"),
        (["job.yaml", "--address=auto"], {}, "Leave out --address"),
        ([], {}, "Name a job file"),
        (["job.yaml"], {"SLURM_JOB_ID": ""}, "Submit it with sbatch"),
    ],
)
def test_what_cannot_work_is_refused(slurm, arguments, variables, words):
    status, log = slurm.run(*arguments, **variables)
    assert status == 2 and words in log and not slurm.calls()


def test_several_nodes_form_a_private_cluster_before_the_driver_starts(slurm):
    from ray.scripts.scripts import start

    inherited = {"RAY_ADDRESS": "127.0.0.1:6379", "RAY_AUTH_MODE": "disabled", "RAY_AUTH_TOKEN": "old"}
    assert slurm.run("job.yaml", SLURM_JOB_NUM_NODES="2", **inherited)[0] == 0

    head, *nodes = slurm.calls("ray")
    nodes.sort(key=lambda call: call["variables"]["SLURMD_NODENAME"])
    *_, driver = slurm.calls()
    assert driver["arguments"] == ["run", "job.yaml", "--address", "127.0.0.2:4321"] and len(slurm.calls("up")) == 3
    assert [resources(call) for call in (head, *nodes)] == [
        {"CPU": 0, "GPU": 0},
        {"CPU": 1, "GPU": 0},
        {"CPU": 6, "GPU": 2},
    ]

    options = [start.make_context("start", call["arguments"][1:]).params for call in (head, *nodes)]
    assert options[0]["head"] and options[0]["node_ip_address"] == "127.0.0.2"
    assert options[0]["port"] == 0 and options[0]["ray_client_server_port"] >= 1024  # Ray refuses 0 for that one
    assert options[0]["include_dashboard"] is False
    assert [own["address"] for own in options[1:]] == ["127.0.0.2:4321"] * 2
    assert {own[port] for own in options for port in ("min_worker_port", "dashboard_agent_listen_port")} == {0}
    assert len({own["temp_dir"] for own in options}) == 3

    assert "ray_bootstrap_config.yaml" in head["home"] and head["variables"]["RAY_USAGE_STATS_ENABLED"] == "0"
    assert head["variables"]["RAY_USAGE_STATS_REPORT_URL"].startswith("http://127.0.0.1:")
    assert {call["variables"]["HOME"] for call in (*nodes, driver)} == {str(slurm.folder / "home")}

    everyone = [call["variables"] for call in slurm.calls()]
    [(mode, token)] = {(own["RAY_AUTH_MODE"], own["RAY_AUTH_TOKEN"]) for own in everyone}
    assert mode == "token" and len(token) == 64 and not any("RAY_ADDRESS" in own for own in everyone)


@pytest.mark.parametrize("node", ["n1", "n2"])
def test_a_node_on_which_ray_fails_ends_the_job_with_its_log(slurm, node):
    status, log = slurm.run("job.yaml", SLURM_JOB_NUM_NODES="2", BROKEN_NODE=node)
    assert status == 1 and f"Ray didn't start on {node}:\nno space left" in log and not slurm.calls("redraft")


def test_near_the_time_limit_the_job_is_requeued_and_the_driver_gets_to_stop(slurm):
    job = slurm.start("job.yaml", SLURM_JOB_NUM_NODES="2", SECONDS_OF_WORK="60")
    wait_for(lambda: slurm.calls("redraft"))
    job.send_signal(signal.SIGUSR1)
    assert slurm.finish(job)[0] == 1
    assert slurm.calls("scontrol")[0]["arguments"] == ["requeue", "7"] and slurm.calls("stopped")


def test_a_job_that_has_used_its_requeues_works_on_until_the_limit(slurm):
    job = slurm.start("job.yaml", SLURM_RESTART_COUNT="10", SECONDS_OF_WORK="1")
    wait_for(lambda: slurm.calls("redraft"))
    job.send_signal(signal.SIGUSR1)
    status, log = slurm.finish(job)
    assert status == 0 and "Submit it again" in log and not slurm.calls("scontrol")


def test_the_real_ray_offers_only_the_cpu_that_was_granted(slurm, tmp_path, llama):
    (tmp_path / "bin" / "redraft").unlink()
    write(tmp_path / "in" / "a.parquet", text=sentences(8))
    job = ["--input", tmp_path / "in", "--output", tmp_path / "out", "--model", llama, "--prompt", "{text}"]
    status, log = slurm.run(*job, "--set=workers.shard_rows=1", "--dry-run")
    assert status == 0 and "8 of 8 shards, on 1 worker." in log, log
