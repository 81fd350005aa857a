"""A backend and a file system that misbehave. Workers import this module, since their backend comes from it."""

import errno
import os
import re
import signal
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import fsspec
from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem

from pipeline.documents import checks
from pipeline.storage import timeouts
from pipeline.worker.worker import Worker
from testbed.stand_in import StandIn


class Moody(StandIn):
    """It does what a row's text says, and notes each row that it decodes in `diary`."""

    def __init__(self, job, *, diary, step_seconds=0.0, bad_node=None, hurry=None):
        """`bad_node` is "all", or a file with a node's id. Once the file `hurry` exists, steps take no time."""
        import ray

        super().__init__(job, step_seconds)
        self.diary, self.bad_node, self.hurry = diary, bad_node, hurry
        self.node = ray.get_runtime_context().get_node_id()

    def step(self):
        if self.hurry and self.hurry.exists():
            self.step_seconds = 0
        if self.bad_node == "all" or (
            self.bad_node and self.bad_node.exists() and self.bad_node.read_text() == self.node
        ):
            raise RuntimeError("the device has fallen off the bus")
        return super().step()

    def answer(self, request):
        text = request.messages[-1]["content"]
        mark = self.diary.with_name(text)
        if text.startswith("poison"):
            os._exit(1)
        if text.startswith("silence"):
            (self.diary.parent / "out" / "_silent").write_text(str(time.time() + float(text.split()[1])))
        if text.endswith("once") and not mark.exists():
            mark.touch()
            time.sleep(3600) if text.startswith("hang") else os._exit(1)
        with self.diary.open("a") as file:
            file.write(f"{text}\n")
        return super().answer(request)


def load_impatient(load, *arguments):
    """Shortens the time limits of the worker that calls it."""
    timeouts.SILENCE_SECONDS = 3.0
    checks._PATTERN_SECONDS = 0.2
    return load(*arguments)


def load_with_stuck_checks(load, mark, *arguments):
    """The checks of the first worker that calls it never end."""
    rewriter = load(*arguments)
    if not mark.exists():
        mark.touch()
        rewriter.codec.decode = lambda group: time.sleep(3600)
    return rewriter


class Shaky(AbstractFileSystem):
    """Local files. A file `_fail` beside a part holds an error number for each of the next writes of a part.

    A file `_silent` there holds the time until which no request for that folder is answered. In this process, each
    kind of call among `stumbles` fails once.
    """

    protocol, root_marker = "shaky", "/"
    stumbles: ClassVar[set[str]] = set()

    def _stumble(self, call, path):
        with suppress(FileNotFoundError, NotADirectoryError):
            time.sleep(max(0, float(Path(path).with_name("_silent").read_text()) - time.time()))
        if call in self.stumbles:
            self.stumbles.discard(call)
            raise ConnectionResetError(errno.ECONNRESET, "the store has hung up")

    def ls(self, path, detail=True, **options):
        self._stumble("ls", path)
        return LocalFileSystem().ls(self._strip_protocol(path), detail)

    def info(self, path, **options):
        self._stumble("info", path)
        return LocalFileSystem().info(self._strip_protocol(path))

    def makedirs(self, path, exist_ok=False):
        os.makedirs(path, exist_ok=True)

    def rm_file(self, path):
        os.remove(path)

    def _open(self, path, mode="rb", **options):
        self._stumble("open", path)
        return open(path, mode)

    def pipe_file(self, path, value, mode="overwrite", **options):
        self._stumble("write", path)
        plan = Path(path).with_name("_fail")
        if "/part-" in path and plan.exists() and (codes := plan.read_text().split()):
            plan.write_text(" ".join(codes[1:]))
            if code := int(codes[0]):
                raise OSError(code, os.strerror(code))
        if mode == "create" and os.path.exists(path):
            raise OSError(errno.EINVAL, "a precondition failed")
        Path(path).write_bytes(value)


fsspec.register_implementation("shaky", Shaky, clobber=True)


class MoodyCodec:
    """A codec that does what a row's text says, in whichever process decodes it. It notes that in `folder`/decoders."""

    def __init__(self, codec, folder):
        self.codec, self.folder = codec, folder

    def encode(self, *arguments):
        return self.codec.encode(*arguments)

    def decode(self, group):
        with (self.folder / "decoders").open("a") as file:
            file.write(f"{os.getpid()}\n")
        for text in (request.messages[-1]["content"] for request in group.requests):
            mark = self.folder / text
            if text.endswith("the first time") and not mark.exists():
                mark.touch()
                if text.startswith("stuck"):
                    re.fullmatch("(a+)+b", "a" * 99)  # never lets go of the GIL
                os.kill(os.getpid(), signal.SIGKILL)
        return self.codec.decode(group)


def load_with_moody_codec(load, folder, *arguments):
    rewriter = load(*arguments)
    rewriter.codec = MoodyCodec(rewriter.codec, folder)
    return rewriter


def gpu_worker(config, resources):
    """A worker that takes itself to have a GPU, which the stand-in backend never misses."""
    return Worker(config, replace(resources, gpus=1))
