"""Child processes that can't outlive the process that started them, and a model server as one."""

import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import sysconfig
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import JobError

HOST = "127.0.0.1"

# The child gets a process group of its own, with a watcher in it that reads a pipe from this process. However this
# process ends, even by kill -9, the pipe closes, and the watcher kills the group, with all that the child has started.
_WITH_WATCHER = """
exec 3<&0 </dev/null
(sh -c 'read _; kill -KILL 0' <&3 >/dev/null 2>&1 &)
exec "$@" 3<&-
"""
_KEPT_LINES = 1000
_SHOWN_LINES = 20
_ERROR_LINE = re.compile(r"\w(Error|Exception): ")


def start_child(name: str, command: Sequence[str], **options: Any) -> "subprocess.Popen[Any]":
    """The child is killed once its `stdin` is closed, or this process ends. `options` are those of `Popen`."""
    watched = ["sh", "-c", _WITH_WATCHER, name, *command]
    return subprocess.Popen(watched, stdin=subprocess.PIPE, start_new_session=True, **options)


def describe_exit(name: str, status: int) -> str:
    if status < 0:
        return f"{name} was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"{name} exited with status {status}"


def find_program(command: Sequence[str], how_to_install: str) -> list[str]:
    """`command` with its program's whole path. It is sought on PATH, and among this environment's programs."""
    program = shutil.which(command[0]) or shutil.which(command[0], path=sysconfig.get_path("scripts"))
    if program is None:
        raise JobError(
            f"Can't find the program '{command[0]}' on {socket.gethostname()}. {how_to_install} "
            "If it lives in another environment, put its path in backend.command."
        )
    return [program, *command[1:]]


class ServerProcess:
    """It gets a free loopback port, and a random key that keeps out the machine's other users."""

    def __init__(
        self, name: str, command: Sequence[str], key_variable: str, environment: Mapping[str, str] | None = None
    ) -> None:
        """The server reads its key from `key_variable`, since anyone can see a command line."""
        port = _free_port()
        self.name = name
        self.url = f"http://{HOST}:{port}"
        self.key = secrets.token_hex(16)
        self._process = start_child(
            name,
            [*command, "--host", HOST, "--port", str(port)],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**os.environ, **(environment or {}), key_variable: self.key},
            text=True,
            errors="replace",
        )
        self._log: deque[str] = deque(maxlen=_KEPT_LINES)
        self._log_reader = threading.Thread(target=self._read_log, daemon=True)
        self._log_reader.start()

    def how_it_ended(self) -> str | None:
        """None while it runs."""
        status = self._process.poll()
        if status is None:
            return None
        self.close()
        return describe_exit(self.name, status)

    def last_error(self) -> str | None:
        errors = [line for line in self._log.copy() if _ERROR_LINE.search(line) or "error" in line.split(":")[0]]
        return errors[-1] if errors else None

    def log_end(self) -> str:
        """The last lines. The first errors before them are shown too, since vLLM's cause lies far from the end."""
        lines = list(self._log.copy())
        earlier = [line for line in lines[:-_SHOWN_LINES] if _ERROR_LINE.search(line)][:3]
        shown = [*earlier, "...", *lines[-_SHOWN_LINES:]] if earlier else lines[-_SHOWN_LINES:]
        return "\n".join(f"  {line}" for line in shown or ["(it is empty)"])

    def close(self) -> None:
        assert self._process.stdin
        self._process.stdin.close()  # which sets off the watcher
        self._process.wait()
        self._log_reader.join(timeout=5)

    def _read_log(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                if line.strip():
                    self._log.append(line.rstrip()[:500])


def _free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]
