"""Reads UTF-8 text in blocks of whole lines for pyarrow, or record by record, and knows each line's number."""

import re
from collections.abc import Callable
from typing import Self

import numpy as np

from .formats import Malformed

BLOCK_BYTES = 1 << 20
_SLICE_BYTES = 1 << 16  # masks this small stay in the processor's cache
_WITHIN_LINE = re.compile(rb"[^\r\n]*")


class RecordTooLong(Exception):
    """The record has passed the limit, and the rest of it is unread."""


class LineReader:
    """Iterates over the lines of one record after another. It holds the current record, so that it can go back."""

    def __init__(self, read: Callable[[int], bytes], most_bytes: int) -> None:
        self._read = read
        self._most_bytes = most_bytes  # of a record
        self._buffer = bytearray()  # from the record's start
        self._start = 0  # of the record in the text
        self._size = 0  # of what has been read of the record
        self.first = 1  # the number of the record's first line
        self.number = 0  # of the last line read
        self.undecodable: int | None = None  # the number of a line of the record that isn't UTF-8

    @property
    def position(self) -> int:
        return self._start + self._size

    def start_record(self) -> None:
        del self._buffer[: self._size]
        self._start += self._size
        self.first = self.number + 1
        self.rewind()

    def rewind(self) -> None:
        """Go back to the start of the record."""
        self._size = 0
        self.number = self.first - 1
        self.undecodable = None

    def record(self) -> bytearray:
        """What has been read of it."""
        return self._buffer[: self._size]

    def is_at_end(self) -> bool:
        return self._size == len(self._buffer) and not self._fill()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        end = self._line_end()
        if end == self._size:
            raise StopIteration
        if end > self._most_bytes:
            raise RecordTooLong
        line = self._buffer[self._size : end]
        self._size = end
        self.number += 1
        try:
            return line.decode()
        except UnicodeDecodeError:
            self.undecodable = self.undecodable or self.number
            return line.decode(errors="replace")

    def skip_record(self, *, quoting: bool) -> None:
        """Pass over an overlong record, in pieces. With `quoting`, a line break within quotes doesn't end it."""
        self.rewind()
        quotes = 0
        while end := self._line_end():
            quotes += self._buffer.count(b'"', 0, end) if quoting else 0
            ends_line = self._buffer[end - 1] in b"\r\n"
            del self._buffer[:end]
            self._start += end
            if ends_line or self.is_at_end():
                self.number += 1
                if quotes % 2 == 0:
                    return
        raise Malformed(f"a quote opens on line {self.first} and never closes. Close it")

    def peek_block(self, size: int) -> bytearray:
        """Start a record, and show the whole lines within its first `size` bytes."""
        self.start_record()
        while len(self._buffer) <= size:
            if not self._fill():
                return self._buffer[:]
        end = self._buffer.rfind(b"\n", 0, size) + 1
        end = max(end, self._buffer.rfind(b"\r", end, size - 1) + 1)  # a last \r might be half of \r\n
        return self._buffer[:end]

    def skip_block(self, block: bytearray) -> None:
        """Pass over what `peek_block` has shown, or its first lines."""
        self._size = len(block)
        self.number += _count_lines(block)

    def _line_end(self) -> int:
        """Where the next line ends, or some place past the limit."""
        end = self._size
        while True:
            within = _WITHIN_LINE.match(self._buffer, end)
            assert within
            end = within.end()
            if end == len(self._buffer) and end > self._most_bytes:
                return end
            if end + 1 < len(self._buffer) or not self._fill():
                return min(len(self._buffer), end + (2 if self._buffer.startswith(b"\r\n", end) else 1))

    def _fill(self) -> bool:
        data = self._read(BLOCK_BYTES)
        self._buffer += data
        return bool(data)


def _count_lines(block: bytearray) -> int:
    """Each line but the last ends before the last byte, in a line feed or in a carriage return without one."""
    has_returns = b"\r" in block
    lines = 1
    for start in range(0, len(block), _SLICE_BYTES):
        codes = np.frombuffer(block, np.uint8)[start : start + _SLICE_BYTES + 1]
        is_feed = codes == ord("\n")
        lines += int(np.count_nonzero(is_feed[:-1]))
        if has_returns:
            lines += int(np.count_nonzero((codes[:-1] == ord("\r")) & ~is_feed[1:]))
    return lines
