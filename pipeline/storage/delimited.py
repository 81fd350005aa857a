"""Parses CSV and TSV. Every cell stays text."""

import codecs
import csv
import re
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ..config.fields import MOST_ROW_BYTES, oversized
from ..errors import counted
from .formats import Dialect, Malformed
from .lines import LineReader, RecordTooLong
from .records import Broken, Record, Row, column_names, not_text

_DELIMITERS = ",;\t|"
_QUOTED_NAME = re.compile(rf'(?:^|[{_DELIMITERS}]) *"(?:[^"]|"")*+("?)')
_MOST_HEADER_LINES = 1000  # that are searched for the delimiter
_ROWS_TO_RESUME = 3  # whole rows in a row, by which the end of a row with a stray quote is known


class DelimitedParser:
    def __init__(self, lines: LineReader, dialect: Dialect, encoding: str) -> None:
        """It reads the header. Raises Malformed."""
        csv.field_size_limit(max(csv.field_size_limit(), MOST_ROW_BYTES))
        self._lines = lines
        self._quoting = dialect.quoting
        try:
            names = self._read_header(dialect)
        except RecordTooLong:
            raise Malformed(f"its header is over {MOST_ROW_BYTES >> 20} MB. Check input.format") from None
        except csv.Error as error:
            raise Malformed(_unpaired_quotes(lines.first, error)) from None
        if lines.undecodable:
            raise Malformed(not_text(lines.undecodable, encoding))
        self._header_line = lines.first
        self._names = column_names(names, f"on line {lines.first}")
        self._min_cells = max((number for number, name in enumerate(names, 1) if name), default=0)
        # Spreadsheets leave empty columns without a name at the edge; pandas writes its index without one.
        self._unnamed = {at for at, name in enumerate(names) if not name}
        self._always_empty = set(self._unnamed)  # so far
        is_plain = self._delimiter.isascii() and not self._rows.dialect.skipinitialspace
        self._suits_arrow = is_plain and any(names) and len(set(self._names)) == len(names)

    def _read_header(self, dialect: Dialect) -> list[str]:
        header = self._next_filled_line()
        delimiter = dialect.delimiter
        if header.startswith("sep=") and len(header.rstrip("\r\n")) == 5:  # Excel's hint
            delimiter = delimiter or header[4]
            header = self._next_filled_line()
        for _ in range(_MOST_HEADER_LINES):
            if not dialect.quoting or not _ends_within_quotes(header):
                break
            header += next(self._lines, "")
        self._delimiter = delimiter or _delimiter_of(header, "\t" if dialect.format == "tsv" else ",")
        self._rows = csv.reader(
            self._lines,
            delimiter=self._delimiter,
            quoting=csv.QUOTE_MINIMAL if dialect.quoting else csv.QUOTE_NONE,
            skipinitialspace=header.count(f"{self._delimiter} ") == header.count(self._delimiter) > 0,
            strict=True,
        )
        self._lines.rewind()
        return [name.strip() for name in next(self._rows, [])]

    def _next_filled_line(self) -> str:
        while True:
            self._lines.start_record()
            line = next(self._lines, "")
            if not line or line.strip(f"{_DELIMITERS} \r\n"):
                return line

    def whole_records(self, block: bytearray) -> bytearray | None:
        """They end before a quote that is out of place, which pyarrow would drop, or let swallow the next rows."""
        if not self._suits_arrow:
            return None
        if not self._quoting or b'"' not in block:
            return block
        codes = np.frombuffer(block, np.uint8)
        quotes = np.flatnonzero(codes == ord('"'))
        is_placed = _are_in_place(codes, quotes, self._delimiter)
        if not is_placed.all():
            return block[: _start_of_row(block, quotes, int(is_placed.argmin()))] or None
        return block[: _start_of_row(block, quotes, len(quotes) - 1)] if len(quotes) % 2 else block

    def parse_block(self, block: bytearray) -> pa.RecordBatch | None:
        if block.startswith(codecs.BOM_UTF8) or b"\0" in block:  # pyarrow would drop the one, and may miss the other
            return None
        quote = '"' if self._quoting else False
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(block),
                pyarrow.csv.ReadOptions(use_threads=False, block_size=len(block) + 1, column_names=self._names),
                pyarrow.csv.ParseOptions(delimiter=self._delimiter, quote_char=quote, newlines_in_values=True),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(self._names, pa.string())),
            )
        except pa.ArrowException:
            return None
        if not table.num_rows:
            return None
        [rows] = table.combine_chunks().to_batches()
        columns = {}
        for at, (name, cells) in enumerate(zip(self._names, rows.columns, strict=True)):
            if at in self._unnamed:
                cells = pc.if_else(pc.equal(cells, ""), None, cells)
            if at not in self._always_empty:
                columns[name] = cells
            elif cells.null_count < len(cells):  # the order of columns is that of the rows which first fill them
                return None
        is_blank = _blank_rows(rows)
        return pa.record_batch(columns).filter(~is_blank) if is_blank.any() else pa.record_batch(columns)

    def parse_record(self) -> Record | Broken | None:
        lines = self._lines
        try:
            cells = next(self._rows)
        except csv.Error as error:
            return self._stray_quote(error)
        except RecordTooLong:
            if self._holds_rows(lines.record()):
                return self._stray_quote("one never closes")
            lines.skip_record(quoting=self._quoting)
            return oversized(f"the row on lines {lines.first} to {lines.number}")
        if self._is_blank(cells):
            return None
        if not self._fits(cells):
            return Broken(
                f"line {lines.first} has {counted(len(cells), 'value')}, but the header on line {self._header_line} "
                f"has {len(self._names)}. Quote values that hold {self._delimiter!r} or a line break, and remove "
                "titles and notes around the table; or set input.delimiter",
                lines.number - lines.first + 1,
            )
        pairs = enumerate(zip(self._names, cells, strict=False))
        values = {name: cell for at, (name, cell) in pairs if cell or at not in self._unnamed}
        if self._always_empty and not lines.undecodable:
            self._always_empty = {at for at in self._always_empty if self._names[at] not in values}
        return Row(values)

    def _is_blank(self, cells: list[str]) -> bool:
        is_single_column = len(cells) == len(self._names) == 1  # where a blank cell is still a row
        return not is_single_column and not any(map(str.strip, cells))

    def _fits(self, cells: list[str]) -> bool:
        return len(cells) >= self._min_cells and not any(cells[len(self._names) :])

    def _holds_rows(self, record: bytearray) -> bool:
        """Whether an overlong value is really the table's further rows, which a stray quote has swallowed."""
        counts = {line.count(self._delimiter.encode()) for line in record.splitlines()[1:] if line}
        return len(self._names) > 1 and counts == {len(self._names) - 1}

    def _stray_quote(self, problem: object) -> Broken:
        """Its row may have several lines. It is taken to end where whole rows start again."""
        lines = self._lines
        first = lines.first
        lines.rewind()
        is_open = next(lines).count('"') % 2 == 1
        while is_open and not self._whole_rows_follow():
            try:
                next(lines)
            except RecordTooLong:
                lines.skip_record(quoting=False)
        return Broken(_unpaired_quotes(first, problem, last=lines.number), lines.number - first + 1)

    def _whole_rows_follow(self) -> bool:
        lines = self._lines
        lines.start_record()
        try:
            rows = islice((cells for cells in self._rows if not self._is_blank(cells)), _ROWS_TO_RESUME)
            return all(map(self._fits, rows)) and lines.record().count(b'"') % 2 == 0
        except (csv.Error, RecordTooLong):
            return False
        finally:
            lines.rewind()


