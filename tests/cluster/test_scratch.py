"""What a start clears away, and what it must leave alone."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from pipeline.cluster.scratch import scratch_home

DRIVER = """
from pipeline.cluster.scratch import scratch_home
with scratch_home() as home:
    print(home, flush=True)
    input()
"""


@pytest.fixture
def driver(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with subprocess.Popen([sys.executable, "-c", DRIVER], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield process, Path(process.stdout.readline().decode().strip())
        process.kill()


def start():
    with scratch_home() as home:
        assert home.is_dir()
    assert not home.exists()


def test_only_this_users_dead_driver_is_cleared_away(driver, tmp_path, monkeypatch):
    process, home = driver
    (tmp_path / "redraft-notes").mkdir()
    agent, stranger = (psutil.Popen(["sleep", "60"]) for _ in range(2))
    try:
        # The stranger has the id of an agent that started earlier.
        agents = [(agent.pid, agent.create_time()), (stranger.pid, stranger.create_time() - 5)]
        (home / "agents.json").write_text(json.dumps({"format": 1, "agents": agents}))
        start()
        assert home.exists() and agent.poll() is None

        process.kill()
        process.wait()
        with monkeypatch.context() as another_user:
            another_user.setattr(os, "getuid", lambda: home.stat().st_uid + 1)
            start()
        assert home.exists() and agent.poll() is None

        start()
        assert agent.wait(10) == -9 and stranger.poll() is None
        assert [path.name for path in tmp_path.iterdir()] == ["redraft-notes"]
    finally:
        for own in agent, stranger:
            if own.poll() is None:
                own.kill()
