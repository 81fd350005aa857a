"""Parses JSON Lines, CSV, TSV and plain text into records. The cells of a table stay text."""

import csv
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple, Self, TextIO

from ..config.fields import MOST_ROW_BYTES, Unusable, oversized
from ..errors import counted
from .formats import Dialect, Malformed

TEXT_COLUMN = "text"
_DELIMITERS = ",;\t|"
_QUOTED_NAME = re.compile(rf'(?:^|[{_DELIMITERS}]) *"(?:[^"]|"")*+("?)')
_SKIP_CHARACTERS = 1 << 20
_SURROGATE = re.compile("[\ud800-\udfff]")
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
# NaN is how Python and pandas write a missing value.
_DECODER = json.JSONDecoder(strict=False, parse_constant=lambda word: None if word == "NaN" else float(word))


class Row(NamedTuple):
    values: dict[str, Any]
    mended: tuple[str, ...] = ()  # the dotted paths of values in which U+FFFD has replaced half a surrogate pair


Record = Row | Unusable


def read_records(text: TextIO, dialect: Dialect) -> Iterator[tuple[Record, int]]:
    """Each record, with its approximate size. Raises Malformed."""
    if dialect.format == "text":
        yield _document(text)
        return
    lines = _LineReader(text)
    records = _json_lines(lines) if dialect.format == "jsonl" else _delimited(lines, dialect)
    try:
        for record in records:
            yield record, lines.size
    except _RecordTooLong:
        raise Malformed(f"its header is over {MOST_ROW_BYTES >> 20} MB. Check input.format") from None
    except csv.Error as error:
        raise Malformed(
            f"the quotes in the row that starts on line {lines.first} don't pair up ({error}). Double each quote "
            "within a quoted value; or, if the file quotes no values, set input.quoting: false"
        ) from None


def is_valid_unicode(text: str) -> bool:
    """Whether it is free of lone surrogates, which also stand for bytes that couldn't be decoded."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeError:
        return False


class _RecordTooLong(Exception):
    """The record has passed the limit, and the rest of it is unread."""


class _LineReader:
    """Iterates over lines, and limits the size of a record, which may take several.

    `text` must be opened with errors="surrogateescape", so that a bad byte can be reported with its line.
    """

    def __init__(self, text: TextIO) -> None:
        self._text = text
        self.number = 0  # of the last line read
        self.start_record()

    def start_record(self) -> None:
        self.first = self.number + 1  # the number of the record's first line
        self.size = 0
        self._quotes = 0
        self._at_line_start = True

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        line = self._read(MOST_ROW_BYTES - self.size + 1)
        if not line:
            raise StopIteration
        self.size += len(line)
        if self.size > MOST_ROW_BYTES:
            raise _RecordTooLong
        if not is_valid_unicode(line) or (self.number == 1 and "\0" in line):
            raise Malformed(
                f"line {self.number} is not {self._text.encoding.removesuffix('-sig')} text. "
                "Save the file as UTF-8, or name its encoding in input.encoding, such as cp1252"
            )
        return line

    def skip_record(self, *, quoting: bool) -> None:
        """Pass over the rest of an overlong record. With `quoting`, a line break within quotes doesn't end it."""
        while not self._at_line_start or (quoting and self._quotes % 2):
            if not self._read(_SKIP_CHARACTERS):
                if quoting and self._quotes % 2:
                    raise Malformed(f"a quote opens on line {self.first} and never closes. Close it")
                return

    def _read(self, most: int) -> str:
        line = self._text.readline(most)
        if line and self._at_line_start:
            self.number += 1
        self._quotes += line.count('"')
        self._at_line_start = line.endswith(("\n", "\r"))
        return line


def _document(text: TextIO) -> tuple[Record, int]:
    whole = text.read(MOST_ROW_BYTES + 1)
    if len(whole) > MOST_ROW_BYTES:
        return oversized("the file"), 0
    if "\0" in whole[:16] or not is_valid_unicode(whole):  # only NULs give away UTF-16 without a BOM
        cause = f"the file is not {text.encoding.removesuffix('-sig')} text; save it as UTF-8, or set input.encoding"
        return Unusable("invalid_input", cause), 0
    return Row({TEXT_COLUMN: whole}), len(whole)


