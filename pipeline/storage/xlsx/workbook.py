"""A workbook's sheets, and what their cells show.

It uses openpyxl's parts rather than `load_workbook`, which gives either formulas or their values, and merged cells only
at many times the memory. That also refuses a whole file for a font, a colour or a chart that it doesn't know.
"""

import io
import re
import zlib
from collections.abc import Generator, Iterator
from datetime import date, time, timedelta
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element
from zipfile import BadZipFile

from openpyxl.reader.excel import ExcelReader
from openpyxl.utils.cell import get_column_letter, range_boundaries
from openpyxl.utils.datetime import MAC_EPOCH, to_excel
from openpyxl.utils.escape import unescape
from openpyxl.worksheet._reader import WorkSheetParser
from openpyxl.xml.constants import ARC_STYLE, REL_NS, SHARED_STRINGS, SHEET_MAIN_NS
from openpyxl.xml.functions import fromstring, iterparse

from ...errors import brief
from ..formats import Malformed
from .number_formats import GENERAL, format_code, show_number

_MAIN = f"{{{SHEET_MAIN_NS}}}"
_WORKSHEET = f"{REL_NS}/worksheet"
_COMPOUND_FILE = b"\xd0\xcf\x11\xe0"  # holds an .xls, or an encrypted .xlsx
_ENCRYPTED = "EncryptedPackage".encode("utf-16-le")
_AWAITS_CALCULATION = re.compile(rb'fullCalcOnLoad="(1|true)"')
# Both XML parsers that openpyxl may use raise a kind of SyntaxError.
_DAMAGE = (BadZipFile, LookupError, OSError, SyntaxError, TypeError, ValueError, zlib.error)
_SAVE_AGAIN = "Open it in a spreadsheet program, and save it as an Excel Workbook (.xlsx)"


class Cell(NamedTuple):
    text: str
    fault: str = ""  # why the text is not the cell's value; it names the cell and the fix

    @property
    def is_blank(self) -> bool:
        return not (self.fault or self.text.strip())


class SheetRow(NamedTuple):
    """A row that isn't blank."""

    number: int  # from 1, as in the sheet
    cells: dict[int, Cell]  # by column, from 1; without the empty ones
    is_hidden: bool


class Merge(NamedTuple):
    """Merged cells, of which only the first holds their value."""

    column: int
    first_row: int
    last_row: int


