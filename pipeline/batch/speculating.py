"""What a job's strategies need from storage: their models, and llama.cpp's cache files."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..config.job import Job
from ..config.sections import Cache, Model
from ..config.speculation import Speculation
from ..config.strategies import REGISTRY
from ..errors import JobError, RedraftError
from ..storage.files import failing_as, locate
from .checkpoint import Pinned, is_folder, localise, pin

if TYPE_CHECKING:
    from ..engine.speculator import Caches
    from ..ngram.passages import Passages
    from ..ngram.segment import Segment

log = logging.getLogger(__name__)

_ANY_VOCABULARY = 2**21 - 4  # as many ids as an index can sort
_MODEL_KEYS = [registered.needs for registered in REGISTRY.values() if registered.needs]


@dataclass(frozen=True)
class Assistants:
    """The models that draft, by name. They decide no text, so a run doesn't store them."""

    pins: Mapping[str, Pinned]

    @property
    def weight_bytes_hint(self) -> int:
        return sum(pinned.weight_bytes_hint for pinned in self.pins.values())

    def localised(self, speculation: Speculation) -> Speculation:
        """With the names by which they load on this machine."""
        entries = []
        for entry in speculation.chain():
            named = {key: name for key in _MODEL_KEYS if (name := getattr(entry, key)) in self.pins and is_folder(name)}
            paths = {key: localise(Model(name=name), self.pins[name].revision).name for key, name in named.items()}
            entries.append(entry.model_copy(update=paths))
        return speculation.model_copy(update={"strategies": tuple(entries)}) if entries else speculation


def find_assistants(job: Job, speculations: Sequence[Speculation]) -> Assistants:
    """Refuses a model or a static cache file that isn't there."""
    if url := job.cache.lookup_static:
        with failing_as(JobError, f"read the static lookup cache {url}"):
            locate(url).read_range(0, 1)
    names = {part.model for speculation in speculations for part in speculation.parts() if part.model}
    return Assistants({name: pin(Model(name=name), None) for name in sorted(names)})


def with_lookup_files(settings: Cache, static: Sequence["Segment"], model: Model) -> "Caches":
    from ..engine.speculator import Caches  # these import torch and numba
    from ..model.tokenizer import load_tokenizer
    from ..ngram.segment import Segment, encode_segment

    if not settings.lookup_static and not settings.lookup_dynamic:
        return Caches(static)
    vocabulary = len(load_tokenizer(model))
    if settings.lookup_static:
        static = [*static, Segment.decode(encode_segment("", _read(settings.lookup_static, vocabulary)))]
    return Caches(
        static, [_read(settings.lookup_dynamic, vocabulary, may_lack=True)] if settings.lookup_dynamic else []
    )


def add_to_lookup_file(url: str, outputs: Sequence["Passages"]) -> None:
    from ..ngram.llamacpp import LONGEST_CONTEXT, write_cache

    parts = [_read(url, _ANY_VOCABULARY, may_lack=True), *outputs]
    with failing_as(RedraftError, f"write {url}"):
        locate(url).publish(write_cache(parts, list(range(1, LONGEST_CONTEXT + 1)))[0])


def _read(url: str, vocabulary: int, *, may_lack: bool = False) -> "Passages":
    from ..ngram.llamacpp import read_cache

    file = locate(url)
    with failing_as(JobError, f"read {url}"):
        data = b"" if may_lack and not file.fs.exists(file.path) else file.read()
    try:
        return read_cache(data, vocabulary)
    except ValueError as error:
        raise JobError(f"{url} is not a llama.cpp n-gram cache for this model: {error}.") from error
