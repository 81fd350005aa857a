"""Decompresses a file by its first bytes. Its name can't be trusted: a browser may unpack a download and keep it."""

import bz2
import gzip
import io
import lzma
import sys
from collections.abc import Callable
from typing import Any

import pyarrow as pa

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_BUFFER_BYTES = 1 << 16
# zstd and lz4 share these frames, which hold no data. pzstd starts every file with one.
_SKIPPABLE = tuple(bytes([0x50 + kind]) + b"\x2a\x4d\x18" for kind in range(16))


def _open_zstd(stream: Any) -> Any:
    """With the window that `zstd --long=31` needs, which pyarrow can't be told to allow."""
    window = zstd.DecompressionParameter.window_log_max
    return zstd.ZstdFile(stream, options={window: window.bounds()[1]})


_DECOMPRESSORS: dict[tuple[bytes, ...], Callable[[Any], Any]] = {
    (b"\x1f\x8b",): gzip.open,
    tuple(b"BZh%d%s" % (level, start) for level in range(1, 10) for start in (b"1AY&SY", b"\x17rE8P")): bz2.open,
    (b"\xfd7zXZ\x00",): lzma.open,
    (b"\x28\xb5\x2f\xfd",): _open_zstd,
    (b"\x04\x22\x4d\x18",): lambda stream: pa.CompressedInputStream(stream, "lz4"),
}


def decompressed(raw: Any) -> io.BufferedReader:
    stream = io.BufferedReader(raw, _BUFFER_BYTES)
    while stream.peek().startswith(_SKIPPABLE):
        stream.read(int.from_bytes(stream.read(8)[4:], "little"))
    start = stream.peek()
    for magics, decompress in _DECOMPRESSORS.items():
        if start.startswith(magics):
            return io.BufferedReader(decompress(stream), _BUFFER_BYTES)
    return stream
