"""Workbooks as spreadsheet programs, libraries and people save them."""

import io
import re
import zipfile
from datetime import date, datetime, time

import openpyxl
import pandas as pd
import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline import JobError
from pipeline.config.fields import Unusable
from pipeline.storage.formats import SheetLayout
from pipeline.storage.records import Row
from pipeline.storage.xlsx.table import read_sheet

from .steps import put, read, start

TABLE = [["sku", "text"], ["007", "A mug."], ["008", "A pot."]]
CLEAN = [{"sku": "007", "text": "A mug."}, {"sku": "008", "text": "A pot."}]
SHEET = "xl/worksheets/sheet1.xml"


def workbook(rows=TABLE, edit=lambda book, sheet: None, *, at=(0, 0), others=None, **options):
    """XlsxWriter writes the same XML as Excel does."""
    file = io.BytesIO()
    with xlsxwriter.Workbook(file, {"in_memory": True, "strings_to_urls": False, **options}) as book:
        for name, own in {"Products": rows, **(others or {})}.items():
            sheet = book.add_worksheet(name)
            for number, row in enumerate(own):
                sheet.write_row(at[0] + number, at[1], row)
        edit(book, book.worksheets()[0])
    return file.getvalue()


def patched(data, part, pattern, replacement):
    file = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(file, "w") as new:
        text, count = re.subn(pattern, replacement, old.read(part).decode())
        assert count
        for name in old.namelist():
            new.writestr(name, text if name == part else old.read(name))
    return file.getvalue()


def values(data):
    return [row.values for row, _ in read_sheet(data, SheetLayout(None, None, "text")) if isinstance(row, Row)]


@pytest.fixture
def table_of(rows_of):
    return lambda data, overrides=None: rows_of({"a.xlsx": data}, overrides).kept.to_pylist()


@pytest.mark.parametrize(
    ("value", "code", "shown"),
    [
        (7, "000", "007"),
        (7, "General", "7"),
        (7, "@", "7"),
        (0.1 + 0.2, "General", "0.3"),
        (1.1 * 1.1, "General", "1.21"),
        (0.00001, "General", "0.00001"),
        (4006381333931, "General", "4006381333931"),
        (1e20, "General", "100000000000000000000"),
        (1.5e30, "General", "1.5E+30"),
        (True, "General", "TRUE"),
        (2.675, "0.00", "2.68"),
        (0.075, "0.0%", "7.5%"),
        (1234.5, '"$"#,##0.00', "$1,234.50"),
        (1234.5, r"#,##0.00\ [$€-407]", "1,234.50 €"),
        (-1234.5, 44, "$(1,234.50)"),
        (12, '0" mm"', "12 mm"),
        (5551234567, r"[<=9999999]###\-####;\(###\)\ ###\-####", "(555) 123-4567"),
        (1.5, "# ?/?", "1 1/2"),
        (date(2024, 3, 1), 14, "2024-03-01"),
        (date(2024, 3, 1), 31, "2024-03-01"),
        (datetime(2024, 3, 1, 9, 30), 22, "2024-03-01 09:30"),
        (date(2024, 3, 1), "dd/mm/yyyy", "01/03/2024"),
        (date(2024, 3, 1), r"[$-F800]dddd\,\ mmmm\ dd\,\ yyyy", "Friday, March 01, 2024"),
        (time(14, 5), 18, "2:05 PM"),
        (1.5, 46, "36:00:00"),
        (1e9, 14, "1000000000"),
    ],
)
@pytest.mark.parametrize("is_1904", [False, True])
def test_a_cell_is_read_as_it_is_shown(value, code, shown, is_1904):
    def edit(book, sheet):
        sheet.write("A2", value, book.add_format({"num_format": code}))

    data = workbook([["text"]], edit, date_1904=is_1904)
    assert values(data) == [{"text": shown}]


