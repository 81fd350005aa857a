"""A head without workers, nodes that come and go, a real Jobs server and a real S3 server."""

import json
import os
import subprocess
import sys
import time
import urllib.request
from contextlib import closing
from types import SimpleNamespace

import fsspec
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from pipeline import Engine, JobError, RedraftError, status
from pipeline.cluster.jobs import JobServer
from pipeline.cluster.placement import WorkerLayout
from pipeline.cluster.start import connect
from pipeline.driver import bisect
from testbed.loopback import Nodes

from ..tables import sentences
from .conftest import capitals, in_background, rows, wait_for


@pytest.fixture(scope="module")
def nodes(s3):
    with Nodes(include_dashboard=True) as nodes:
        yield nodes


@pytest.fixture
def add_node(nodes):
    added = []
    yield lambda: added.append(nodes.add()) or added[-1]
    for node in added:
        if node.all_processes:
            nodes.kill(node)


@pytest.fixture
def submit(nodes):
    def submit(*arguments, **variables):
        command = [sys.executable, "-m", "pipeline", "submit", f"--address=http://{nodes.head.webui_url}", "--json"]
        done = subprocess.run(
            [*command, *map(str, arguments)], capture_output=True, text=True, env=os.environ | variables
        )
        return done.returncode, json.loads(done.stdout), done.stderr

    return submit


def detached(submit, *arguments):
    code, result, log = submit(*arguments, "--detach")
    assert code == 0, log
    return result["submission_id"]


