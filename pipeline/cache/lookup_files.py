"""llama.cpp's cache files as a job's own: read at its start, and the dynamic one written back at its end."""

from collections.abc import Sequence

from ..config.sections import Cache, Model
from ..errors import JobError, RedraftError, wrap_errors
from ..model.compatibility import ModelInfo
from ..ngram.llamacpp import LONGEST_CONTEXT, read_cache, write_cache
from ..ngram.passages import Passages
from ..ngram.static import Segment, encode_segment
from ..storage.files import locate

_ANY_VOCABULARY = 2**31 - 1
_CHECKED_BYTES = 1 << 22  # so that the driver stays small


def require_lookup_files(settings: Cache, model: ModelInfo) -> None:
    """Refuses a file by its start. Workers read all of it."""
    vocabulary = max(len(model.token_ids), model.vocabulary)
    for url, may_lack in (settings.lookup_static, False), (settings.lookup_dynamic, True):
        if url:
            _read(url, vocabulary, may_lack=may_lack, most_bytes=_CHECKED_BYTES)


def read_lookup_files(settings: Cache, model: Model) -> tuple[list[Segment], list[Passages]]:
    """What they add to the static level, and what the dynamic level starts with."""
    from ..model.loading import Checkpoint  # imports torch, which the driver does without

    if not settings.lookup_static and not settings.lookup_dynamic:
        return [], []
    checkpoint = Checkpoint(model)
    vocabulary = max(len(checkpoint.tokenizer), checkpoint.text_config.vocab_size)
    static = []
    if settings.lookup_static:
        static.append(Segment.decode(encode_segment("", _read(settings.lookup_static, vocabulary))))
    dynamic = []
    if settings.lookup_dynamic:
        dynamic.append(_read(settings.lookup_dynamic, vocabulary, may_lack=True))
    return static, dynamic


def add_to_lookup_file(url: str, outputs: Sequence[Passages]) -> None:
    parts = [_read(url, _ANY_VOCABULARY, may_lack=True), *outputs]
    with wrap_errors(RedraftError, f"write {url}"):
        locate(url).publish(write_cache(parts, list(range(1, LONGEST_CONTEXT + 1)))[0])


def _read(url: str, vocabulary: int, *, may_lack: bool = False, most_bytes: int | None = None) -> Passages:
    file, data, is_cut = locate(url), b"", False
    with wrap_errors(JobError, f"read the lookup cache {url}"):
        if not may_lack or file.exists():
            is_cut = most_bytes is not None and file.size() > most_bytes
            data = file.read_range(0, most_bytes) if is_cut and most_bytes else file.read()
    try:
        return read_cache(data, vocabulary, is_cut=is_cut)
    except ValueError as error:
        raise JobError(f"{url} is not a llama.cpp n-gram cache for this model: {error}.") from error
