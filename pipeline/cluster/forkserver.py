"""Forks an embedded Ray's workers from a process that has already imported what they need.

Importing torch and transformers takes longer than planning a run and starting Ray. This way it happens meanwhile, and
once for all workers. Ray runs this file in place of its worker's script, so it imports only the standard library.
"""

import gc
import json
import os
import runpy
import secrets
import signal
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, Listener
from typing import NoReturn

_VARIABLE = "_REDRAFT_FORKSERVER"  # tells Ray's new processes where the server is
_FAILURES = (OSError, EOFError, AuthenticationError)

# Libraries read these when they are imported.
IMPORT_DEFAULTS = {
    "GOMP_SPINCOUNT": "10000",  # by default, threads that wait for a core taken by another program make all crawl
    "THP_MEM_ALLOC_ENABLE": "1",  # huge pages for torch's large tensors, whose page faults take much of a model's load
}


def import_for_good(modules: Iterable[str]) -> None:
    """The garbage collector never looks at what these make, which would cost a fifth of their time."""
    gc.disable()
    try:
        for module in modules:
            import_module(module)
        gc.freeze()
    finally:
        gc.enable()


class ForkServer:
    """Only for Linux. `close` leaves the workers that it has forked running: they end with their Ray."""

    def __init__(self, modules: Sequence[str], python_path: Sequence[str]) -> None:
        # A socket with no file to clear away. Any user may connect to it, hence the key.
        self._socket = {"address": f"\0redraft-{secrets.token_hex(8)}", "key": secrets.token_hex(32)}
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__, "--serve", *modules],
            stdin=subprocess.PIPE,  # closes when this process ends, however it does
            stdout=subprocess.PIPE,  # closes once the server listens
            stderr=subprocess.DEVNULL,
            env={
                **IMPORT_DEFAULTS,
                **os.environ,
                "OMP_NUM_THREADS": "1",  # a pool of threads wouldn't survive the fork
                _VARIABLE: json.dumps(self._socket | {"path": list(python_path)}),
            },
            start_new_session=True,  # out of Ctrl-C's reach
        )

    @contextmanager
    def in_place_of(self, script: str) -> Iterator[str]:
        """Gives a script that has the same effect, for the processes that inherit this block's environment."""
        assert self._process.stdout
        self._process.stdout.read()
        os.environ[_VARIABLE] = json.dumps(self._socket | {"script": script})
        try:
            yield __file__
        finally:
            del os.environ[_VARIABLE]

    def close(self) -> None:
        with self._process:  # closes the pipe, and waits
            self._process.kill()


def _serve(modules: Sequence[str], address: str, key: str, path: list[str]) -> NoReturn:
    threading.Thread(target=_end_with_driver, daemon=True).start()
    listener = Listener(address, backlog=1024, authkey=key.encode())
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    sys.path[:0] = path
    import_for_good(modules)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # leaves no zombies
    while True:
        with suppress(*_FAILURES):
            caller = listener.accept()
            if not os.fork():
                break
            caller.close()
    listener.close()
    _take_over(caller)


def _end_with_driver() -> NoReturn:
    os.read(0, 1)
    os._exit(0)


def _take_over(caller: Connection) -> NoReturn:
    """Become the process that `caller` would have been."""
    os.setsid()  # Ray ends a worker's whole group
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    sys.argv, variables = caller.recv()
    os.environ.clear()
    os.environ.update(variables)
    runpy.run_path(sys.argv[0], run_name="__main__")
    sys.exit()


def _ask_for_fork(script: str, address: str, key: str) -> None:
    """Lasts as long as the fork. If the server is gone, the script runs here, and shows why an import fails."""
    command = [script, *sys.argv[1:]]
    try:
        server = Client(address, authkey=key.encode())
    except _FAILURES:
        os.execv(sys.executable, [sys.executable, *command])
    server.send((command, dict(os.environ)))
    server.poll(None)


if __name__ == "__main__":
    settings = json.loads(os.environ.pop(_VARIABLE))
    if sys.argv[1:2] == ["--serve"]:
        _serve(sys.argv[2:], **settings)
    _ask_for_fork(**settings)
