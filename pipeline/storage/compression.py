"""Decompresses a file by its first bytes. Its name can't be trusted: a browser may unpack a download and keep it."""

import bz2
import gzip
import io
import lzma
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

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


class Codec(NamedTuple):
    magics: tuple[bytes, ...]
    open: Callable[[Any], Any]
    compress: Callable[[bytes], bytes]


_BZIP2_MAGICS = tuple(b"BZh%d%s" % (level, start) for level in range(1, 10) for start in (b"1AY&SY", b"\x17rE8P"))
_CODECS = (
    Codec((b"\x1f\x8b",), gzip.open, partial(gzip.compress, mtime=0)),
    Codec(_BZIP2_MAGICS, bz2.open, bz2.compress),
    Codec((b"\xfd7zXZ\x00",), lzma.open, lzma.compress),
    Codec((b"\x28\xb5\x2f\xfd",), _open_zstd, zstd.compress),
    Codec(
        (b"\x04\x22\x4d\x18",),
        partial(pa.CompressedInputStream, compression="lz4"),
        partial(pa.compress, codec="lz4", asbytes=True),
    ),
)


def decompressed(raw: Any) -> tuple[io.BufferedReader, Codec | None]:
    """And the codec, if it was compressed."""
    stream = io.BufferedReader(raw, _BUFFER_BYTES)
    while stream.peek().startswith(_SKIPPABLE):
        stream.read(int.from_bytes(stream.read(8)[4:], "little"))
    start = stream.peek()
    for codec in _CODECS:
        if start.startswith(codec.magics):
            return io.BufferedReader(codec.open(stream), _BUFFER_BYTES), codec
    return stream, None
