"""A time limit on every request to a remote store, whatever its driver.

Left to itself, s3fs waits for many minutes on a store that accepts connections and never answers, and others for
ever. But a large file or listing may rightly take long. So a slow request fails only if the store also leaves a
small one unanswered.
"""

import asyncio
import io
import logging
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from functools import partial
from typing import IO, Any, TypeVar

from .. import heartbeat
from .outages import is_outage

log = logging.getLogger(__name__)

T = TypeVar("T")

SILENCE_SECONDS = 20.0  # the store is probed after a quarter of this, and the user is warned after half
_LONGEST_REQUEST_SECONDS = 3600  # after which it stops beating, so that its worker is replaced
_READS = {"cat_file", "exists", "find", "get_file", "glob", "info", "isdir", "isfile", "ls", "modified", "size"}
_WRITES = {"makedirs", "pipe_file", "put_file", "rm_file"}

_warned_at: dict[str, float] = {}  # by store, since many threads may wait for one


@dataclass(frozen=True)
class TimedFileSystem:
    """Stands for an fsspec file system. A request raises TimeoutError once the store is silent for too long."""

    driver: Any
    store: str  # its scheme and host or bucket, for messages
    is_cancellable: bool  # whether the driver has each request as a coroutine too

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in _READS | _WRITES:
            raise AttributeError(name)
        return partial(self._request, name)

    def unstrip_protocol(self, path: str) -> str:
        return self.driver.unstrip_protocol(path)

    def open(self, path: str, mode: str, **options: Any) -> IO[bytes]:
        assert mode == "rb", "files are written whole, with `Location.publish` or `spooled`"
        return io.BufferedReader(_TimedFile(self._request("open", path, mode, **options), partial(self._answer, path)))

    def _request(self, name: str, *arguments: Any, **options: Any) -> Any:
        path = arguments[1] if name == "put_file" else arguments[0]
        # A write that is given up must stop, or the driver's own retries could later undo a newer one.
        if self.is_cancellable and name in _WRITES:
            coroutine = getattr(self.driver, f"_{name}")(*arguments, **options)
            return self._answer(path, asyncio.run_coroutine_threadsafe(coroutine, self.driver.loop))
        return self._answer(path, _in_thread(partial(getattr(self.driver, name), *arguments, **options)))

    def _answer(self, path: str, request: Future[T]) -> T:
        started = heard_at = time.monotonic()
        probe: Future[Any] | None = None
        try:
            while True:
                wait([request, probe] if probe else [request], SILENCE_SECONDS / 40, FIRST_COMPLETED)
                now = time.monotonic()
                if now - started < _LONGEST_REQUEST_SECONDS:
                    heartbeat.beat()
                if request.done():
                    return request.result()
                if probe and probe.done():
                    error = probe.exception()
                    if not error or not is_outage(error):  # "no such file" is an answer too
                        heard_at = now
                    probe = None
                elif not probe and now - heard_at > SILENCE_SECONDS / 4:
                    probe = _in_thread(partial(self._probe, path))
                if now - heard_at > SILENCE_SECONDS:
                    raise TimeoutError(f"{self.store} hasn't answered for {SILENCE_SECONDS:g} s. Check that it is up")
                if now - heard_at > SILENCE_SECONDS / 2:
                    self._warn(now)
        finally:
            request.cancel()

    def _probe(self, path: str) -> None:
        """With a driver of its own, since large transfers may hold all of this one's connections."""
        driver = self.driver
        type(driver)(*driver.storage_args, **driver.storage_options, skip_instance_cache=True).info(path)

    def _warn(self, now: float) -> None:
        if now - _warned_at.get(self.store, -math.inf) > 3 * SILENCE_SECONDS:
            _warned_at[self.store] = now
            log.warning(f"{self.store} isn't answering. Waiting for it.")


class _TimedFile(io.RawIOBase):
    def __init__(self, file: Any, answer: Callable[[Future[bytes]], bytes]) -> None:
        self._file = file
        self._answer = answer

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._file.seekable()

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def tell(self) -> int:
        return self._file.tell()

    def readall(self) -> bytes:
        return self._answer(_in_thread(self._file.read))

    def readinto(self, buffer: Any) -> int:
        data = self._answer(_in_thread(partial(self._file.read, len(buffer))))
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        super().close()
        self._file.close()


def _in_thread(call: Callable[[], T]) -> Future[T]:
    """Not in an executor, whose threads would keep the process from ending while they wait."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
