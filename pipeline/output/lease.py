"""One driver at a time on an output folder.

A driver writes a claim that is never written again, and a heartbeat. Another removes a claim whose driver is dead, so
a driver or worker that was only presumed dead finds its claim gone before it next publishes.
"""

import json
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from ..errors import JobError, RedraftError, wrap_errors
from ..storage.files import Location, locate
from ..storage.retries import with_retries

log = logging.getLogger(__name__)

FORMAT = 1
_BEAT_SECONDS = 2
_SILENCE_SECONDS = 20  # without a heartbeat, after which a driver counts as dead
_RELEASE_SECONDS = 4
_CLAIM = ".claim"
_BEAT = ".beat"


class Lease(NamedTuple):
    output: str
    claim: str

    def confirm(self) -> None:
        """Call it before each write."""
        try:
            locate(self.claim).read()
        except FileNotFoundError:
            raise RedraftError(
                f"This run's claim on {self.output} is not there: another run has taken the folder over, "
                f"or {socket.gethostname()} doesn't see the same folder as the driver."
            ) from None

    def confirm_with_retries(self) -> None:
        with_retries(f"read {self.output}", self.confirm)


@contextmanager
def leased(output: str, folder: Location) -> Iterator[Lease]:
    """`folder` holds the claims. Raises JobError if another driver is at work, or the output can't be written."""
    name = uuid.uuid4().hex
    ended = threading.Event()
    try:
        with wrap_errors(JobError, f"write to the output folder {output}"):
            _acquire(output, folder, name)
        threading.Thread(target=_beat, args=(folder, name, ended), daemon=True).start()
        yield Lease(output, folder.join(name + _CLAIM).url)
    finally:
        ended.set()
        # Ctrl-C mustn't wait for a store that is down. The next driver would only wait a little.
        releasing = threading.Thread(target=_release, args=(folder, name), daemon=True)
        releasing.start()
        releasing.join(_RELEASE_SECONDS)


def _acquire(output: str, folder: Location, name: str) -> None:
    for other in _claims(folder):
        if holder := _living_holder(folder, other):
            raise _taken(output, f"process {holder['process']} on {holder['host']}")
        _remove(folder, other)
    folder.with_short_retries(lambda: folder.join(name + _CLAIM).publish(json.dumps(_identity()).encode()))
    # Of two that have claimed at once, the one with the later name gives way.
    deadline = time.monotonic() + _SILENCE_SECONDS
    while others := _claims(folder) - {name}:
        if min(others) < name or time.monotonic() > deadline:
            raise _taken(output, "it has just started")
        time.sleep(0.2)


def _taken(output: str, holder: str) -> JobError:
    return JobError(f"Another run is at work in {output} ({holder}). Wait for it to end, or stop it.")


def _claims(folder: Location) -> set[str]:
    return {name.removesuffix(_CLAIM) for name in folder.names() if name.endswith(_CLAIM)}


def _identity() -> dict[str, Any]:
    """`machine` is the same only where process ids mean the same."""
    machine = socket.gethostname()
    with suppress(OSError):
        machine += Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
    return {"format": FORMAT, "host": socket.gethostname(), "machine": machine, "process": os.getpid()}


def _living_holder(folder: Location, name: str) -> dict[str, Any] | None:
    """Clocks may differ, so a heartbeat is watched rather than dated."""
    claim = _read(folder.join(name + _CLAIM))
    first_beat = _read(folder.join(name + _BEAT))
    try:
        holder = json.loads(claim) if claim else None
    except ValueError:  # a claim is published whole, so this one is from a cut-off copy of the folder
        return None
    deadline = time.monotonic() + _SILENCE_SECONDS
    if not holder or (holder["machine"] == _identity()["machine"] and not _is_running(holder["process"])):
        return None
    log.info(f"Watching for up to {_SILENCE_SECONDS} s whether the folder's last run is still at work")
    while time.monotonic() < deadline and name in _claims(folder):
        time.sleep(0.5)
        if _read(folder.join(name + _BEAT)) not in (first_beat, None):
            return holder
    return None


def _is_running(process: int) -> bool:
    try:
        return psutil.Process(process).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _read(file: Location) -> bytes | None:
    try:
        return file.read()
    except FileNotFoundError:
        return None


def _beat(folder: Location, name: str, ended: threading.Event) -> None:
    while not ended.wait(_BEAT_SECONDS):
        with suppress(Exception):  # storage may come back
            folder.join(name + _BEAT).publish(str(time.time()).encode())
            if ended.is_set():
                _remove(folder, name)


def _release(folder: Location, name: str) -> None:
    with suppress(Exception):
        _remove(folder, name)
        folder.remove_if_empty()


def _remove(folder: Location, name: str) -> None:
    for suffix in _CLAIM, _BEAT:
        folder.join(name + suffix).remove()