def test_rich_text_and_escapes_become_plain_text():
    def edit(book, sheet):
        sheet.write_rich_string("A2", "A ", book.add_format({"bold": True}), "big", " mug.")

    rows = [["text"], [], ["one\r\ntwo"], ["typed _x000D_ here"], ["=EMOJI"]]
    for is_inline in False, True:
        data = workbook(rows, strings_to_formulas=False, constant_memory=is_inline, in_memory=not is_inline)
        data = patched(data, SHEET if is_inline else "xl/sharedStrings.xml", "=EMOJI", "_xD83D__xDE00_")
        assert [row["text"] for row in values(data)] == ["one\ntwo", "typed _x000D_ here", "\U0001f600"]
    with_reading = '<rPh sb="0" eb="1"><t>ふりがな</t></rPh></si>'
    data = patched(workbook([["text"]], edit), "xl/sharedStrings.xml", "</si>", with_reading)
    assert values(data) == [{"text": "A big mug."}]


def formatted_to_the_end(book, sheet):
    for row in [*range(3, 300), 50_000]:
        sheet.write_blank(row, 0, None, book.add_format({"bg_color": "yellow"}))
    sheet.write("XFD2", " ")


def titled(book, sheet):
    sheet.merge_range("A1:B1", "Spring catalogue")
    sheet.write_row("A2", ["Exported by", "Ann", "on", "Monday"])


def with_two_levels(book, sheet):
    sheet.write_column("A1", ["Product", "sku"])
    sheet.merge_range("B1:B2", "text")


def with_chart_and_hidden_copy(book, sheet):
    chart = book.add_chart({"type": "bar"})
    chart.add_series({"values": "=Products!$A$2:$A$3"})
    book.add_chartsheet().set_chart(chart)
    book.worksheets()[1].hide()


def by_pandas(engine):
    pd.DataFrame(CLEAN).to_excel(file := io.BytesIO(), index=False, engine=engine)
    return file.getvalue()


AS_SAVED = {
    "title": lambda: workbook(edit=titled, at=(3, 0)),
    "margins": lambda: workbook(at=(2, 3)),
    "blank rows": lambda: workbook([TABLE[0], [], TABLE[1], [" "], TABLE[2]]),
    "formatted to the end": lambda: workbook(edit=formatted_to_the_end),
    "two levels": lambda: workbook(TABLE[1:], with_two_levels, at=(2, 0)),
    "padded header": lambda: workbook([[" sku", "text\n"], *TABLE[1:]]),
    "size too small": lambda: patched(workbook(), SHEET, 'ref="A1:B3"', 'ref="A1"'),
    "size too large": lambda: patched(workbook(), SHEET, 'ref="A1:B3"', 'ref="A1:XFD1048576"'),
    "no addresses": lambda: patched(workbook(), SHEET, r' r="\w+"', ""),
    "odd font": lambda: patched(workbook(), "xl/styles.xml", '<family val="2"/>', '<family val="34"/>'),
    "empty first sheet": lambda: workbook([], others={"Data": TABLE}),
    "cover sheet": lambda: workbook([["Read me first"]], others={"Data": TABLE}),
    "chart, hidden copy": lambda: workbook(edit=with_chart_and_hidden_copy, others={"Old": TABLE[:2]}),
    "pandas, openpyxl": lambda: by_pandas("openpyxl"),
    "pandas, xlsxwriter": lambda: by_pandas("xlsxwriter"),
}


@pytest.mark.parametrize("form", AS_SAVED)
def test_a_workbook_as_saved_gives_the_clean_rows(form):
    assert values(AS_SAVED[form]()) == CLEAN


CELLS = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\r"), max_size=8)


@given(st.lists(st.tuples(CELLS, CELLS), max_size=5), st.integers(0, 3), st.integers(0, 3), st.booleans())
@settings(max_examples=60)
def test_any_text_comes_back_wherever_the_table_lies(rows, top, left, has_title):
    title = [["Our products"], []] if has_title else []
    data = workbook([*title, ["sku", "text"], *rows], at=(top, left), strings_to_formulas=False)
    assert values(data) == [{"sku": sku, "text": text} for sku, text in rows if (sku + text).strip()]


