"""One interface to local and remote files: `locate` gives a `Location`, which reads, lists and writes atomically."""

import os
import re
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import IO, Any, BinaryIO, NamedTuple, TypeVar

import fsspec
from fsspec.implementations.local import LocalFileSystem

from ..config.job_file import refuse_credentials
from ..errors import JobError, brief
from .retries import with_backoff
from .timeouts import TimedFileSystem

T = TypeVar("T")
R = TypeVar("R")

_THREADS = 16
# Short, because a mistyped address fails just as an outage does, and Ctrl-C waits for threads that are retrying.
_SHORT_RETRY_SECONDS = 5
# By the scheme of an object store: the extra that installs its driver.
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "az": "azure", "abfs": "azure", "abfss": "azure"}
_TEMPORARY = re.compile(r"\..+\.[0-9a-f]{32}\.tmp")


class Location(NamedTuple):
    """A file or folder on an fsspec file system."""

    fs: Any
    path: str
    # Some drivers drop the host from a path. To rebuild the URL, this holds the scheme and host as they were typed,
    # and the prefix of `path` that they replace.
    origin: tuple[str, str] | None = None

    def at(self, path: str) -> "Location":
        return self._replace(path=path)

    def join(self, name: str) -> "Location":
        return self.at(f"{self.path.rstrip('/')}/{name}")

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    @property
    def is_in_object_store(self) -> bool:
        return fsspec.core.split_protocol(self.url)[0] in _EXTRAS

    @property
    def url(self) -> str:
        if self.origin:
            return self.origin[0] + self.path.removeprefix(self.origin[1])
        return self.path if self.is_local else self.fs.unstrip_protocol(self.path)

    def with_short_retries(self, attempt: Callable[[], T]) -> T:
        """Call `attempt`, which must be safe to repeat. On a remote store, retry it for a few seconds."""
        return attempt() if self.is_local else with_backoff(_SHORT_RETRY_SECONDS, attempt, warns=False)

    def read(self) -> bytes:
        return self.with_short_retries(lambda: self.fs.cat_file(self.path))

    def read_range(self, start: int, stop: int) -> bytes:
        # By keyword: s3fs has another argument first.
        return self.with_short_retries(lambda: self.fs.cat_file(self.path, start=start, end=stop))

    def info(self) -> dict[str, Any]:
        return self.with_short_retries(lambda: self.fs.info(self.path))

    def kind(self) -> str | None:
        """Such as "file" or "directory". Unlike fsspec's `exists` and `isdir`, this raises if storage fails."""
        try:
            return self.info()["type"]
        except (FileNotFoundError, NotADirectoryError):
            return None

    def exists(self) -> bool:
        return self.kind() is not None

    def size(self) -> int:
        return self.info()["size"]

    def stamp(self) -> str:
        """Changes when the file is written again."""
        info = self.info()
        return f"{info['size']}:{stamp_of(info)}"

    def names(self) -> list[str]:
        """The names directly in this folder. A missing folder has none."""
        try:
            # fsspec's listing fails when a local file vanishes during it.
            entries = os.listdir(self.path) if self.is_local else self._entries(detail=False)
        except FileNotFoundError:
            return []
        return [entry.rstrip("/").rpartition("/")[2] for entry in entries if entry.rstrip("/") != self.path]

    def sizes(self) -> dict[str, int]:
        """The size of each entry directly in this folder, from one listing."""
        if self.is_local:
            sizes = {}
            for name in self.names():
                with suppress(FileNotFoundError):
                    sizes[name] = os.path.getsize(self.join(name).path)
            return sizes
        with suppress(FileNotFoundError):
            entries = self._entries(detail=True)
            return {entry["name"].rstrip("/").rpartition("/")[2]: entry["size"] for entry in entries}
        return {}

    def files(self) -> dict[str, tuple[int, float]]:
        """The size and the age in seconds of each file directly in this folder. An unknown age is 0."""
        found = {}
        for name in self.names():
            with suppress(FileNotFoundError):
                path = self.join(name).path
                age = 0.0
                with suppress(NotImplementedError):
                    age = time.time() - self.fs.modified(path).timestamp()
                found[name] = self.fs.size(path), age
        return found

    def publish(self, data: bytes | bytearray, *, exclusive: bool = False) -> None:
        """Readers see all of `data` or none. With `exclusive`, raises FileExistsError rather than replace a file."""
        if self.is_local:
            with _atomic_local_file(self.path, exclusive=exclusive) as file:
                file.write(data)
            return
        if not self.is_in_object_store:  # there, `makedirs` would create a mistyped bucket
            self.fs.makedirs(self.path.rpartition("/")[0], exist_ok=True)
        self.fs.pipe_file(self.path, data, mode="create" if exclusive else "overwrite")

    def remove_if_empty(self) -> None:
        """Remove this folder if it is empty. Object stores have no folders to remove."""
        if self.is_local:
            with suppress(OSError):
                os.rmdir(self.path)

    def remove(self) -> None:
        try:
            self.fs.rm_file(self.path)
        except FileNotFoundError:
            return

    def remove_all(self, names: Iterable[str]) -> None:
        """Remove these files of this folder, and then the folder if it is empty."""
        list(map_in_threads(lambda name: self.join(name).remove(), names))
        self.remove_if_empty()

    def _entries(self, *, detail: bool) -> list[Any]:
        return self.with_short_retries(lambda: self.fs.ls(self.path, detail=detail))


