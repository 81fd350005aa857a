"""llama.cpp's cache files as a job's own: read at its start, and the dynamic one written back at its end."""

from collections.abc import Sequence

from ..config.sections import Cache, Model
from ..engine.speculator import Caches
from ..errors import JobError, RedraftError
from ..model.loading import Checkpoint
from ..ngram.llamacpp import LONGEST_CONTEXT, read_cache, write_cache
from ..ngram.passages import Passages
from ..ngram.segment import Segment, encode_segment
from ..storage.files import failing_as, locate

_ANY_VOCABULARY = 2**31 - 1


def with_lookup_files(settings: Cache, static: Sequence[Segment], model: Model) -> Caches:
    if not settings.lookup_static and not settings.lookup_dynamic:
        return Caches(static)
    checkpoint = Checkpoint(model)
    vocabulary = max(len(checkpoint.tokenizer), checkpoint.text_config.vocab_size)
    if settings.lookup_static:
        static = [*static, Segment.decode(encode_segment("", _read(settings.lookup_static, vocabulary)))]
    return Caches(
        static, [_read(settings.lookup_dynamic, vocabulary, may_lack=True)] if settings.lookup_dynamic else []
    )


def add_to_lookup_file(url: str, outputs: Sequence[Passages]) -> None:
    parts = [_read(url, _ANY_VOCABULARY, may_lack=True), *outputs]
    with failing_as(RedraftError, f"write {url}"):
        locate(url).publish(write_cache(parts, list(range(1, LONGEST_CONTEXT + 1)))[0])


def _read(url: str, vocabulary: int, *, may_lack: bool = False) -> Passages:
    file = locate(url)
    with failing_as(JobError, f"read {url}"):
        data = b"" if may_lack and not file.fs.exists(file.path) else file.read()
    try:
        return read_cache(data, vocabulary)
    except ValueError as error:
        raise JobError(f"{url} is not a llama.cpp n-gram cache for this model: {error}.") from error
