"""`redraft status --watch`, and shell completion."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from pipeline.cli.main import main


def watch(run, monkeypatch, between_looks):
    monkeypatch.setattr("pipeline.cli.run.time", SimpleNamespace(sleep=between_looks, monotonic=lambda: 0.0))
    return CliRunner().invoke(main, ["status", run.url, "--watch", "--json"])


def test_a_watch_follows_the_run_to_its_end(planned, monkeypatch):
    run = planned()
    arriving_shards = iter([(0,), (), (1, 2, 3)])
    result = watch(run, monkeypatch, lambda _: run.store(*next(arriving_shards)))
    assert result.exit_code == 0 and json.loads(result.stdout)["complete"]
    assert [line.split()[1] for line in result.stderr.splitlines()] == ["0", "10"]


def test_a_watch_that_is_stopped_prints_what_it_last_saw(planned, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    result = watch(planned().store(0), monkeypatch, interrupt)
    assert (result.exit_code, json.loads(result.stdout)["rows_done"]) == (1, 10)


def test_a_watch_ends_when_a_run_with_every_shard_is_never_marked(planned, monkeypatch):
    run = planned().store(0, 1, 2, 3)
    run.folder.mark_incomplete()
    result = watch(run, monkeypatch, lambda _: None)
    assert (result.exit_code, json.loads(result.stdout)["shards_done"]) == (1, 4)


def test_an_error_holds_no_escape_code(tmp_path):
    result = CliRunner().invoke(main, ["status", str(tmp_path / "\x1b]0;title\x07")])
    assert "␛]0;title␇" in result.stderr


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_each_shell_has_a_script(shell):
    script = json.loads(CliRunner().invoke(main, ["completion", shell, "--json"]).stdout)["script"]
    assert f"_REDRAFT_COMPLETE={shell}_complete" in script


@pytest.mark.parametrize("words", ["run jo", "status ou", "preview --input da", "report out --html r", "cache show j"])
def test_file_names_are_offered_for_paths(words):
    environment = {"_REDRAFT_COMPLETE": "bash_complete", "COMP_WORDS": f"redraft {words}"}
    environment["COMP_CWORD"] = str(len(words.split()))
    assert CliRunner().invoke(main, env=environment, prog_name="redraft").stdout == f"file,{words.split()[-1]}\n"


def test_bash_completes_an_option_without_heavy_imports():
    script = """eval "$(redraft completion bash)"; COMP_WORDS=(redraft preview --pri); COMP_CWORD=2
        _redraft_completion redraft; echo "${COMPREPLY[@]}" """
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "PYTHONPROFILEIMPORTTIME": "1"}
    result = subprocess.run(["bash", "-c", script], env=environment, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.stdout == "--price\n" and "click" in imported
    assert not imported & {"torch", "ray", "numba", "pyarrow", "numpy", "jinja2"}
