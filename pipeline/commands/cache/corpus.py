"""Plain text files as material for a cache."""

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
from .manage import tokenizer_of

log = logging.getLogger(__name__)

_TASK_BYTES = 4 << 20
_PASSAGE_CHARACTERS = 1 << 16  # what is evicted together


@dataclass(frozen=True)
class CorpusFile:
    id: str
    url: str
    encoding: str
    ranges: tuple[tuple[int, int], ...]  # of bytes, one for each task


def find_corpus(paths: Sequence[str]) -> list[CorpusFile]:
    """Each text once, however many files hold it."""
    files: dict[str, CorpusFile] = {}
    for path in paths:
        with wrap_errors(JobError, f"read the corpus {path}"):
            try:
                listed = sorted(list_files(path), key=lambda file: file.name)
            except FileNotFoundError:
                raise JobError(f"The corpus {path} doesn't exist, and matches no file.") from None
            found = list(map_in_threads(_inspect, listed, at_once=8))
        others = listing((file.name for file, text in zip(listed, found, strict=True) if text is None), 5)
        if not any(found):
            raise JobError(
                f"--corpus takes plain text in UTF-8, and {path} has none{f' (it has {others})' if others else ''}. "
                "For a run's output, use --from."
            )
        if others:
            log.warning(f"Left out files of the corpus that are empty or not plain text in UTF-8: {others}.")
        for file in filter(None, found):
            files.setdefault(file.id, file)
    return list(files.values())


def _inspect(file: Listed) -> CorpusFile | None:
    digest, borders, encoding = hashlib.sha256(), [0], "utf-8-sig"
    with file.location.fs.open(file.location.path, "rb") as stream:
        if stream.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
            encoding = "utf-16"
        stream.seek(0)
        while data := stream.read(-1 if encoding == "utf-16" else _TASK_BYTES) + stream.readline():
            try:
                if "\0" in data.decode(encoding):
                    return None
            except UnicodeError:
                return None
            digest.update(data)
            borders.append(borders[-1] + len(data))
    ranges = tuple(pairwise(borders))
    return CorpusFile(digest.hexdigest()[:32], file.location.url, encoding, ranges) if ranges else None


def tokenize_range(file: CorpusFile, start: int, stop: int, model: PinnedModel) -> Passages:
    text = locate(file.url).read_range(start, stop).decode(file.encoding, errors="replace").replace("\r\n", "\n")
    encodings = tokenizer_of(model).backend_tokenizer.encode_batch_fast(list(_pieces(text)), add_special_tokens=False)
    return Passages.of([(np.array([BORDER, *encoding.ids], np.int32), 1) for encoding in encodings])


def _pieces(text: str) -> Iterator[str]:
    start = 0
    while start < len(text):
        most = start + 2 * _PASSAGE_CHARACTERS
        stop = text.find("\n", start + _PASSAGE_CHARACTERS, most) + 1 or most
        yield text[start:stop]
        start = stop
