"""Results: finished greedy generations, kept under a digest of all that decided their text.

A record is a header, the tokens, the text and the reasoning, padded to whole words of four bytes. A file holds records
end to end, and a sorted table of their digests' first halves. It is searched where it lies, without being loaded.
"""

import hashlib
import json
import struct
import zlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np

from ..ngram import arrays
from ..requests import FinishReason, Generation, Request

_TEXT_VERSION = 1  # raise it when a release writes other text for the same request
_WORD = 4
# The checksum of the rest, the digest, the finish reason, the bytes of a token, the seconds that it took, the number of
# tokens, and the bytes of the text and of the reasoning, or -1 for none.
_HEADER = struct.Struct("<I16sHHfiii")
_INDEX_BYTES = 16  # for each record
_DECIDING = ("model.", "backend.", "sampling.", "prompt.prefill", "prompt.thinking", "prompt.template_kwargs")
_NOT_DECIDING = ("sampling.seed", "sampling.n", "sampling.max_new_tokens")  # a request has its own limit


def salt_of(decisive: Mapping[str, Any], *, bias: float, url: str | None) -> bytes:
    """A digest of all besides the request that decides a greedy text. `url` is an endpoint's."""
    deciding = {
        key: value
        for key, value in sorted(decisive.items())
        if key.startswith(_DECIDING) and key not in _NOT_DECIDING and value is not None
    }
    return hashlib.blake2b(json.dumps([_TEXT_VERSION, deciding, float(bias), url]).encode()).digest()


def digest_of(request: Request, salt: bytes) -> bytes:
    """This is a stored format: with another value, no earlier result would be found."""
    source = None if request.source is None else len(request.source)
    outline = json.dumps([request.max_new_tokens, len(request.prompt), source, request.messages])
    digest = hashlib.blake2b(outline.encode(), digest_size=16, key=salt)
    for tokens in request.prompt, request.source:
        if tokens is not None:
            digest.update(tokens.astype("<i4").tobytes())
    return digest.digest()


def encode_record(digest: bytes, generation: Generation) -> bytes:
    tokens = generation.tokens.astype("<u2" if generation.tokens.max(initial=0) < 2**16 else "<u4")
    texts = [text and text.encode(errors="surrogatepass") for text in (generation.text, generation.reasoning)]
    sizes = [-1 if text is None else len(text) for text in texts]
    seconds = sum(generation.seconds_by_phase.values())
    header = _HEADER.pack(0, digest, generation.finish_reason, tokens.itemsize, seconds, len(tokens), *sizes)
    body = b"".join([header[_WORD:], tokens.tobytes(), *(text or b"" for text in texts)])
    body += bytes(-len(body) % _WORD)
    return zlib.crc32(body).to_bytes(_WORD, "little") + body


def decode_record(record: bytes, request_id: int) -> Generation:
    """Raises ValueError if it is damaged."""
    if len(record) < _HEADER.size or _HEADER.unpack_from(record)[0] != zlib.crc32(record[_WORD:]):
        raise ValueError("a result's checksum is wrong")
    _, _, reason, token_bytes, seconds, count, *sizes = _HEADER.unpack_from(record)
    tokens = np.frombuffer(record, f"<u{token_bytes}", count, _HEADER.size).astype(np.int32)
    at = _HEADER.size + token_bytes * count
    texts = []
    for size in sizes:
        texts.append(None if size < 0 else record[at : at + size].decode(errors="surrogatepass"))
        at += max(0, size)
    text, reasoning = texts
    return reused(Generation(request_id, tokens, FinishReason(reason), text, reasoning=reasoning), request_id, seconds)


def reused(generation: Generation, request_id: int, seconds: float) -> Generation:
    """The same result for another request, at no cost. `seconds` is what it took to compute."""
    return Generation(
        request_id,
        generation.tokens,
        generation.finish_reason,
        generation.text,
        generation.error,
        generation.reasoning,
        prefill_tokens=0,
        is_reused=True,
        saved_seconds={"reuse": seconds},
    )


def digest_in(record: bytes) -> bytes:
    return record[_WORD : _WORD + 16]


class Results(NamedTuple):
    """Many records, end to end."""

    words: np.ndarray  # int32
    sizes: np.ndarray  # [records] in words

    @classmethod
    def of(cls, records: Sequence[bytes]) -> Self:
        sizes = np.array([len(record) // _WORD for record in records], np.int32)
        return cls(np.frombuffer(b"".join(records), "<i4"), sizes)

    @classmethod
    def join(cls, parts: Sequence["Results"]) -> Self:
        return cls(*map(np.concatenate, zip(cls.of([]), *parts, strict=True)))

    @property
    def starts(self) -> np.ndarray:
        """[records + 1] indices into words."""
        return np.concatenate([[0], np.cumsum(self.sizes, dtype=np.int64)])

    @property
    def stored_bytes(self) -> np.ndarray:
        """What each record takes in a file."""
        return _WORD * (self.sizes + 1.0) + _INDEX_BYTES

    def cut(self, first: int, end: int) -> "Results":
        """The records from `first` to `end`, as views."""
        start = int(self.sizes[:first].sum(dtype=np.int64))
        size = int(self.sizes[first:end].sum(dtype=np.int64))
        return Results(self.words[start : start + size], self.sizes[first:end])

    def records(self) -> Iterator[bytes]:
        return (self.words[start:end].tobytes() for start, end in pairwise(self.starts.tolist()))

    def to_bytes(self) -> bytearray:
        starts = self.starts[:-1]
        heads = np.stack([self.words[starts + 1], self.words[starts + 2]], 1).view("<u8")[:, 0]
        order = np.argsort(heads, kind="stable")
        index = {"heads": heads[order].view("<i4"), "starts": starts[order].astype("<i8").view("<i4")}
        return arrays.encode({**self._asdict(), **index}, kind="results")


NO_RESULTS = Results.of([])


class ResultFile:
    """Views of what `Results.to_bytes` wrote."""

    def __init__(self, data: Any) -> None:
        """Raises ValueError."""
        try:
            _, parts = arrays.decode(data)
            self.results = Results(parts["words"], parts["sizes"])
            self._heads = parts["heads"].view("<u8")
            self._starts = parts["starts"].view("<i8")
        except (KeyError, TypeError) as error:
            raise ValueError("its header is damaged") from error

    def find(self, digest: bytes) -> bytes | None:
        """The record with this digest. Only `decode_record` checks that it is whole."""
        head = np.frombuffer(digest, "<u8")[0]
        at = int(self._heads.searchsorted(head))
        while at < len(self._heads) and self._heads[at] == head:
            words = self.results.words[self._starts[at] :]
            header = words[: _HEADER.size // _WORD].tobytes()
            if len(header) == _HEADER.size and digest_in(header) == digest:
                _, _, _, token_bytes, _, count, *sizes = _HEADER.unpack(header)
                size = _HEADER.size + token_bytes * count + sum(max(0, own) for own in sizes)
                return words[: max(0, -(-size // _WORD))].tobytes()
            at += 1
        return None


def read_shard(data: bytes) -> Results:
    """The results that a worker has stored for a shard. Raises ValueError if any is damaged."""
    results = ResultFile(data).results
    if int(results.sizes.sum()) != len(results.words):
        raise ValueError("it is damaged")
    for record in results.records():
        decode_record(record, 0)
    return results