def test_a_value_may_be_the_name_of_a_column():
    rows = [["kind", "text"], ["text", "A mug."], [], ["word", "text"]]
    assert values(workbook(rows)) == [{"kind": "text", "text": "A mug."}, {"kind": "word", "text": "text"}]


def test_a_sheet_gives_the_rows_of_its_csv_file(rows_of):
    sheet = rows_of({"a.xlsx": workbook([["", "sku", "text"], [0, "", "A mug."], ["", 8, ""]])})
    csv = rows_of({"a.csv": ",sku,text\n0,,A mug.\n,8,\n"})
    assert sheet.kept.to_pylist() == csv.kept.to_pylist()
    assert sheet.fields == csv.fields


def test_merged_cells_give_their_value_to_each_of_their_rows():
    def edit(book, sheet):
        sheet.merge_range("A2:A4", "Kitchen")
        sheet.merge_range("B3:C4", "A pot.")  # one row, twice as high and wide

    data = workbook([["room", "text"], ["", "A mug."], [], [], ["", "A lamp."]], edit)
    assert [tuple(row.values()) for row in values(data)] == [
        ("Kitchen", "A mug."),
        ("Kitchen", "A pot."),
        ("", "A lamp."),
    ]


def test_a_formula_gives_its_stored_value():
    def edit(book, sheet):
        for row, value in enumerate(["A mug.", 0, 0.1 + 0.2, True, "EMPTY"], 1):
            sheet.write_formula(row, 1, "=Z1", None, value)

    data = workbook([["sku", "text"], *[["1"]] * 5], edit)
    as_excel_saves = patched(patched(data, "xl/workbook.xml", ' fullCalcOnLoad="1"', ""), SHEET, "EMPTY", "")
    assert [row["text"] for row in values(as_excel_saves)] == ["A mug.", "0", "0.3", "TRUE", ""]


