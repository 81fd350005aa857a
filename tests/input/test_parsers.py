"""pyarrow and Python share the parsing of a table: they must agree, and a broken line must cost only its own row."""

import csv
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline import JobError
from pipeline.storage.delimited import DelimitedParser
from pipeline.storage.files import locate
from pipeline.storage.formats import Dialect, Malformed
from pipeline.storage.jsonl import JsonLinesParser
from pipeline.storage.sources import FAULT, read_batches, scan

PARSERS = DelimitedParser, JsonLinesParser
LINE_ENDS = st.sampled_from(["\n", "\r\n", "\r"])
TEXTS = st.text(st.sampled_from('aaa é,;"\n\r\t\xa0\ufeff'), max_size=4)
NUMBERS = st.sampled_from([0, 7, -(2**53) - 1, 2**63, -(2**63), 0.1, 1e300, float("nan"), float("inf"), None])
VALUES = NUMBERS | st.sampled_from([True, "2024-05-17", "\ud83c", {}, [], [1], [None], {"a": 2**60}, {"b": [0.5]}])
ODD_JSON = [
    "",
    " ",
    "{}{}",
    '{"a":',
    "1}",
    "[1]",
    '\ufeff{"a": 1}',
    '{"a": 1, "a": 2}',
    '{"a": Inf}',
    '{"t": "\udce9"}',
]
ODD_CSV = [
    "",
    " ",
    ",,",
    " ,\xa0,",
    '5",x,',
    '"a"b,c,',
    '"cut',
    'end",x,',
    "x",
    "a,b,,",
    "a,b,c,d",
    "\udce9,b,",
    "\0,b,",
]


def parsed(content, format, *, quoting=True):
    """The schema and the rows, or the cause of a refusal."""
    file = locate("memory://parsed")
    file.fs.pipe_file(file.path, content.encode(errors="surrogateescape"))
    dialect = Dialect(format, "utf-8", None, quoting)
    try:
        found = scan(file, dialect)
    except Malformed as error:
        return str(error)
    rows = [row for batch in read_batches(file, dialect, found.schema) for row in batch.to_pylist()]
    assert len(rows) == found.rows
    return found.schema, found.large, rows