def test_a_submitted_job_finishes_although_a_node_goes_and_another_comes(
    tmp_path, llama, bucket, nodes, add_node, submit
):
    storage, texts = fsspec.filesystem("s3", use_listings_cache=False), sentences(80)
    storage.put(f"{llama}/", f"{bucket}/model/", recursive=True)
    with storage.open(f"{bucket}/in/a.parquet", "wb") as file:
        pq.write_table(pa.table({"text": texts}), file)
    job = {
        "input": {"paths": [f"{bucket}/in"]},
        "output": {"path": (out := f"{bucket}/out")},
        "model": {"name": f"{bucket}/model", "dtype": "bfloat16"},  # needs no kernels, which each upload would compile
        "prompt": {"user": "{text}"},
        "sampling": {"max_new_tokens": 60},
        "speculation": {"strategies": "none"},
        "cache": {"url": f"{bucket}/caches"},
        "workers": {"shard_rows": 4, "batch_size": 1},
        "limits": {"max_cut_fraction": 1},
    }
    (file := tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    leaving = add_node()

    name = detached(submit, file)
    # It is the only node, so once it has stored a part, its worker has loaded and holds the next shard.
    wait_for(lambda: storage.glob(f"{out}/part-*"), 400)
    nodes.kill(leaving)
    add_node()
    code, result, log = submit("--attach", name)

    assert (code, result["state"], result["rows_done"], result["cache_version_published"]) == (
        0,
        "succeeded",
        80,
        1,
    ), log
    assert "its node is gone" in log and status(out)["complete"], log
    table = pq.read_table(out.removeprefix("s3://"), filesystem=storage)
    engine = Engine(
        {"name": llama, "dtype": "bfloat16"},
        sampling=job["sampling"],
        speculation=job["speculation"],
        workers={"batch_size": 1},
    )
    assert table["text"].to_pylist() == texts
    assert table["output"].to_pylist()[::20] == [done.text for done in engine.generate(texts[::20])]

    code, result, _ = submit(file, "--set=sampling.seed=1")
    assert code == 2 and "sampling.seed" in result["error"]
    code, result, log = submit(file, "--cache-build", "--from", out)
    assert code == 0 and result["version"] >= 1, log


def test_submit_refuses_what_the_cluster_cannot_do_and_a_stopped_job_is_no_success(stage, submit):
    stage.write("a", rows(4))
    (file := stage.folder / "job.yaml").write_text(stage.job().model_dump_json(exclude_unset=True))
    code, result, _ = submit(file)
    assert code == 2 and "input.paths" in result["error"] and "--shared-paths" in result["error"]
    code, result, _ = submit(file, "--shared-paths", RAY_AUTH_TOKEN="not the cluster's")
    assert code == 2 and "RAY_AUTH_TOKEN" in result["error"]

    name = detached(submit, file, "--shared-paths")  # it waits for a node
    assert submit("--stop", name)[:2] == (0, {"submission_id": name, "state": "stopped"})
    code, result, _ = submit("--attach", name)
    assert code == 1 and "was stopped" in result["error"]


def test_a_cluster_whose_ray_is_too_old_is_named(nodes):
    server = JobServer(f"http://{nodes.head.webui_url}")
    server._version = "2.9.0"
    with pytest.raises(JobError, match=r"runs Ray 2\.9\.0.*Install Ray"):
        server.submit(["run"], "")


class TestDriver:
    @pytest.fixture(autouse=True, scope="class")
    @classmethod
    def joined(cls, nodes):
        with connect(nodes.address):
            yield

    @pytest.mark.parametrize("gpus", ["auto", 1])
    def test_a_request_that_no_node_meets_ends_by_its_deadline(self, stage, gpus):
        stage.write("a", rows(4))
        with pytest.raises(RedraftError, match=r"No node had room.*workers\.wait_seconds"):
            stage.run({"workers": {"gpus": gpus, "wait_seconds": 1}})

    def test_a_row_that_takes_down_each_node_gets_an_error(self, stage, nodes, add_node, monkeypatch):
        monkeypatch.setattr(bisect, "_EXCUSED_NODES", 1)
        stage.write("a", ["row", "hang once"])
        node, reached, lost = add_node(), stage.folder / "hang once", 0
        outcome = in_background(stage.run)
        while not (stage.out / "_SUCCESS").exists():
            wait_for(lambda: reached.exists() or (stage.out / "_SUCCESS").exists())
            if reached.exists():
                nodes.kill(node)
                reached.unlink()
                node, lost = add_node(), lost + 1
                assert lost <= 6
        assert outcome()["rows_by_status"] == {"ok": 1, "error": 1} and lost >= 4
        assert stage.column() == ["ROW", None] and "ended its worker" in stage.column("output_error")[1]

    def test_work_starts_from_no_node_grows_and_passes_over_a_bad_one(self, stage, nodes, add_node):
        texts, bad = stage.write("a", rows(4000)), stage.folder / "bad-node"
        stage.behave(step_seconds=0.25, bad_node=bad, hurry=(hurry := stage.folder / "hurry"))
        outcome = in_background(lambda: stage.run({"workers": {"shard_rows": 40, "batch_size": 20}}))
        add_node()
        wait_for(stage.diary.read_text)
        bad.write_text(add_node().node_id)

        def metrics():
            token = {"Authorization": f"Bearer {os.environ['RAY_AUTH_TOKEN']}"}
            request = urllib.request.Request(f"http://127.0.0.1:{nodes.head.metrics_export_port}", headers=token)
            time.sleep(0.5)
            with urllib.request.urlopen(request, timeout=10) as page:
                lines = [line for line in page.read().decode().splitlines() if line.startswith("ray_redraft_")]
            return {line.partition("{")[0].removeprefix("ray_redraft_"): float(line.split()[-1]) for line in lines}

        try:
            wait_for(lambda: metrics().get("failures_total", 0) >= 5)
            assert metrics().keys() >= {"rows_total", "tokens_total", "workers", "rows_left"}
        finally:
            hurry.touch()
        assert outcome()["rows_by_status"] == {"ok": 4000} and stage.column() == capitals(texts)

    def test_a_worker_that_dies_before_ray_misses_its_node_is_still_lost_with_that_node(self, nodes, add_node):
        import ray

        from pipeline.cluster.pool import Answer, Lost, Pool, Ready

        # Until Ray misses the nodes of earlier tests, it may place the worker on one of them.
        wait_for(lambda: sum(known["Alive"] for known in ray.nodes()) == 1)
        node = add_node()
        with closing(
            Pool(WorkerLayout(1, 1, 0, 1), {}, lambda _: SimpleNamespace(pid=os.getpid, rest=time.sleep))
        ) as pool:

            def next_event(kind):
                while not (events := pool.events(timeout=1)):
                    pass
                assert [type(event) for event in events] == [kind]
                return events[0]

            pool.add_worker()
            worker = next_event(Ready).worker
            pool.call(worker, "pid")
            process = psutil.Process(next_event(Answer).value)
            pool.call(worker, "rest", 60)
            process.parent().kill()  # the raylet, which would report the death
            process.kill()
            assert next_event(Lost).with_its_node
        nodes.kill(node)
