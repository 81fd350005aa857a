"""llama.cpp's n-gram cache files in a job: both are read at its start, and the dynamic one is updated at its end."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from ..config.sections import Cache, Model
from ..errors import JobError, RedraftError, wrap_errors
from ..model.compatibility import ModelInfo
from ..ngram.llamacpp import LONGEST_CONTEXT, STATIC_CONTEXT, read_cache, write_cache
from ..ngram.passages import Passages
from ..ngram.static import Segment, encode_segment
from ..storage.files import locate, node_folder
from .fetch import open_segments
from .versions import PinnedVersion

_ANY_VOCABULARY = 2**31 - 1
_CHECKED_BYTES = 1 << 22  # so that the driver stays small


def require_lookup_files(settings: Cache, model: ModelInfo) -> None:
    """Refuse a bad file early. This checks only its start; workers read all of it."""
    vocabulary = max(len(model.token_ids), model.vocabulary)
    if settings.lookup_static:
        _read(settings.lookup_static, vocabulary, max_bytes=_CHECKED_BYTES)
    if settings.lookup_dynamic:
        _read(settings.lookup_dynamic, vocabulary, missing_ok=True, max_bytes=_CHECKED_BYTES)


def read_lookup_files(settings: Cache, model: Model) -> tuple[list[Segment], list[Passages]]:
    """Returns the segments to add to the static level, and the passages that the dynamic level starts with."""
    from ..model.loading import model_info  # imports torch, which the driver does without

    if not settings.lookup_static and not settings.lookup_dynamic:
        return [], []
    info = model_info(model)
    vocabulary = max(len(info.token_ids), info.vocabulary)
    static = []
    if settings.lookup_static:
        static.append(Segment.decode(encode_segment("", _read(settings.lookup_static, vocabulary))))
    dynamic = []
    if settings.lookup_dynamic:
        dynamic.append(_read(settings.lookup_dynamic, vocabulary, missing_ok=True))
    return static, dynamic


def static_lookup_file(pinned: PinnedVersion) -> Path:
    """A version of a domain's cache as llama.cpp's static file. It is written once for each machine."""
    name = hashlib.sha256("".join(entry.sha256 for entry in pinned.version.segments).encode()).hexdigest()
    path = node_folder("segments") / f"{name}.lookup"  # deleted with the segments, once it is unused
    with FileLock(node_folder("segments") / "lookup-lock"):
        if not path.exists():
            data, _ = write_cache([segment.passages for segment in open_segments(pinned)], [STATIC_CONTEXT])
            with wrap_errors(RedraftError, f"write {path}"):
                locate(str(path)).publish(data)
        path.touch()
    return path


def add_to_lookup_file(url: str, outputs: Sequence[Passages]) -> None:
    parts = [_read(url, _ANY_VOCABULARY, missing_ok=True), *outputs]
    with wrap_errors(RedraftError, f"write {url}"):
        data, _ = write_cache(parts, list(range(1, LONGEST_CONTEXT + 1)))
        locate(url).publish(data)


def parse_lookup_file(url: str, data: bytes, vocabulary: int, *, is_cut: bool = False) -> Passages:
    """`is_cut` says that `data` is only the file's start."""
    try:
        return read_cache(data, vocabulary, is_cut=is_cut)
    except ValueError as error:
        raise JobError(f"{url} is not a llama.cpp n-gram cache for this model: {error}.") from error


def _read(url: str, vocabulary: int, *, missing_ok: bool = False, max_bytes: int | None = None) -> Passages:
    file = locate(url)
    is_cut = False
    with wrap_errors(JobError, f"read the lookup cache {url}"):
        if missing_ok and not file.exists():
            data = b""
        elif max_bytes is not None and file.size() > max_bytes:
            data = file.read_range(0, max_bytes)
            is_cut = True
        else:
            data = file.read()
    return parse_lookup_file(url, data, vocabulary, is_cut=is_cut)