def assert_parsers_agree(content, format, block_bytes, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pipeline.storage.records._MOST_BROKEN_SHARE", 1)
        patch.setattr("pipeline.storage.records._SMALL_BLOCK_BYTES", block_bytes)
        patch.setattr("pipeline.storage.lines.BLOCK_BYTES", block_bytes)
        patch.setattr("pipeline.storage.lines._SLICE_BYTES", 5)
        shared = parsed(content, format, **options)
        for parser in PARSERS:
            patch.setattr(parser, "parse_block", lambda *_: None)
        assert shared == parsed(content, format, **options)


def csv_line(cells):
    csv.writer(line := io.StringIO()).writerow(cells)
    return line.getvalue().removesuffix("\r\n")


@settings(max_examples=200)
@given(
    st.lists(
        st.fixed_dictionaries({}, optional={"t": TEXTS, "a": VALUES, "n": NUMBERS}).map(json.dumps)
        | st.sampled_from(ODD_JSON),
        max_size=12,
    ),
    LINE_ENDS,
    st.integers(2, 60),
)
def test_both_parsers_read_json_lines_alike(lines, line_end, block_bytes):
    assert_parsers_agree(line_end.join(lines), "jsonl", block_bytes)


@settings(max_examples=200)
@given(
    st.sampled_from(["a,b,c", "a,b,", ",b,c", "a"]),
    st.lists(st.tuples(TEXTS, TEXTS, TEXTS) | st.sampled_from(ODD_CSV), max_size=12),
    LINE_ENDS,
    st.integers(2, 60),
    st.booleans(),
)
def test_both_parsers_read_csv_alike(header, rows, line_end, block_bytes, quoting):
    lines = [row if isinstance(row, str) else csv_line(row[: header.count(",") + 1]) for row in rows]
    assert_parsers_agree(line_end.join([header, *lines]), "csv", block_bytes, quoting=quoting)


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_pyarrow_reads_nearly_all_of_a_clean_file(monkeypatch, line_end):
    in_python = []
    for parser in PARSERS:
        monkeypatch.setattr(
            parser, "parse_record", lambda own, real=parser.parse_record: in_python.append(1) or real(own)
        )
    rows = [{"id": 2**60 + row, "day": "2024-05-17", "meta": {}, "text": f'"é",\n{row}'} for row in range(6000)]
    texts = [row["text"] for row in rows]
    for format, lines in (
        ("jsonl", [*map(json.dumps, rows), ""]),
        ("csv", [",text,", *(csv_line([row, text, ""]) for row, text in enumerate(texts)), ",,"]),
    ):
        in_python.clear()
        assert [row["text"] for row in parsed(line_end.join(lines), format)[2]] == texts
        assert 0 < len(in_python) < 1200  # of 12,000, in two passes


@pytest.mark.parametrize(
    ("format", "broken", "cause"),
    [
        ("jsonl", '{"id": "x", "text": "cu', "line {} is not JSON"),
        ("jsonl", '{"text": "a"} {"text": "b"}', "line {} is not JSON"),
        ("jsonl", "null", "line {} is not a JSON object"),
        ("jsonl", '{"text": "caf\udce9"}', "line {} is not utf-8"),
        ("csv", "x,a, b", "line {} has 3 values"),
        ("csv", "Total: 5", "line {} has 1 value"),
        ("csv", "x,caf\udce9", "line {} is not utf-8"),
        ("csv", 'x,"a"b', "starts on line {} don't pair up"),
        ("csv", 'x,"cu', "starts on line {} don't pair up"),
        ("csv", 'x,"He said "no",\nand so, it\n\nended."', "starts on line {} don't pair up"),
    ],
)
def test_a_broken_line_is_one_failed_row_wherever_it_stands(format, broken, cause):
    @settings(max_examples=6)
    @given(st.integers(0, 900), LINE_ENDS, st.sampled_from(["Plain", 'A "quote", too']))
    def check(at, line_end, text):
        rows = [{"id": str(row), "text": text} for row in range(900)]
        header = ["id,text"] if format == "csv" else []
        lines = [csv_line(row.values()) if header else json.dumps(row) for row in rows]
        read = parsed(line_end.join([*header, *lines[:at], broken, *lines[at:]]), format)[2]
        fault = read.pop(at)[FAULT.name]
        assert fault["status"] == "invalid_input" and cause.format(len(header) + at + 1) in fault["cause"]
        assert [{"id": row["id"], "text": row["text"]} for row in read] == rows

    check()


def test_a_stray_quote_swallows_no_rows_however_many_follow(monkeypatch):
    monkeypatch.setattr("pipeline.storage.records.MOST_ROW_BYTES", 1000)
    rows = parsed('id,text\n0,"cu\n' + "1,a\n" * 2000 + '2,"b"\n', "csv")[2]
    assert [row["text"] for row in rows] == [None, *"a" * 2000, "b"]


def test_broken_rows_are_announced(rows_of, caplog):
    good = '{"text": "a"}\n' * 10
    rows = rows_of({"a.jsonl": good, "b.jsonl": f"{good}{{\n{good}}}"})
    assert [at for at, row in enumerate(rows.fields) if row["text"] != b"a"] == [20, 31]
    assert "2 rows are broken in b.jsonl" in caplog.text and "line 11 is not JSON" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", json.dumps([{"text": "a"}] * 500, indent=1), "line 1 is not JSON"),
        ("a.jsonl", "{'text': 'a'}" + "\n" * 9, "line 1 is not JSON"),
        ("a.csv", "A title\nid,text\n" + "1,a\n" * 500, "line 2 has 2 values"),
        ("a.csv", "id,text\n" + "1,a\n2,b, and c\n" * 500, "line 3 has 3 values"),
        ("a.csv", "id,text\n" + '1,"a "b" c\n' * 500, "line 2 don't pair up"),
        ("a.csv", ("id,text\n" + ("1,a\n" * 99 + "2,café\n") * 5).encode("cp1252"), "line 101.*input.encoding"),
        ("a.csv", "id,text\n1,a\n".encode("utf-16-le"), "line 1 is not utf-8"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_file_that_is_broken_throughout_is_refused(rows_of, name, content, message):
    with pytest.raises(JobError, match=message):
        rows_of({name: content})