class Workbook:
    def __init__(self, data: bytes) -> None:
        """Raises Malformed."""
        _require_zip(data)
        try:
            self._reader = reader = ExcelReader(io.BytesIO(data), read_only=True, keep_links=False)
            reader.read_manifest()
            reader.read_workbook()
            sheets = [(sheet, part) for sheet, part in reader.parser.find_sheets() if part.Type == _WORKSHEET]
            self._strings = self._shared_strings()
            self._codes = self._format_codes()
        except _DAMAGE as error:
            raise Malformed(f"it is damaged, or of another kind, such as .ods or .xlsb. {_SAVE_AGAIN}") from error
        if not sheets:
            raise Malformed(f"it has no sheet of cells, or was saved as Strict Open XML. {_SAVE_AGAIN}")
        self._paths = {sheet.name: part.target for sheet, part in sheets}
        self.sheets: list[str] = list(self._paths)
        self.visible: list[str] = [sheet.name for sheet, _ in sheets if sheet.state in (None, "visible")]
        # XlsxWriter, and so pandas, can't calculate. It stores 0 for each formula, and asks Excel to do it.
        settings = reader.archive.read(reader.parser.workbook_part_name)
        self._uncalculated = (None, 0) if _AWAITS_CALCULATION.search(settings) else (None,)

    def read(self, sheet: str) -> Generator[SheetRow | Merge]:
        """Its rows, and then its merges. The size that a sheet states for itself is often wrong, and isn't used."""
        try:
            yield from self._parse(self._paths[sheet])
        except _DAMAGE as error:
            raise Malformed(f"its sheet '{sheet}' is damaged ({brief(error)}). {_SAVE_AGAIN}") from error

    def _parse(self, path: str) -> Iterator[SheetRow | Merge]:
        with self._reader.archive.open(path) as xml:
            parser = WorkSheetParser(xml, self._strings, data_only=True)
            for _, element in iterparse(xml):
                if element.tag == f"{_MAIN}row":
                    number, parsed = parser.parse_row(element)
                    parser.row_dimensions.clear()
                    shown = ((own["column"], self._cell(own, node)) for own, node in zip(parsed, element, strict=True))
                    cells = {column: cell for column, cell in shown if cell.text or cell.fault}
                    if not all(cell.is_blank for cell in cells.values()):
                        yield SheetRow(number, cells, element.get("hidden") in ("1", "true"))
                    element.clear()
                elif element.tag == f"{_MAIN}mergeCell":
                    column, first_row, _, last_row = range_boundaries(element.get("ref"))
                    yield Merge(column, first_row, last_row)

    def _cell(self, parsed: dict[str, Any], node: Element) -> Cell:
        value, kind = parsed["value"], parsed["data_type"]
        # A formula that gives empty text has no value either, but it has that type.
        if value in self._uncalculated and kind == "n" and node.find(f"{_MAIN}f") is not None:
            fix = "Open the workbook in a spreadsheet program, calculate it and save it"
            return Cell("", f"cell {_address(parsed)} holds a formula that was never calculated. {fix}")
        if value is None:
            return Cell("")
        if kind == "e":
            return Cell(value, f"cell {_address(parsed)} shows the error {value}. Correct its formula, or clear it")
        if isinstance(value, str):
            return Cell(_unescaped(value))
        if isinstance(value, bool):
            return Cell(str(value).upper())
        epoch = self._reader.wb.epoch
        number = to_excel(value, epoch) if isinstance(value, date | time | timedelta) else value
        return Cell(show_number(number, self._codes.get(parsed["style_id"], GENERAL), is_1904=epoch == MAC_EPOCH))

    def _shared_strings(self) -> list[str]:
        """Still escaped. openpyxl's own reader undoes one escape of two, after which they can't be told apart."""
        strings = []
        if part := self._reader.package.find(SHARED_STRINGS):
            with self._reader.archive.open(part.PartName[1:]) as xml:
                for _, element in iterparse(xml):
                    if element.tag == f"{_MAIN}si":
                        runs = [*element.iterfind(f"{_MAIN}t"), *element.iterfind(f"{_MAIN}r/{_MAIN}t")]
                        strings.append("".join(run.text or "" for run in runs))
                        element.clear()
        return strings

    def _format_codes(self) -> dict[int, str]:
        """By the number of a cell's style."""
        if ARC_STYLE not in self._reader.valid_files:
            return {}
        styles = fromstring(self._reader.archive.read(ARC_STYLE))
        custom = {int(own.get("numFmtId")): own.get("formatCode") for own in styles.iterfind("{*}numFmts/{*}numFmt")}
        ids = (int(style.get("numFmtId", 0)) for style in styles.iterfind("{*}cellXfs/{*}xf"))
        return {style: format_code(id, custom) for style, id in enumerate(ids)}


def _require_zip(data: bytes) -> None:
    if data.startswith(_COMPOUND_FILE):
        if _ENCRYPTED in data:
            raise Malformed("it is protected by a password. Save a copy without one")
        raise Malformed(f"it is in the old .xls format. {_SAVE_AGAIN}")
    if not data:
        raise Malformed("it is empty. Check what wrote it")
    if not data.startswith(b"PK"):
        raise Malformed(f"it is no workbook, but may be CSV or HTML under that name. {_SAVE_AGAIN}")


def _address(parsed: dict[str, Any]) -> str:
    return f"{get_column_letter(parsed['column'])}{parsed['row']}"


def _unescaped(text: str) -> str:
    """Excel spells a carriage return `_x000D_`, and other programs spell an emoji as two such halves."""
    if "_x" in text:
        text = unescape(text).encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")