def _unpaired_quotes(first: int, problem: object, last: int = 0) -> str:
    extent = f", so lines {first} to {last} can't be read" if last > first else ""
    return (
        f"the quotes in the row that starts on line {first} don't pair up ({problem}){extent}. Double each quote "
        "within a quoted value; or, if the file quotes no values, set input.quoting: false"
    )


def _ends_within_quotes(header: str) -> bool:
    """Whether a name goes on in the next line, as one that was wrapped in a spreadsheet does."""
    return any(not name[1] for name in _QUOTED_NAME.finditer(header))


def _delimiter_of(header: str, usual: str) -> str:
    unquoted = "".join(header.split('"')[::2])
    if usual == "\t" and usual in unquoted:  # a name may hold any of the others
        return usual
    return max(usual + _DELIMITERS, key=unquoted.count)


def _are_in_place(codes: np.ndarray, quotes: np.ndarray, delimiter: str) -> np.ndarray:
    """Quotes must alternately open a value and close it. A doubled one closes it and opens it again."""
    is_border = np.zeros(256, bool)
    is_border[list(f'{delimiter}"\r\n'.encode())] = True
    outside = quotes + 1
    outside[::2] -= 2
    return is_border[codes.take(outside, mode="clip")]  # at either end of the block, a quote is its own neighbour


def _start_of_row(block: bytearray, quotes: np.ndarray, index: int) -> int:
    """Of the row that holds `quotes[index]`: after the last line break with an even number of quotes before it."""
    while True:
        opening = quotes[index - index % 2]
        start = block.rfind(b"\n", 0, opening) + 1
        start = max(start, block.rfind(b"\r", start, opening) + 1)
        index = int(quotes.searchsorted(start))
        if index % 2 == 0:
            return start


def _blank_rows(rows: pa.RecordBatch) -> np.ndarray:
    is_blank = np.full(len(rows), rows.num_columns > 1)
    for cells in rows.columns:
        if is_blank.any():
            is_blank &= pc.or_(pc.equal(cells, ""), pc.utf8_is_space(cells)).to_numpy(zero_copy_only=False)
    return is_blank
