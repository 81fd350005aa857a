"""The text that a cell shows for a number. Dates and times are numbers too, and only their format tells."""

from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal

import xlfmt
from openpyxl.styles.numbers import BUILTIN_FORMATS

GENERAL = "General"

_EAST_ASIAN_DATES = (*range(27, 37), *range(50, 59))
_BUILT_IN = {
    **BUILTIN_FORMATS,
    # These follow the reader's own region, which the file doesn't tell. ISO 8601 can't be misread.
    14: "yyyy-mm-dd",
    22: "yyyy-mm-dd hh:mm",
    **dict.fromkeys(_EAST_ASIAN_DATES, "[<1]hh:mm:ss;yyyy-mm-dd"),
    # openpyxl's codes for these lack their separators.
    44: r'_("$"* #,##0.00_);_("$"* \(#,##0.00\);_("$"* "-"??_);_(@_)',
    47: "mm:ss.0",
}


def format_code(id: int, custom: Mapping[int, str]) -> str:
    return custom.get(id) or _BUILT_IN.get(id, GENERAL)


def show_number(number: int | float, code: str, *, is_1904: bool) -> str:
    """`is_1904` says that the workbook counts its days from 1904, as those of old Macs do."""
    value = Decimal(number if isinstance(number, int) else f"{number:.15g}")  # Excel's precision, without float noise
    if code.casefold() not in ("general", "@"):
        with suppress(ValueError, ArithmeticError):  # the number is beyond its format
            shown = " ".join(xlfmt.format_value(value, code, is_1904).split())
            if set(shown) != {"#"}:  # all that Excel shows of a date which is out of range
                return shown
    # Excel shortens a long number to fit its column, but a barcode needs all its digits.
    return f"{value:f}" if -10 < value.adjusted() < 21 else f"{value:E}"
