"""A segment of the static level: passages and their index, in one immutable file."""

import mmap
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from . import arrays
from .index import padded, sort_range
from .passages import DEPTH, NOTHING, Passages
from .static import KEY, STRIDE

BYTES_A_PLACE = 4 + KEY / STRIDE + KEY / STRIDE**2


@dataclass(frozen=True)
class Segment:
    tokenizer: str  # a fingerprint
    passages: Passages
    parts: dict[str, np.ndarray]

    @classmethod
    def decode(cls, data: Any) -> Self:
        """Raises ValueError. Lookups trust the content, so check the file's checksum first."""
        header, parts = arrays.decode(data)
        passages = Passages(parts["tokens"][DEPTH:-1], parts["sizes"], parts["leads"], parts["counts"])
        return cls(header["tokenizer"], passages, parts)

    @classmethod
    def map(cls, path: str | os.PathLike[str]) -> Self:
        """Processes that map one file share its memory."""
        with open(path, "rb") as file:
            return cls.decode(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def encode_segment(tokenizer: str, passages: Passages, order: np.ndarray | None = None) -> bytearray:
    """Without an `order` from `sort_range`, the places are sorted here."""
    tokens = padded(passages)
    if order is None:
        order = sort_range(tokens, passages.sizes, passages.leads, NOTHING, int(tokens.max()) + 1)
    keys = np.stack([tokens[order[::STRIDE] - back] for back in range(1, DEPTH + 1)], 1)
    parts = {**passages._asdict(), "tokens": tokens, "order": order, "keys": keys, "top_keys": keys[::STRIDE].copy()}
    return arrays.encode(parts, tokenizer=tokenizer)


def stored_bytes(passages: Passages) -> np.ndarray:
    """[passages] what each takes in a segment."""
    return 4.0 * (passages.sizes + 3) + BYTES_A_PLACE * (passages.sizes - passages.leads)


def address_table(segments: Sequence[Segment]) -> np.ndarray:
    """What `find_in_static` takes. It is valid while `segments` live."""
    names = "tokens", "order", "keys", "top_keys"
    rows = [[*(part.parts[name].ctypes.data for name in names), len(part.parts["order"])] for part in segments]
    return np.array(rows, np.int64).reshape(-1, len(names) + 1)