def uncalculated():
    book = openpyxl.Workbook()
    for row in *TABLE[:2], ["=A2+1", "A pot."]:
        book.active.append(row)
    book.save(file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize(
    ("make", "kept", "cause"),
    [
        (uncalculated, "", "cell A3 holds a formula that was never calculated"),
        (lambda: workbook([*TABLE[:2], ["=A2+1", "A pot."]]), "", "cell A3 holds a formula that was never calculated"),
        (
            lambda: workbook(edit=lambda _, sheet: sheet.write_formula("A3", "=NA()", None, "#N/A")),
            "#N/A",
            "cell A3 shows the error #N/A",
        ),
    ],
)
def test_a_cell_without_a_value_fails_only_a_prompt_that_uses_it(rows_of, caplog, make, kept, cause):
    rows = rows_of({"a.xlsx": make()})
    assert rows.fields == [{"text": b"A mug."}, {"text": b"A pot."}]
    assert rows.kept["sku"].to_pylist() == ["007", kept]
    assert cause in caplog.text
    good, bad = (row["sku"] for row in rows_of({"a.xlsx": make()}, {"prompt.user": "{sku}: {text}"}).fields)
    assert good == b"007" and isinstance(bad, Unusable)
    assert bad.status == "invalid_input" and cause in bad.cause


def test_what_is_left_out_or_unseen_is_named(table_of, caplog):
    data = workbook(edit=lambda _, sheet: sheet.set_row(2, options={"hidden": True}), others={"Notes": [["Hello"]]})
    assert table_of(data) == CLEAN
    assert "only the sheet 'Products' is read, and not Notes" in caplog.text
    assert "1 row that is hidden or filtered out will be read too" in caplog.text


TWO_SHEETS = workbook(TABLE[:2], others={"Autumn 2024": TABLE})
TWO_HEADERS = workbook([["Text"], *TABLE])
COMPOUND_FILE = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(504)
STRICT = "http://purl.oclc.org/ooxml/officeDocument/relationships"


def test_the_job_can_name_the_sheet_and_the_header(table_of):
    assert table_of(TWO_SHEETS, {"input.sheet": "autumn 2024"}) == CLEAN
    assert table_of(TWO_HEADERS, {"input.header_row": 2}) == CLEAN
    hidden = workbook([], lambda book, _: book.worksheets()[1].hide(), others={"2024": TABLE})
    assert table_of(hidden, {"input.sheet": 2024}) == CLEAN
    with pytest.raises(JobError, match=r"only its hidden sheets hold data\. Name one in input\.sheet: 2024"):
        table_of(hidden)


@pytest.mark.parametrize(
    ("data", "overrides", "message"),
    [
        (TWO_SHEETS, {}, "several sheets have a column 'text'. Name one in input.sheet: Products, Autumn 2024"),
        (TWO_SHEETS, {"input.text_column": "body"}, "no sheet has a column 'body'. Set input.text_column"),
        (TWO_SHEETS, {"input.sheet": "Product"}, "no sheet 'Product'. Did you mean 'Products'"),
        (TWO_HEADERS, {}, "rows 1 and 2 .* input.header_row"),
        (workbook([["Text", "Spring list"], [], *TABLE]), {}, "rows 1 and 3 .* input.header_row"),
        (workbook(), {"input.header_row": 9}, "row 9 of the sheet 'Products' is blank"),
        (workbook([["Title"], ["sku", "body"], [1, "a"]]), {}, "columns are: sku, body.*input.header_row"),
        (workbook([["text", "text"], ["a", "b"]]), {}, "header in row 1 has two columns named 'text'"),
        (workbook([["text", "=A1"], ["a", "b"]]), {}, "in the header .* cell B1 holds a formula"),
        (workbook([]), {}, "no rows"),
        (workbook(TABLE[:1]), {}, "no rows"),
        (COMPOUND_FILE + "EncryptedPackage".encode("utf-16-le"), {}, "protected by a password"),
        (COMPOUND_FILE + "Workbook".encode("utf-16-le"), {}, r"old \.xls format.*save it as"),
        (b"sku,text\n1,a\n", {}, "may be CSV or HTML"),
        (b"", {}, "it is empty"),
        (workbook()[:2000], {}, "it is damaged"),
        (patched(workbook(), SHEET, "</sheetData>.*", ""), {}, "sheet 'Products' is damaged"),
        (
            patched(workbook(), "xl/_rels/workbook.xml.rels", 'http://[^"]*/2006/relationships(?=/)', STRICT),
            {},
            "Strict Open XML",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_ambiguous_or_unreadable_is_explained(table_of, data, overrides, message):
    with pytest.raises(JobError, match=message):
        table_of(data, overrides)


def test_other_spreadsheets_are_told_to_be_saved_again(tmp_path, rows_of):
    for paths in tmp_path / "in", tmp_path / "in" / "a.xls":
        with pytest.raises(JobError, match=r"save it as an Excel Workbook \(\.xlsx\)"):
            rows_of({"a.xls": COMPOUND_FILE}, {"input.paths": paths})


def test_a_key_for_sheets_is_not_ignored(rows_of):
    with pytest.raises(JobError, match=r"input\.header_row is only for \.xlsx files"):
        rows_of({"a.csv": "text\na\n"}, {"input.header_row": 2})


@pytest.mark.parametrize("path", ["", "*.xlsx"])
def test_a_workbook_that_is_open_in_excel_is_read_once(tmp_path, rows_of, caplog, path):
    files = {"a.xlsx": workbook(), "~$a.xlsx": b"\x03Ann", ".~lock.a.xlsx#": "Ann"}
    assert rows_of(files, {"input.paths": tmp_path / "in" / path}).kept.to_pylist() == CLEAN
    assert not caplog.messages


def test_a_run_keeps_its_sheet(tmp_path, job_with):
    put(tmp_path / "in", {"a.xlsx": TWO_SHEETS})
    first = start(job_with({"input.sheet": "Autumn 2024"}))
    put(tmp_path / "in", {"rewrites.csv": "text\na\n"})
    again = start(job_with({"input.sheet": "Autumn 2024"}))
    assert again.files == first.files and read(again).kept.to_pylist() == CLEAN
    with pytest.raises(JobError, match=r"was read with another input\.format, sheet"):
        start(job_with({"input.sheet": "Products"}))