def _json_lines(lines: _LineReader) -> Iterator[Record]:
    while True:
        lines.start_record()
        try:
            line = next(lines).removeprefix("\ufeff")  # concatenated files keep their BOMs
        except StopIteration:
            return
        except _RecordTooLong:
            lines.skip_record(quoting=False)
            yield oversized(f"line {lines.first}")
            continue
        if line and not line.isspace():
            yield _json_object(line, lines.number)


def _json_object(line: str, number: int) -> Record:
    try:
        record = _DECODER.decode(line)
        mended: list[str] = []
        if _ESCAPED_SURROGATE.search(line):
            record = _mend(record, (), mended)
    except json.JSONDecodeError as error:
        problem = f"is not JSON ({error.msg.removesuffix(' at')} at character {error.pos + 1})"
    except (ValueError, RecursionError):
        problem = "nests too deeply, or holds a number of thousands of digits"
    else:
        if isinstance(record, dict):
            return Row(record, tuple(dict.fromkeys(mended)))
        problem = "is not a JSON object"
    raise Malformed(f"line {number} {problem}. Put one whole object on each line; `jq -c '.[]'` does so for an array")


def _mend(value: Any, path: tuple[str, ...], mended: list[str]) -> Any:
    """JSON can spell half of a surrogate pair, as where a text was cut within an emoji. Arrow can't hold one."""
    if isinstance(value, dict):
        keys = [_SURROGATE.sub("\ufffd", key) for key in value]
        return {key: _mend(inner, (*path, key), mended) for key, inner in zip(keys, value.values(), strict=True)}
    if isinstance(value, list):
        return [_mend(inner, path, mended) for inner in value]
    if isinstance(value, str) and not is_valid_unicode(value):
        mended.append(".".join(path))
        return _SURROGATE.sub("\ufffd", value)
    return value


def _delimited(lines: _LineReader, dialect: Dialect) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MOST_ROW_BYTES))
    non_blank = (line for line in lines if line.strip(f"{_DELIMITERS} \r\n"))
    first = next(non_blank, "")
    delimiter = dialect.delimiter
    if first.startswith("sep=") and len(first.rstrip("\r\n")) == 5:  # Excel's hint
        delimiter = delimiter or first[4]
        first = next(non_blank, "")
    header_line = lines.first = lines.number
    header = [first]
    while dialect.quoting and _ends_within_quotes("".join(header)) and (line := next(lines, "")):
        header.append(line)
    first = "".join(header)
    delimiter = delimiter or _delimiter_of(first, "\t" if dialect.format == "tsv" else ",")
    rows = csv.reader(
        itertools.chain(header, lines),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if dialect.quoting else csv.QUOTE_NONE,
        skipinitialspace=first.count(f"{delimiter} ") == first.count(delimiter) > 0,
        strict=True,
    )
    names = [name.strip() for name in next(rows)]
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise Malformed(f"its header on line {header_line} has two columns named '{repeated[0]}'. Rename one")
    min_cells = max((number for number, name in enumerate(names, 1) if name), default=0)
    while True:
        lines.start_record()
        try:
            cells = next(rows)
        except StopIteration:
            return
        except _RecordTooLong:
            lines.skip_record(quoting=dialect.quoting)
            yield oversized(f"the row on lines {lines.first} to {lines.number}")
            continue
        is_single_column = len(cells) == len(names) == 1  # where a blank cell is still a row
        if not is_single_column and not any(cell.strip() for cell in cells):
            continue
        if len(cells) < min_cells or any(cells[len(names) :]):
            raise Malformed(
                f"line {lines.first} has {counted(len(cells), 'value')}, but the header on line {header_line} has "
                f"{len(names)}. Quote values that hold {delimiter!r} or a line break, and remove titles and notes "
                "around the table; or set input.delimiter"
            )
        # Spreadsheets leave empty columns without a name at the edge; pandas writes its index without one.
        pairs = enumerate(zip(names, cells, strict=False), 1)
        yield Row({name or f"column_{number}": cell for number, (name, cell) in pairs if name or cell})


def _ends_within_quotes(header: str) -> bool:
    """Whether a name goes on in the next line, as one that was wrapped in a spreadsheet does."""
    return any(not name[1] for name in _QUOTED_NAME.finditer(header))


def _delimiter_of(header: str, usual: str) -> str:
    unquoted = "".join(header.split('"')[::2])
    if usual == "\t" and usual in unquoted:  # a name may hold any of the others
        return usual
    return max(usual + _DELIMITERS, key=unquoted.count)
