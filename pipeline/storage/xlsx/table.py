"""Finds the table in a workbook: its sheet, its header and its rows. Every value is text, as in a CSV file."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import islice
from operator import attrgetter

from ...config.fields import find_column, normalize_name
from ...errors import counted, listing, suggest
from ..formats import Malformed, SheetLayout
from ..records import Notice, Row, column_names
from .workbook import Merge, SheetRow, Workbook

_TOP_ROWS = 100  # that aren't blank, among which the header is looked for


def read_sheet(data: bytes, layout: SheetLayout) -> Iterator[tuple[Row | Notice, int]]:
    """Rows, each with its size. Raises Malformed."""
    book = Workbook(data)
    sheet, others = _choose_sheet(book, layout)
    rows, merges = _read_whole(book, sheet)
    if not rows:
        return
    header = _choose_header(sheet, rows, merges, layout)
    if fault := next((cell.fault for cell in header.cells.values() if cell.fault), None):
        raise Malformed(f"in the header of the sheet '{sheet}', {fault}")
    body = [row for row in rows if row.number > header.number]
    columns = sorted({column for row in (header, *body) for column, cell in row.cells.items() if not cell.is_blank})
    typed = {column: cell.text.strip() for column, cell in header.cells.items()}
    names = column_names([typed.get(at + 1, "") for at in range(max(columns))], f"in row {header.number}")
    yield from ((notice, 0) for notice in _notices(sheet, others, body))
    for row in body:
        cells = {column: row.cells.get(column) for column in columns}
        # An empty cell is empty text, as in a CSV file, unless its column has no name.
        values = {names[at - 1]: cell.text if cell else "" if typed.get(at) else None for at, cell in cells.items()}
        faults = tuple((names[at - 1], cell.fault) for at, cell in cells.items() if cell and cell.fault)
        yield Row(values, faults=faults), sum(len(cell.text) for cell in row.cells.values())


def _choose_sheet(book: Workbook, layout: SheetLayout) -> tuple[str, list[str]]:
    """The sheet to read, and those with data that are left out without the job's say."""
    if layout.sheet:
        if named := find_column(layout.sheet, book.sheets):
            return named, []
        raise Malformed(
            f"it has no sheet '{layout.sheet}'.{suggest(layout.sheet, book.sheets)} "
            f"Name one of these in input.sheet: {listing(book.sheets)}"
        )
    tops = {sheet: top for sheet in book.visible if (top := _read_top(book, sheet))}
    if not tops and (hidden := [sheet for sheet in book.sheets if _read_top(book, sheet)]):
        raise Malformed(f"only its hidden sheets hold data. Name one in input.sheet: {listing(hidden)}")
    if len(tops) < 2:
        return next(iter(tops), book.sheets[0]), []
    fitting = [sheet for sheet, top in tops.items() if any(_place_of(layout.text_column, row) for row in top)]
    if len(fitting) != 1:
        problem = "several sheets have a" if fitting else "no sheet has a"
        fix = "Name one in input.sheet" if fitting else "Set input.text_column, or name a sheet in input.sheet"
        raise Malformed(f"{problem} column '{layout.text_column}'. {fix}: {listing(fitting or tops)}")
    return fitting[0], [sheet for sheet in tops if sheet not in fitting]


def _read_top(book: Workbook, sheet: str) -> list[SheetRow]:
    with closing(book.read(sheet)) as items:
        return [item for item in islice(items, _TOP_ROWS) if isinstance(item, SheetRow)]


def _read_whole(book: Workbook, sheet: str) -> tuple[list[SheetRow], list[Merge]]:
    """Cells that are merged across rows give their value to each of those rows."""
    items = list(book.read(sheet))
    rows = [item for item in items if isinstance(item, SheetRow)]
    merges = [item for item in items if isinstance(item, Merge)]
    for column, first_row, last_row in merges:
        start, stop = (bisect_right(rows, edge, key=attrgetter("number")) for edge in (first_row - 1, last_row))
        if start < stop and rows[start].number == first_row and (cell := rows[start].cells.get(column)):
            for row in rows[start:stop]:
                row.cells[column] = cell
    return rows, merges


def _choose_header(sheet: str, rows: Sequence[SheetRow], merges: Sequence[Merge], layout: SheetLayout) -> SheetRow:
    """It is the row that names the documents' column, whatever titles and notes stand above it."""
    if layout.header_row:
        if given := next((row for row in rows if row.number == layout.header_row), None):
            return given
        raise Malformed(f"row {layout.header_row} of the sheet '{sheet}' is blank. Correct input.header_row")
    top = rows[:_TOP_ROWS]
    naming = [(row, column) for row in top if (column := _place_of(layout.text_column, row))]
    if not naming:  # the likeliest row, so that the job's error can list its columns
        widest = max(len(row.cells) for row in top)
        return next(row for row in top if 2 * len(row.cells) > widest)
    header, column = naming[0]
    # A header of two levels ends where its merged cells do.
    last = next((own.last_row for own in merges if (own.column, own.first_row) == (column, header.number)), 0)
    header = next((row for row in reversed(top) if header.number < row.number <= last), header)
    filled = {row.number for row in top}
    for row, place in naming:
        # A note such as "Description | Spring list" may be as wide as the table that starts below it.
        starts_anew = place != column and row.number - 1 not in filled
        if row.number > header.number and (starts_anew or len(row.cells) > len(header.cells)) and _could_be_header(row):
            raise Malformed(
                f"rows {header.number} and {row.number} of the sheet '{sheet}' both name the column "
                f"'{layout.text_column}'. Give the header's number in input.header_row"
            )
    return header


def _place_of(name: str, row: SheetRow) -> int | None:
    wanted = normalize_name(name)
    return next((column for column, cell in row.cells.items() if normalize_name(cell.text) == wanted), None)


def _could_be_header(row: SheetRow) -> bool:
    return any(map(str.isalpha, row.cells[min(row.cells)].text))  # unlike the index that pandas writes


def _notices(sheet: str, others: Sequence[str], body: Sequence[SheetRow]) -> Iterator[Notice]:
    if others:
        yield Notice(f"only the sheet '{sheet}' is read, and not {listing(others, 5)}. Choose with input.sheet")
    if hidden := sum(row.is_hidden for row in body):
        rows = counted(hidden, "row that is", "rows that are")
        yield Notice(f"{rows} hidden or filtered out will be read too. Delete what the job should leave out")
    if faults := list(dict.fromkeys(cell.fault for row in body for cell in row.cells.values() if cell.fault)):
        cells = counted(len(faults), "cell has", "cells have")
        yield Notice(f"{cells} no value, so a row whose prompt uses one will be invalid_input: {faults[0]}")
