"""A text file's lines, in bounded memory however long they are."""

from typing import Self, TextIO

from ..config.cells import MOST_ROW_BYTES
from .formats import Malformed

_SKIP_CHARACTERS = 1 << 20


class Overlong(Exception):
    """The record has passed the limit, and the rest of it is unread."""


class Lines:
    """Counts what one record takes, which may be several lines. `text` must escape the bytes that it can't decode."""

    def __init__(self, text: TextIO) -> None:
        self._text = text
        self.number = 0  # of the last line read
        self.start_record()

    def start_record(self) -> None:
        self.first = self.number + 1
        self.size, self._quotes, self._ended = 0, 0, True

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        line = self._read(MOST_ROW_BYTES - self.size + 1)
        if not line:
            raise StopIteration
        self.size += len(line)
        if self.size > MOST_ROW_BYTES:
            raise Overlong
        if not is_sound(line) or (self.number == 1 and "\0" in line):
            raise Malformed(
                f"line {self.number} is not {self._text.encoding.removesuffix('-sig')} text. "
                "Save the file as UTF-8, or name its encoding in input.encoding, such as cp1252"
            )
        return line

    def skip_record(self, *, quoting: bool) -> None:
        """Pass over the rest of an overlong record. With `quoting`, a line break within quotes doesn't end it."""
        while not self._ended or (quoting and self._quotes % 2):
            if not self._read(_SKIP_CHARACTERS):
                if quoting and self._quotes % 2:
                    raise Malformed(f"a quote opens on line {self.first} and never closes. Close it")
                return

    def _read(self, most: int) -> str:
        line = self._text.readline(most)
        self.number += bool(line) and self._ended
        self._quotes += line.count('"')
        self._ended = line.endswith(("\n", "\r"))
        return line


def is_sound(text: str) -> bool:
    """Whether it is free of lone surrogates, which also stand for bytes that couldn't be decoded."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeError:
        return False
