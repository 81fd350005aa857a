"""Finding and tokenizing the plain text files of `redraft cache build --corpus`."""

import codecs
import hashlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from ...checkpoints.resolve import PinnedModel
from ...errors import JobError, listing, wrap_errors
from ...ngram.passages import BORDER, Passages
from ...storage.files import locate, map_in_threads
from ...storage.listing import Listed, list_files
from .runs import cached_tokenizer

log = logging.getLogger(__name__)

_TASK_BYTES = 4 << 20
_PASSAGE_CHARACTERS = 1 << 16  # a passage is the unit of eviction


@dataclass(frozen=True)
class CorpusFile:
    id: str  # a hash of the content
    url: str
    encoding: str
    ranges: tuple[tuple[int, int], ...]  # of bytes, one for each task


def find_corpus(paths: Sequence[str]) -> list[CorpusFile]:
    """Of files with the same content, only the first is returned."""
    files: dict[str, CorpusFile] = {}
    for path in paths:
        with wrap_errors(JobError, f"read the corpus {path}"):
            try:
                listed = sorted(list_files(path, lambda name: True), key=lambda file: file.name)
            except FileNotFoundError:
                raise JobError(f"The corpus {path} doesn't exist, and matches no file.") from None
            found = list(map_in_threads(_inspect, listed, at_once=8))
        unusable = listing((file.name for file, text in zip(listed, found, strict=True) if text is None), 5)
        usable = [file for file in found if file]
        if not usable:
            instead = f" (it has {unusable})" if unusable else ""
            raise JobError(
                f"--corpus takes plain text in UTF-8, and {path} has none{instead}. For a run's output, use --from."
            )
        if unusable:
            log.warning(f"Left out files of the corpus that are empty or not plain text in UTF-8: {unusable}.")
        for file in usable:
            files.setdefault(file.id, file)
    return list(files.values())


def _inspect(file: Listed) -> CorpusFile | None:
    """Hash a file, and split it at line ends into ranges for tasks. Returns None if it is empty or isn't text."""
    digest = hashlib.sha256()
    offsets = [0]
    with file.location.fs.open(file.location.path, "rb") as stream:
        is_utf16 = stream.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        encoding = "utf-16" if is_utf16 else "utf-8-sig"
        chunk_bytes = -1 if is_utf16 else _TASK_BYTES  # UTF-16 can be decoded only from its start
        stream.seek(0)
        while data := stream.read(chunk_bytes) + stream.readline():
            try:
                if "\0" in data.decode(encoding):
                    return None
            except UnicodeError:
                return None
            digest.update(data)
            offsets.append(offsets[-1] + len(data))
    ranges = tuple(pairwise(offsets))
    return CorpusFile(digest.hexdigest()[:32], file.location.url, encoding, ranges) if ranges else None


def tokenize_range(file: CorpusFile, start: int, stop: int, model: PinnedModel) -> Passages:
    text = locate(file.url).read_range(start, stop).decode(file.encoding, errors="replace").replace("\r\n", "\n")
    tokenizer = cached_tokenizer(model).backend_tokenizer
    encodings = tokenizer.encode_batch_fast(list(_split_passages(text)), add_special_tokens=False)
    return Passages.of([(np.array([BORDER, *encoding.ids], np.int32), 1) for encoding in encodings])


def _split_passages(text: str) -> Iterator[str]:
    """A passage ends at the first line break past the usual length, or at twice that length."""
    start = 0
    while start < len(text):
        limit = start + 2 * _PASSAGE_CHARACTERS
        line_break = text.find("\n", start + _PASSAGE_CHARACTERS, limit)
        stop = line_break + 1 if line_break >= 0 else limit
        yield text[start:stop]
        start = stop
