"""A helper process, which holds one object and runs its methods for a worker.

The two live and die together. However the worker ends, the helper is killed. If the helper ends, the worker's next
call raises, and the driver takes that for the worker's death.
"""

import logging
import os
import pickle
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar, cast

from .. import heartbeat
from ..backends.process import describe_exit, start_child
from ..errors import RedraftError, brief
from .warning_buffer import send_warnings_to

log = logging.getLogger(__name__)

T = TypeVar("T")

_NAME = "its helper process"
_BEAT_SECONDS = 0.25  # each message takes the worker's GIL for a moment


class HelperError(Exception):
    """The helper has died, or met an exception that isn't a RedraftError."""


class HelperProcess:
    """One thread at a time may call it. The helper's heartbeats and warnings arrive as that thread's own."""

    def __init__(self, imports: Sequence[str] = ()) -> None:
        """Returns at once, while the helper starts and imports these modules."""
        self._connection, theirs = Pipe()
        command = [sys.executable, "-P", "-c", f"import {__name__} as helper; helper.serve()", *imports]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": ""}
        with theirs:
            self._process = start_child("redraft-helper", command, stdout=theirs.fileno(), env=environment)

    def build(self, kind: Callable[..., T], *arguments: Any) -> T:
        """Make `kind(*arguments)` in the helper. Returns a proxy, whose methods wait for those of the real object."""
        with self._noticing_death():
            self._connection.send(sys.path)  # loading a model may have added the folder of its tokenizer's code
        self._exchange((kind, arguments))
        return cast(T, _Proxy(self._exchange))

    def require_alive(self) -> None:
        if (status := self._process.poll()) is not None:
            raise HelperError(describe_exit(_NAME, status))

    def _exchange(self, call: tuple[Any, ...]) -> Any:
        with self._noticing_death():
            self._connection.send(call)
            while True:
                match self._connection.recv():
                    case "beat", _:
                        heartbeat.beat()
                    case "warning", message:
                        log.warning(message)
                    case "error", error:
                        raise error
                    case "result", result:
                        return result

    @contextmanager
    def _noticing_death(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, OSError):
            raise HelperError(describe_exit(_NAME, self._process.wait())) from None


class _Proxy:
    def __init__(self, exchange: Callable[[tuple[Any, ...]], Any]) -> None:
        self._exchange = exchange

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return lambda *arguments: self._exchange((method, arguments))


# The rest runs in the helper.


class _Outbox(logging.Handler):
    """All that goes to the worker. Any thread may log a warning."""

    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self._connection = connection
        self._sending = threading.Lock()
        self._next_beat = 0.0

    def send(self, kind: str, value: Any) -> None:
        with self._sending:
            self._connection.send((kind, value))

    def emit(self, record: logging.LogRecord) -> None:
        self.send("warning", record.getMessage())

    def beat(self) -> None:
        if (now := time.monotonic()) >= self._next_beat:
            self._next_beat = now + _BEAT_SECONDS
            self.send("beat", None)


def serve() -> None:
    """The first call names a class to make, and each later one a method of it."""
    connection = Connection(os.dup(sys.stdout.fileno()))
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # so that nothing prints into the connection
    outbox = _Outbox(connection)
    heartbeat.listen(outbox.beat)
    for module in sys.argv[1:]:
        import_module(module)
    send_warnings_to(outbox)
    sys.path[:] = connection.recv()
    held = None
    while True:
        try:
            message = connection.recv_bytes()
        except (EOFError, OSError):  # the worker has ended
            return
        try:
            called, arguments = pickle.loads(message)
            if held is None:
                held = called(*arguments)
                outbox.send("result", None)
            else:
                outbox.send("result", getattr(held, called)(*arguments))
        except RedraftError as error:
            outbox.send("error", error)
        except Exception as error:  # as text, since not every exception can be pickled
            outbox.send("error", HelperError(f"{_NAME} met {type(error).__name__}: {brief(error)}"))
