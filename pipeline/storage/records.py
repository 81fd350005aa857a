"""The rows of a table or a document.

pyarrow parses a table block by block. What it refuses, or might read otherwise, is parsed record by record in Python.
That is several times slower, but forgives more and can name a broken line.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TextIO, TypeAlias

import pyarrow as pa

from ..config.fields import MOST_ROW_BYTES, Unusable, oversized
from .formats import Malformed
from .lines import BLOCK_BYTES, LineReader

TEXT_COLUMN = "text"

_SMALL_BLOCK_BYTES = 8 << 10
_MOST_BROKEN_SHARE = 0.25  # of a file's lines
_MOST_UNDECODABLE_SHARE = 0.001  # lower, since a file in another encoding shows that only in its lines with accents
_ENOUGH_BROKEN_LINES = 10_000  # to refuse a file without reading on


class Row(NamedTuple):
    values: dict[str, Any]
    mended: tuple[str, ...] = ()  # the dotted paths of values in which U+FFFD has replaced half a surrogate pair
    faults: tuple[tuple[str, str], ...] = ()  # values that no prompt may use: each one's dotted path, and the cause


class Notice(NamedTuple):
    """What a user should know about how a file is read."""

    text: str


class Broken(NamedTuple):
    """Lines that are no row of their format."""

    cause: str  # names the line and the fix
    lines: int = 1


Record = Row | Unusable
Piece: TypeAlias = pa.RecordBatch | Record  # a block of rows, or one


class Parser(Protocol):
    """One format's two ways to the same rows."""

    def whole_records(self, block: bytearray) -> bytearray | None:
        """These lines, less those of a last record that goes on after them. None if the first is for Python."""

    def parse_block(self, block: bytearray) -> pa.RecordBatch | None:
        """Exactly the rows that `parse_record` would give, or None."""

    def parse_record(self) -> Record | Broken | None:
        """Read the record that has been started. None if it is blank."""


def read_table(
    read: Callable[[int], bytes], encoding: str, open_parser: Callable[[LineReader], Parser]
) -> Iterator[tuple[Piece, int]]:
    """Blocks of rows and single records, each with its size in bytes. Raises Malformed.

    `read` gives UTF-8, and `encoding` is what the file was taken to have before that.
    """
    lines = LineReader(read, MOST_ROW_BYTES)
    first_line = b"".join(lines.peek_block(_SMALL_BLOCK_BYTES).splitlines()[:1])
    if b"\0" in first_line:  # UTF-16 without a byte order mark
        raise Malformed(not_text(1, encoding))
    damage = _Damage(lines, encoding)
    position = 0
    for piece in _parse(lines, open_parser(lines)):
        yield damage.note(piece), lines.position - position
        position = lines.position
    damage.refuse_if_widespread()


def read_document(text: TextIO) -> tuple[Record, int]:
    """`text` must be opened with errors="surrogateescape"."""
    whole = text.read(MOST_ROW_BYTES + 1)
    if len(whole) > MOST_ROW_BYTES:
        return oversized("the file"), 0
    if "\0" in whole[:16] or not is_valid_unicode(whole):  # only NULs give away UTF-16 without a BOM
        cause = f"the file is not {text.encoding} text; save it as UTF-8, or set input.encoding"
        return Unusable("invalid_input", cause), 0
    return Row({TEXT_COLUMN: whole}), len(whole)


def column_names(header: Sequence[str], place: str) -> list[str]:
    """A name for each cell of a header, also for the empty ones. Raises Malformed."""
    if repeated := [name for name, count in Counter(header).items() if name and count > 1]:
        raise Malformed(f"its header {place} has two columns named '{repeated[0]}'. Rename one")
    return [name or f"column_{number}" for number, name in enumerate(header, 1)]


def not_text(line: int, encoding: str) -> str:
    return (
        f"line {line} is not {encoding} text. "
        "Save the file as UTF-8, or name its encoding in input.encoding, such as cp1252"
    )


def is_valid_unicode(text: str) -> bool:
    """Whether it is free of lone surrogates, which also stand for bytes that couldn't be decoded."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeError:
        return False


def _parse(lines: LineReader, parser: Parser) -> Iterator[Piece | Broken]:
    """Blocks start small after a refusal, so that one odd line sends only its neighbours to Python."""
    size = _SMALL_BLOCK_BYTES
    stretch = _SMALL_BLOCK_BYTES  # for Python; it grows while pyarrow keeps refusing
    while not lines.is_at_end():
        block = _next_block(lines, parser, size)
        if block and (rows := parser.parse_block(block)) is not None:
            lines.skip_block(block)
            yield rows
            size = min(max(4 * len(block), _SMALL_BLOCK_BYTES), BLOCK_BYTES)
            stretch = _SMALL_BLOCK_BYTES
        elif size > _SMALL_BLOCK_BYTES:
            size = _SMALL_BLOCK_BYTES
        else:
            yield from _records(lines, parser, stop=lines.position + stretch)
            stretch = min(2 * stretch, BLOCK_BYTES)


def _next_block(lines: LineReader, parser: Parser, size: int) -> bytearray | None:
    """It is larger than `size` if its first record is, and empty if that is larger than any block."""
    while (block := parser.whole_records(lines.peek_block(size))) == b"" and size < BLOCK_BYTES:
        size *= 2
    return block


def _records(lines: LineReader, parser: Parser, stop: int) -> Iterator[Record | Broken]:
    while lines.position < stop and not lines.is_at_end():
        lines.start_record()
        if (record := parser.parse_record()) is not None:
            yield record


class _Damage:
    """A few broken lines become rows that fail. Many show that the file isn't what it is taken for."""

    def __init__(self, lines: LineReader, encoding: str) -> None:
        self._lines = lines
        self._encoding = encoding
        self._has_rows = False
        self._broken_lines = 0
        self._undecodable_rows = 0
        self._first_broken = ""
        self._first_undecodable = ""

    def note(self, piece: Piece | Broken) -> Piece:
        """Call it with what has just been read."""
        lines = self._lines
        if lines.undecodable:
            piece = Broken(not_text(lines.undecodable, self._encoding), lines.number - lines.first + 1)
            self._undecodable_rows += 1
            self._first_undecodable = self._first_undecodable or piece.cause
        if not isinstance(piece, Broken):
            self._has_rows = self._has_rows or not isinstance(piece, pa.RecordBatch) or piece.num_rows > 0
            return piece
        self._broken_lines += piece.lines
        self._first_broken = self._first_broken or piece.cause
        if self._broken_lines >= _ENOUGH_BROKEN_LINES:
            self.refuse_if_widespread()
        return Unusable("invalid_input", piece.cause)

    def refuse_if_widespread(self) -> None:
        lines = self._lines.number
        if self._undecodable_rows > max(1, _MOST_UNDECODABLE_SHARE * lines):
            raise Malformed(self._first_undecodable)
        if self._broken_lines > (_MOST_BROKEN_SHARE * lines if self._has_rows else 0):
            raise Malformed(self._first_broken)
