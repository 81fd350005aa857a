"""`python -m benchmarks.gpu`, at a tiny size."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

from benchmarks.gpu import __main__ as benchmark
from benchmarks.gpu.task import Part, Task

TINY = ["--shapes=toy", "--tokens-in=40", "--tokens-out=16", "--rows=8", "--seconds=0.1"]


def test_every_part_gives_a_result_without_ray_or_storage(tmp_path):
    for package in "ray", "tenacity", "fsspec":
        (tmp_path / f"{package}.py").write_text("raise ModuleNotFoundError(name=__name__)")
    root = Path(__file__).parents[2]
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}:{root}", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "benchmarks.gpu", *TINY]
    result = subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr

    assert len(re.findall(r"attention, .* GB/s", result.stdout)) == 4 and result.stdout.count("text work a row") == 2
    runs = re.findall(r"([\d,]+) output tokens/s, .* (\d+) rows, ([\d.]+) tokens a row", result.stdout)
    assert all(speed != "0" and int(rows) >= 7 for speed, rows, _ in runs)
    greedy, sampled, checked, light_edits, heavy_edits, _ = (float(tokens) for *_, tokens in runs)
    assert greedy == sampled == checked == 1 < heavy_edits < light_edits


def test_attention_can_be_measured_without_pydantic():
    grimp = pytest.importorskip("grimp")  # comes with import-linter
    options = {"include_external_packages": True, "exclude_type_checking_imports": True, "cache_dir": None}
    graph = grimp.build_graph("pipeline", "benchmarks", **options)
    for module in "benchmarks.gpu.__main__", "benchmarks.gpu.attention":
        assert not {"pydantic", "rapidfuzz"} & graph.find_upstream_modules(module)


FAULTS = """
import os, time
def lacks(*_): import no_such_package
def crashes(*_): os._exit(1)
def hangs(*_): time.sleep(600)
def works(*_): print("a result", flush=True)
"""


def test_a_part_that_fails_crashes_or_hangs_loses_no_other_result(tmp_path, monkeypatch, capfd):
    (tmp_path / "faults.py").write_text(FAULTS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(
        benchmark, "PARTS", [Part(name, f"faults.{name}") for name in ("lacks", "crashes", "hangs", "works")]
    )
    monkeypatch.setattr(benchmark, "_LOAD_SECONDS", 1.5)
    tasks = [Task("toy", 1, 1, 1)]

    assert benchmark.run_parts(tasks, 0.1, time.monotonic() + 100) == 3
    assert re.search(
        r"package no_such_package.*BrokenProcessPool.*no result within.*a result", capfd.readouterr().out, re.S
    )
    assert benchmark.run_parts(tasks, 0.1, time.monotonic()) == 4 == capfd.readouterr().out.count("SKIPPED")
