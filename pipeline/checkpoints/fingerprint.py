"""Telling one version of a model's files from another, wherever they lie, without reading all of their weights.

Runs and heads store a fingerprint, so it is a format: a change to what is hashed needs a new prefix.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import chain, combinations, islice
from typing import NamedTuple

from ..storage.files import Location, map_in_threads, stamp_of

_WEIGHTS = (".safetensors", ".bin")
_MODEL_FILES = (*_WEIGHTS, ".json", ".jinja", ".model", ".txt", ".py")
_TRAINER_STATE = re.compile(r"(training_args|optimizer|scheduler|scaler|rng_state|random_states)([-_.].*)?")
_CONFIG_OR_TOKENIZER = re.compile(
    r"(config|generation_config|adapter_config|params|special_tokens_map|added_tokens|tekken|.*\.index)\.json"
    r"|(tokenizer|vocab|merges|chat_template).*|.*\.model"
)

_PREFIX = "files2-"
_WHOLE_BYTES = 64 << 20
_SAMPLE_BYTES = 4 << 10
_FEWEST_SAMPLES = 64
_LONGEST_GAP = 32 << 20  # between two samples; 140 GB then take about 5,000 small reads

_OLD_PREFIX = "files-"
_OLD_SAMPLE_BYTES = 1 << 20
_MOST_GUESSES = 64


class ModelFile(NamedTuple):
    name: str
    size: int
    stamp: str

    @property
    def has_weights(self) -> bool:
        return self.name.endswith(_WEIGHTS)


def list_model_files(folder: Location) -> list[ModelFile]:
    """All that a model might load, in name order."""
    entries = folder.fs.ls(folder.path, detail=True)
    return sorted(
        ModelFile(entry["name"].rpartition("/")[2], entry["size"], stamp_of(entry))
        for entry in entries
        if entry["name"].endswith(_MODEL_FILES) and entry["type"] != "directory"
    )


def decisive_files(folder: Location, files: Sequence[ModelFile]) -> tuple[ModelFile, ...]:
    """Those that decide what the model writes, as opposed to a trainer's state, results and notes."""
    configs = (file.name for file in files if file.name in ("config.json", "tokenizer_config.json"))
    has_own_code = any(b'"auto_map"' in folder.join(name).read() for name in configs)

    def is_decisive(file: ModelFile) -> bool:
        if file.has_weights:
            return not _TRAINER_STATE.fullmatch(file.name)
        if file.name.endswith(".py"):
            return has_own_code
        return bool(_CONFIG_OR_TOKENIZER.fullmatch(file.name))

    return tuple(filter(is_decisive, files))


def fingerprint_folder(folder: Location, files: Sequence[ModelFile]) -> str:
    return fingerprint_files({file.name: (folder.join(file.name), file.size) for file in files})


def fingerprint_files(files: Mapping[str, tuple[Location, int]]) -> str:
    """`files` has each one's place and size, by name."""
    digest = hashlib.sha256()
    for name, (file, size) in sorted(files.items()):
        digest.update(f"{name}:{size}".encode())
        for sample in _samples(file, size):
            digest.update(sample)
    return _PREFIX + digest.hexdigest()[:32]


def _samples(file: Location, size: int) -> Iterator[bytes]:
    """All of a small file. Of a large one, evenly spaced samples, and the middle of each tensor, however small."""
    if size <= _WHOLE_BYTES:
        yield file.read()
        return
    gaps = max(_FEWEST_SAMPLES, size // _LONGEST_GAP + 1)
    starts = [(size - _SAMPLE_BYTES) * at // gaps for at in range(gaps + 1)]
    ranges = [(start, start + _SAMPLE_BYTES) for start in starts]
    if file.path.endswith(".safetensors"):
        ranges += _tensor_ranges(file, size)
    yield from map_in_threads(lambda bounds: file.read_range(*bounds), ranges)


def _tensor_ranges(file: Location, size: int) -> list[tuple[int, int]]:
    """The header, and a sample of each tensor. The safetensors library shows no offsets, and opens only local files."""
    data_start = 8 + int.from_bytes(file.read_range(0, 8), "little")
    if data_start > _WHOLE_BYTES:
        return []
    ranges = [(0, data_start)]
    try:
        header = json.loads(file.read_range(8, data_start))
        for start, stop in sorted(entry["data_offsets"] for name, entry in header.items() if name != "__metadata__"):
            first = max(start, (start + stop - _SAMPLE_BYTES) // 2)
            ranges.append((data_start + first, data_start + min(stop, first + _SAMPLE_BYTES)))
    except (ValueError, KeyError, TypeError, AttributeError):  # loading the weights explains a damaged file
        return []
    return [(start, stop) for start, stop in ranges if start < stop <= size]


def is_old_fingerprint(revision: str) -> bool:
    return revision.startswith(_OLD_PREFIX)


@cache
def had_old_fingerprint(folder: Location, decisive: tuple[ModelFile, ...], revision: str) -> bool:
    """Whether an earlier release gave this folder the fingerprint `revision`.

    It also hashed results and notes, so this tries the folder without those that may have been added since.
    """
    files = list_model_files(folder)
    hashed = {file: f"{file.name}:{file.size}".encode() + _old_samples(folder, file) for file in files}
    others = [file for file in files if file not in decisive]
    some = (added for count in range(1, len(others)) for added in combinations(others, count))
    for added in islice(chain([(), others], some), _MOST_GUESSES):
        digest = hashlib.sha256(b"".join(hashed[file] for file in files if file not in added))
        if _OLD_PREFIX + digest.hexdigest()[:32] == revision:
            return True
    return False


def _old_samples(folder: Location, file: ModelFile) -> bytes:
    last = max(0, file.size - _OLD_SAMPLE_BYTES)
    starts = sorted({0, last // 2, last}) if file.size else []
    read_range = folder.join(file.name).read_range
    return b"".join(read_range(start, min(file.size, start + _OLD_SAMPLE_BYTES)) for start in starts)


def copy_name(fingerprint: str, stamps: Sequence[str]) -> str:
    """For a machine's copy of remote weights. The stamps show any write that the fingerprint's samples miss."""
    return f"{fingerprint}-{hashlib.sha256(repr(list(stamps)).encode()).hexdigest()[:16]}"
