"""The installed command, in processes of its own."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

from pipeline import status
from pipeline.cli.main import main
from pipeline.cli.options import _with_line_breaks
from pipeline.cluster.scratch import scratch_home

from ..tables import sentences, write

REDRAFT = Path(sys.executable).with_name("redraft")


@pytest.fixture
def arguments(tmp_path, llama, monkeypatch):
    write(tmp_path / "in" / "a.parquet", text=sentences(160))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"CPU": 1}')  # a worker with two threads crawls beside other tests
    settings = [
        "sampling.max_new_tokens=40",
        "sampling.temperature=1",
        "limits.max_cut_fraction=1",
        "workers={count: 1, batch_size: 2, shard_rows: 4}",
    ]
    return [
        "run",
        "--input",
        "in",
        "--model",
        str(llama),
        "--prompt",
        r"Fix:\n{text}",
        "--json",
        *(f"--set={line}" for line in settings),
    ]


def start_until_more_parts(arguments, out):
    before = len(list(out.glob("*.parquet")))
    process = psutil.Popen(
        [REDRAFT, *arguments, "--output", out], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )
    deadline = time.monotonic() + 480
    while len(list(out.glob("*.parquet"))) < before + 2:
        if time.monotonic() > deadline:
            process.kill()
        assert process.poll() is None, process.communicate()[1]
        time.sleep(0.01)
    return process, process.children(recursive=True)


def ask(method):
    """Calls a method of a process that may have ended."""
    with suppress(psutil.NoSuchProcess):
        return method()


def survivors(processes):
    _, alive = psutil.wait_procs(processes, timeout=15)
    return [process for process in alive if ask(process.status) not in (None, psutil.STATUS_ZOMBIE)]


def test_a_run_that_is_stopped_and_then_killed_computes_only_what_is_missing(tmp_path, arguments):
    out = tmp_path / "out"
    (tmp_path / "pipeline.py").write_text("raise SystemExit('a file of the user, which no worker may import')")

    process, children = start_until_more_parts(arguments, out)
    process.send_signal(signal.SIGTERM)
    assert "the same command goes on" in json.loads(process.communicate()[0])["error"]
    assert process.returncode == 1 and not survivors(children)

    process, children = start_until_more_parts(arguments, out)
    agents = [child for child in children if (ask(child.name) or "").endswith("Agent")]  # Ray's linger for a minute
    process.kill()
    process.wait()
    assert agents and not survivors([child for child in children if child not in agents])
    with scratch_home():  # as the next start does
        assert not survivors(agents)
    process.communicate()
    kept = {part: part.stat().st_mtime_ns for part in out.glob("*.parquet")}
    assert status(out)["shards_done"] == len(kept) < 40 and not (out / "_SUCCESS").exists()

    resumed = subprocess.run([REDRAFT, *arguments, "--output", out], capture_output=True, text=True, check=True)
    subprocess.run([REDRAFT, *arguments, "--output", "clean"], capture_output=True, check=True)

    assert json.loads(resumed.stdout)["shards_computed"] == 40 - len(kept)
    assert kept == {part: part.stat().st_mtime_ns for part in kept}
    assert pq.read_table(out).drop_columns("output_stats") == pq.read_table("clean").drop_columns("output_stats")
    assert "160 of 160 rows" in CliRunner().invoke(main, ["status", "out"]).stdout

    unconfirmed = CliRunner().invoke(main, [*arguments, "--output", "out", "--restart"], input="")
    assert unconfirmed.exit_code == 2 and "--yes" in unconfirmed.stderr and status(out)["complete"]


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ([], "output.path is required"),
        (["--output=out", "--limit=0"], "input.limit"),
        (["--output=out", "--lmit=1"], "--lmit"),
        (["no.yaml"], "doesn't exist"),
    ],
)
def test_a_refusal_exits_2_with_one_json_document(arguments, extra, cause):
    result = CliRunner().invoke(main, [*arguments, *extra])
    assert result.exit_code == 2 and cause in result.stderr and "Traceback" not in result.stderr
    assert cause in json.loads(result.stdout)["error"]


def test_status_of_a_folder_without_a_run(tmp_path):
    result = CliRunner().invoke(main, ["status", str(tmp_path)])
    assert result.exit_code == 2 and "no Redraft run" in result.stderr


def test_typed_line_breaks():
    assert _with_line_breaks(r"a\n\nb \\n \text") == "a\n\nb \\n \\text"


def test_a_pipeline_py_that_hides_the_package_is_named(tmp_path):
    (tmp_path / "pipeline.py").touch()
    result = subprocess.run(
        [REDRAFT, "--help"], env=os.environ | {"PYTHONPATH": str(tmp_path)}, capture_output=True, text=True
    )
    assert result.returncode == 2 and f"{tmp_path / 'pipeline.py'} hides" in result.stderr