def locate(url: str) -> Location:
    """The location of a local path or a URL, which need not exist. Raises JobError."""
    if "://" not in url:
        return Location(LocalFileSystem(), os.path.abspath(os.path.expanduser(url)))
    refuse_credentials(url)
    try:
        # Cached listings never expire, and would hide what other processes have written.
        fs, path = fsspec.url_to_fs(url, use_listings_cache=False)
    except ImportError as error:
        extra = _EXTRAS.get(url.partition("://")[0])
        fix = brief(error)
        if extra:
            fix = (
                f"Install Redraft with its '{extra}' extra: "
                f"pip install 'redraft[{extra}]', or '.[{extra}]' in its folder."
            )
        raise JobError(f"Can't open {url}: its driver is missing. {fix}") from error
    except ValueError as error:
        raise JobError(f"Can't open {url}: {brief(error)}") from error
    scheme, _, rest = url.partition("://")
    host, slash, tail = rest.rstrip("/").partition("/")
    if not isinstance(fs, LocalFileSystem):
        fs = TimedFileSystem(fs, f"{scheme}://{host}", is_cancellable=scheme in _EXTRAS)
    location = Location(fs, path.rstrip("/"))
    if location.is_local or "::" in url or f"://{host}" in location.url or not location.path.endswith(slash + tail):
        return location
    return location._replace(origin=(f"{scheme}://{host}", location.path.removesuffix(slash + tail)))


def require_exclusive_writes(key: str, url: str) -> None:
    """Leases, parts and cache versions rely on `publish(exclusive=True)`, by which only one writer creates a file."""
    if any(link.startswith("hf://") for link in url.split("::")):
        raise JobError(
            f"{key} can't be {url}: the Hugging Face Hub can't create a file exclusively, so two writers could "
            "overwrite each other. Use a folder or an S3, GCS or Azure bucket, and upload the result with `hf upload`."
        )


def is_within(inner: Location, folder: Location) -> bool:
    return f"{_real_url(inner)}/".startswith(f"{_real_url(folder).rstrip('/')}/")


def path_within(inner: Location, folder: Location) -> str | None:
    """The path from `folder` to `inner`, with links resolved. None if it lies outside."""
    return _real_url(inner).removeprefix(_real_url(folder)).lstrip("/") if is_within(inner, folder) else None


def map_in_threads(work: Callable[[T], R], items: Iterable[T], *, at_once: int = 512) -> Iterator[R]:
    """`map` for work that waits on storage. It runs ahead by `at_once` items at most.

    That bounds the memory of futures and results, and an error needn't wait for a million other items.
    """
    remaining = iter(items)
    with ThreadPoolExecutor(min(_THREADS, at_once)) as threads:
        while batch := list(islice(remaining, at_once)):
            yield from threads.map(work, batch)


def stamp_of(info: dict[str, Any]) -> str:
    """A file's ETag, content hash or modification time, under whichever key its driver uses."""
    keys = "ETag", "etag", "blob_id", "mtime", "last_modified", "LastModified"
    return str(next((info[key] for key in keys if info.get(key) is not None), ""))


def node_folder(name: str) -> Path:
    """A local cache folder that the workers of one machine share."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "redraft" / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def is_leftover(name: str) -> bool:
    """Whether this is the temporary file of a publish that was cut off."""
    return bool(_TEMPORARY.fullmatch(name))


@contextmanager
def spooled(target: Location) -> Iterator[IO[bytes]]:
    """For data too large to hold in memory: a local file that becomes `target` if the block ends without an error."""
    if not target.is_local:
        with tempfile.NamedTemporaryFile() as spool:
            yield spool
            spool.flush()
            target.fs.put_file(spool.name, target.path)
        return
    with _atomic_local_file(target.path) as file:
        yield file


@contextmanager
def _atomic_local_file(path: str, *, exclusive: bool = False) -> Iterator[BinaryIO]:
    """What the block writes appears at `path` when it ends without an error."""
    folder, name = os.path.split(path)
    os.makedirs(folder, exist_ok=True)
    temporary = os.path.join(folder, f".{name[:40]}.{uuid.uuid4().hex}.tmp")
    try:
        with open(temporary, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if exclusive:
            _link_new(temporary, path)
        else:
            os.replace(temporary, path)
    finally:
        if os.path.exists(temporary):
            os.remove(temporary)


def _link_new(temporary: str, path: str) -> None:
    try:
        os.link(temporary, path)
    except FileExistsError:
        raise
    except OSError:  # a file system without hard links
        if os.path.exists(path):
            raise FileExistsError(path) from None
        os.replace(temporary, path)


def _real_url(location: Location) -> str:
    return os.path.realpath(location.path) if location.is_local else location.url
