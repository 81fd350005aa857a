"""An embedded Ray's scratch home, and clearing up after drivers that were killed.

A driver holds a lock in its folder, which the system releases however the driver ends.
"""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from filelock import FileLock

_FORMAT = 1
_PREFIX = "redraft-"
_LOCK = "driver.lock"
_RECORD = "agents.json"  # written only under the lock, so a folder that is still being set up lacks it


@contextmanager
def scratch_home() -> Iterator[Path]:
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        # Among these errors is the lock's Timeout, which means that its driver is alive.
        with suppress(OSError, ValueError):
            _clear_if_stale(folder)
    home = Path(tempfile.mkdtemp(prefix=_PREFIX))
    with FileLock(home / _LOCK, thread_local=False):
        try:
            _record(home, [])
            yield home
        finally:
            shutil.rmtree(home, ignore_errors=True)


def record_agents(home: Path) -> None:
    """Call it once Ray has started. A raylet dies with its driver, but the agents that it started linger a minute."""
    agents = []
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if child.name() == "raylet":
                agents += child.children()
    _record(home, agents)


def _record(home: Path, agents: list[psutil.Process]) -> None:
    """With its start time, a process can't be mistaken for a later one that has the same id."""
    entries = []
    for agent in agents:
        with suppress(psutil.Error):
            entries.append((agent.pid, agent.create_time()))
    unfinished = home / f"{_RECORD}.tmp"
    unfinished.write_text(json.dumps({"format": _FORMAT, "agents": entries}))
    unfinished.replace(home / _RECORD)


def _clear_if_stale(folder: Path) -> None:
    if folder.is_symlink() or folder.stat().st_uid != os.getuid() or not (folder / _RECORD).exists():
        return
    with FileLock(folder / _LOCK, timeout=0):
        record = json.loads((folder / _RECORD).read_text())
        if record.get("format") != _FORMAT:
            return
        for pid, started_at in record["agents"]:
            with suppress(psutil.Error):
                agent = psutil.Process(pid)
                if agent.create_time() == started_at and agent.uids().real == os.getuid():
                    agent.kill()
        shutil.rmtree(folder)
