"""Passages: finished outputs, in the form that the dynamic and static levels hold and that shards store.

A passage is BORDER, the source's first tokens in reverse, START, and then the output. An output's first tokens are
thus looked up by how its source begins, which finds the earlier rewrite of a similar document.

A few rows of each run are held out. They are stored with their whole prompt and never indexed, so that any two
versions of a cache can be compared on rows that neither has seen.
"""

import zlib
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from ..compiling import hot
from . import arrays

# Markers, which are negative so that they equal no token.
BORDER = -1  # begins a passage
START = -2  # begins its output
NOTHING = -3  # pads a pattern, and matches nothing

DEPTH = 16  # tokens that a lookup compares
_SOURCE_TOKENS = 6  # that a passage keeps of its source

_HELD_OUT_SHARE = 16  # one row in about so many, at most
_MOST_HELD_OUT = 32  # for all the shards that join a cache together


class Passages(NamedTuple):
    """Many passages, end to end. Every array is int32, and the field names are stored in files."""

    tokens: np.ndarray
    sizes: np.ndarray  # [passages]
    leads: np.ndarray  # [passages] how many of its first tokens are only context, and are never drafted
    # [passages] 0 for an output, how often it was seen for an imported n-gram, and -1 - source_start for a held-out row
    counts: np.ndarray

    @classmethod
    def of(cls, framed: Sequence[tuple[np.ndarray, int]]) -> Self:
        """Build them from the tokens and lead of each, as `frame` returns them."""
        tokens = np.concatenate([np.zeros(0, np.int32), *(tokens for tokens, _ in framed)], dtype=np.int32)
        sizes = np.array([len(tokens) for tokens, _ in framed], np.int32)
        leads = np.array([lead for _, lead in framed], np.int32)
        return cls(tokens, sizes, leads, np.zeros(len(framed), np.int32))

    @classmethod
    def join(cls, parts: Sequence["Passages"]) -> Self:
        return cls(*map(np.concatenate, zip(cls.of([]), *parts, strict=True)))

    @property
    def starts(self) -> np.ndarray:
        """[passages + 1] indices into tokens."""
        return np.concatenate([[0], np.cumsum(self.sizes, dtype=np.int64)])

    def cut(self, first: int, end: int) -> "Passages":
        """The passages from `first` to `end`, as views."""
        start = int(self.sizes[:first].sum(dtype=np.int64))
        size = int(self.sizes[first:end].sum(dtype=np.int64))
        return Passages(self.tokens[start : start + size], *(array[first:end] for array in self[1:]))


def frame(source: np.ndarray, output: np.ndarray) -> tuple[np.ndarray, int]:
    """A passage's tokens and its lead. `source` is the prompt from where the document begins."""
    head = source[:_SOURCE_TOKENS][::-1]
    return np.concatenate([[BORDER], head, [START], output], dtype=np.int32), len(head) + 2


@hot
def write_passage(target: np.ndarray, tokens: np.ndarray, source_start: int, prompt_length: int) -> int:
    """Write what `frame` gives into `target`, without allocating. Returns the lead."""
    head = min(_SOURCE_TOKENS, prompt_length - source_start)
    target[0] = BORDER
    target[head + 1] = START
    for at in range(head):
        target[head - at] = tokens[source_start + at]
    for at in range(len(tokens) - prompt_length):
        target[head + 2 + at] = tokens[prompt_length + at]
    return head + 2


@hot
def passage_size(length: int, source_start: int, prompt_length: int) -> int:
    return min(_SOURCE_TOKENS, prompt_length - source_start) + 2 + length - prompt_length


@hot
def write_pattern(pattern: np.ndarray, tokens: np.ndarray, source_start: int, prompt_length: int) -> None:
    """Fill `pattern` with the last DEPTH tokens of a running row's passage, newest first."""
    written = len(tokens) - prompt_length
    head = min(_SOURCE_TOKENS, prompt_length - source_start)
    for at in range(DEPTH):
        if at < written:
            pattern[at] = tokens[len(tokens) - 1 - at]
        elif at == written:
            pattern[at] = START
        elif at - written <= head:
            pattern[at] = tokens[source_start + at - written - 1]
        else:
            pattern[at] = NOTHING


class KnownRow(NamedTuple):
    """The tokens of a finished row."""

    prompt: np.ndarray  # empty where it isn't known
    source_start: int  # where the document begins in the prompt
    output: np.ndarray


def shard_passages(rows: Sequence[KnownRow]) -> Passages:
    """A shard's rows as passages. Candidates for holding out come last, and `join_shards` chooses among them."""
    # Rows are drawn by their prompts, so that the size of shards doesn't matter.
    drawn = [at for at, row in enumerate(rows) if zlib.crc32(row.prompt.tobytes()) % _HELD_OUT_SHARE == 1]
    held = set(drawn[:_MOST_HELD_OUT])
    others = [row for at, row in enumerate(rows) if at not in held]
    return Passages.join([_indexed(others), *(_held_out(rows[at]) for at in sorted(held))])


def join_shards(shards: Sequence[Passages], most_held_out: int = _MOST_HELD_OUT) -> Passages:
    """Hold out an evenly spaced choice of the shards' candidates, and index all other rows."""
    total = sum(int((shard.counts < 0).sum()) for shard in shards)
    parts = []
    seen = 0
    most = min(most_held_out, total)
    for shard in shards:
        candidates = held_out_rows(shard)
        parts.append(shard.cut(0, len(shard.sizes) - len(candidates)))
        for row in candidates:
            is_held = (seen + 1) * most // total > seen * most // total
            parts.append(_held_out(row) if is_held else _indexed([row]))
            seen += 1
    return Passages.join(parts)


def held_out_rows(passages: Passages) -> list[KnownRow]:
    rows = []
    starts = passages.starts
    for at in np.flatnonzero(passages.counts < 0):
        tokens = passages.tokens[starts[at] + 1 : starts[at + 1]]
        middle = int(np.argmax(tokens == START))
        source_start = -1 - int(passages.counts[at])
        rows.append(KnownRow(tokens[:middle], source_start, tokens[middle + 1 :]))
    return rows


def encode_shard(passages: Passages, run_id: str) -> bytearray:
    return arrays.encode(passages._asdict(), run_id=run_id, crc32=_checksum(passages))


def decode_shard(data: bytes, run_id: str) -> Passages:
    """Raises ValueError if the file is damaged, or belongs to another run."""
    try:
        header, parts = arrays.decode(data)
        passages = Passages(**parts)
        if header["run_id"] == run_id and header["crc32"] == _checksum(passages):
            return passages
    except (KeyError, TypeError) as error:
        raise ValueError("its header is damaged") from error
    raise ValueError("it is damaged, or another run's")


def _checksum(passages: Passages) -> list[int]:
    return [zlib.crc32(array.data) for array in passages]


def _indexed(rows: Sequence[KnownRow]) -> Passages:
    return Passages.of([frame(row.prompt[row.source_start :], row.output) for row in rows])


def _held_out(row: KnownRow) -> Passages:
    tokens = np.concatenate([[BORDER], row.prompt, [START], row.output], dtype=np.int32)
    return Passages.of([(tokens, len(tokens))])._replace(counts=np.array([-1 - row.source_start], np.int32))
