"""The file format of segments and shards: named int32 arrays that can be memory-mapped.

A file holds magic bytes, the length of a JSON header, the header, and the little-endian arrays. Each array starts on
a cache line.
"""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

FORMAT = 1
_MAGIC = b"redraft n-grams\n"
_CACHE_LINE = 64


def encode(arrays: Mapping[str, np.ndarray], **metadata: Any) -> bytearray:
    shapes = {name: array.shape for name, array in arrays.items()}
    header = json.dumps({"format": FORMAT, **metadata, "arrays": shapes}).encode()
    start = _MAGIC + len(header).to_bytes(4, "little") + header
    data = bytearray(_aligned(len(start)) + sum(_aligned(array.nbytes) for array in arrays.values()))
    data[: len(start)] = start
    _, views = decode(data)
    for target, array in zip(views.values(), arrays.values(), strict=True):
        target[...] = array.view(np.int32)
    return data


def decode(data: Any) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The header, and views of `data`. Raises ValueError."""
    at = len(_MAGIC) + 4
    if data[: len(_MAGIC)] != _MAGIC:
        raise ValueError("it is not a Redraft cache file")
    length = int.from_bytes(data[at - 4 : at], "little")
    header = json.loads(data[at : at + length])
    if header["format"] != FORMAT:
        raise ValueError(f"it has format {header['format']}, and this Redraft reads format {FORMAT}; upgrade Redraft")
    arrays = {}
    at = _aligned(at + length)
    for name, shape in header["arrays"].items():
        arrays[name] = np.frombuffer(data, "<i4", math.prod(shape), at).reshape(shape)
        at += _aligned(arrays[name].nbytes)
    return header, arrays


def _aligned(size: int) -> int:
    return size + -size % _CACHE_LINE
