"""A file of named int32 arrays that can be mapped in place: a mark, the length of a JSON header, the header, and the
little-endian arrays, each on a cache line."""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

FORMAT = 1
_MARK = b"redraft n-grams\n"
_LINE = 64


def encode(arrays: Mapping[str, np.ndarray], **facts: Any) -> bytearray:
    shapes = {name: array.shape for name, array in arrays.items()}
    header = json.dumps({"format": FORMAT, **facts, "arrays": shapes}).encode()
    start = _MARK + len(header).to_bytes(4, "little") + header
    data = bytearray(_on_line(len(start)) + sum(_on_line(array.nbytes) for array in arrays.values()))
    data[: len(start)] = start
    for target, array in zip(decode(data)[1].values(), arrays.values(), strict=True):
        target[...] = array.view(np.int32)
    return data


def decode(data: Any) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The header, and views of `data`. Raises ValueError."""
    at = len(_MARK) + 4
    if data[: len(_MARK)] != _MARK:
        raise ValueError("it is not a Redraft cache file")
    length = int.from_bytes(data[at - 4 : at], "little")
    header = json.loads(data[at : at + length])
    if header["format"] != FORMAT:
        raise ValueError(f"it has format {header['format']}, and this Redraft reads format {FORMAT}; upgrade Redraft")
    arrays, at = {}, _on_line(at + length)
    for name, shape in header["arrays"].items():
        arrays[name] = np.frombuffer(data, "<i4", math.prod(shape), at).reshape(shape)
        at += _on_line(arrays[name].nbytes)
    return header, arrays


def _on_line(size: int) -> int:
    return size + -size % _LINE
