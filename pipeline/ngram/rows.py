"""Finished rows as passages.

A few rows of each run are held out: stored with their whole prompt and never indexed, so that any two versions of a
cache can be compared on rows that neither has seen.
"""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from . import arrays
from .passages import BORDER, START, Passages, frame

_HELD_OUT_SHARE = 16  # one row in about so many, at most
_MOST_HELD_OUT = 32  # for all the shards that join a cache together


class KnownRow(NamedTuple):
    prompt: np.ndarray  # empty where it isn't known
    source_start: int
    output: np.ndarray


def shard_passages(rows: Sequence[KnownRow]) -> Passages:
    """With candidates for holding out at the end; `join_shards` decides on them."""
    drawn = [at for at, row in enumerate(rows) if zlib.crc32(row.prompt.tobytes()) % _HELD_OUT_SHARE == 1]
    held = set(drawn[:_MOST_HELD_OUT])  # by its prompt, so that the size of shards doesn't matter
    others = [row for at, row in enumerate(rows) if at not in held]
    return Passages.join([_indexed(others), *(_held_out(rows[at]) for at in sorted(held))])


def join_shards(shards: Sequence[Passages], most_held_out: int = _MOST_HELD_OUT) -> Passages:
    """Holds out an even choice of the shards' candidates, and indexes the rest."""
    total = sum(int((shard.counts < 0).sum()) for shard in shards)
    parts, seen, most = [], 0, min(most_held_out, total)
    for shard in shards:
        candidates = held_out_rows(shard)
        parts.append(shard.cut(0, len(shard.sizes) - len(candidates)))
        for row in candidates:
            is_held = (seen + 1) * most // total > seen * most // total
            parts.append(_held_out(row) if is_held else _indexed([row]))
            seen += 1
    return Passages.join(parts)


def held_out_rows(passages: Passages) -> list[KnownRow]:
    rows, starts = [], passages.starts
    for at in np.flatnonzero(passages.counts < 0):
        tokens = passages.tokens[starts[at] + 1 : starts[at + 1]]
        middle = int(np.argmax(tokens == START))
        rows.append(KnownRow(tokens[:middle], -1 - int(passages.counts[at]), tokens[middle + 1 :]))
    return rows


def encode_shard(passages: Passages, run_id: str) -> bytearray:
    return arrays.encode(passages._asdict(), run_id=run_id, crc32=_checksum(passages))


def decode_shard(data: bytes, run_id: str) -> Passages:
    """Raises ValueError."""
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
