"""Parquet, compressed tables, and the choice of rows and columns."""

import csv
import gzip
import json
import lzma
from datetime import datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline import JobError, export
from pipeline.commands.export import parquet
from pipeline.driver.plan import plan_run
from pipeline.storage.compression import zstd
from pipeline.storage.files import locate

from ..tables import write
from ..test_stored import SAMPLES
from .runs import contents, finish, json_lines, printed_by_export

TEXTS = ["fine", "cut", "chatty", "", "+new", "é"]


@pytest.fixture
def run(tmp_path, job_with):
    """Six rows in three shards."""
    columns = {"id": range(6), "text": TEXTS, "Size, cm": [Decimal("1.50")] * 6, "at": [datetime(2024, 1, 31)] * 6}
    write(tmp_path / "in" / "a.parquet", **columns, meta=[{"url": f"u{row}"} for row in range(6)])
    return finish(job_with({"workers.shard_rows": 2}))


def csv_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    ("arguments", "file"),
    [(["rows.parquet"], "rows.parquet"), (["rows", "--format", "parquet"], "rows/part-00000000.parquet")],
)
def test_parquet_has_the_runs_rows_and_types_without_its_footer(run, tmp_path, arguments, file):
    name, *options = arguments
    assert "Wrote 6 rows" in printed_by_export(run, "--to", tmp_path / "new" / name, *options)
    assert list(contents(tmp_path / "new")) == [file]
    assert pq.read_table(tmp_path / "new" / name).equals(pq.read_table(run))
    assert b"redraft" not in pq.read_metadata(tmp_path / "new" / file).metadata


def test_a_large_folder_has_several_parts_and_a_smaller_export_leaves_none_behind(run, tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_GROUP_BYTES", 1)
    monkeypatch.setattr(parquet, "_PART_BYTES", 1)
    rows = tmp_path / "rows"
    export(run, rows, format="parquet")
    assert len(contents(rows)) == 3 and pq.read_table(rows)["id"].to_pylist() == list(range(6))

    (rows / "_notes.txt").write_text("mine")
    assert export(run, rows, format="parquet", status=["error"], overwrite=True)["rows"] == 0
    assert sorted(contents(rows)) == ["_notes.txt", "part-00000000.parquet"]
    assert pq.read_table(rows).equals(pq.read_table(run)[:0])


def test_parquet_and_its_card_go_to_a_bucket(run, bucket):
    export(run, f"{bucket}/rows", card=True)
    folder = locate(f"{bucket}/rows")
    assert sorted(folder.names()) == ["README.md", "part-00000000.parquet"]
    assert pq.read_table(pa.BufferReader(folder.join("part-00000000.parquet").read())).equals(pq.read_table(run))


@pytest.mark.parametrize(
    ("name", "format", "plain", "module"),
    [
        ("a.jsonl.gz", None, "a.jsonl", gzip),
        ("a.jsonl.gz", "jsonl", "a.jsonl", gzip),
        ("a.json.GZ", None, "a.jsonl", gzip),
        ("a.jsonl.zst", None, "a.jsonl", zstd),
        ("a.csv.xz", None, "a.csv", lzma),
    ],
)
def test_a_table_is_compressed_as_named(run, tmp_path, name, format, plain, module):
    export(run, tmp_path / name, format=format)
    export(run, tmp_path / plain)
    assert module.decompress((tmp_path / name).read_bytes()) == (tmp_path / plain).read_bytes()


def test_a_name_that_ends_in_a_slash_is_a_folder(run, tmp_path):
    export(run, f"{tmp_path}/rows/", format="jsonl")
    assert len(json_lines(tmp_path / "rows" / "data.jsonl")) == 6


def test_flagged_rows_and_other_statuses_are_left_out_on_request_and_counted(run, tmp_path):
    assert export(run, tmp_path / "a.parquet", unflagged=True)["rows_left_out"] == 1
    assert pq.read_table(tmp_path / "a.parquet")["id"].to_pylist() == [0, 1, 3, 4, 5]
    printed = printed_by_export(run, "--to", tmp_path / "a.jsonl", "--unflagged", "--status", "ok")
    assert [row["id"] for row in json_lines(tmp_path / "a.jsonl")] == [0, 4, 5]
    assert printed.splitlines()[1:] == [
        "Left out 3 rows with another status, or with flags.",
        "  a.parquet, row 1: truncated",
        "  a.parquet, row 2: ok, preamble",
        "  a.parquet, row 3: empty_input",
    ]


@pytest.mark.parametrize(
    ("typed", "names"),
    [
        (["output,id"], ["output", "id"]),
        (["ID, Output ,", "id"], ["id", "output"]),
        (["Size, cm", "meta.url,output_source.row"], ["Size, cm", "meta.url", "output_source.row"]),
    ],
)
def test_columns_come_as_chosen_in_every_format(run, tmp_path, typed, names):
    for name in "a.parquet", "a.jsonl", "a.csv":
        printed_by_export(run, "--to", tmp_path / name, "--unflagged", *(f"--columns={own}" for own in typed))
    tables = pq.read_table(tmp_path / "a.parquet").to_pylist(), json_lines(tmp_path / "a.jsonl")
    first = {"id": "0", "output": "FINE", "Size, cm": "1.50", "meta.url": "u0", "output_source.row": "0"}
    for rows in *tables, csv_rows(tmp_path / "a.csv"):
        assert len(rows) == 5
        assert [(name, str(value)) for name, value in rows[0].items()] == [(name, first[name]) for name in names]


def test_a_csv_counts_what_it_escaped_and_can_leave_it_as_it_is(run, tmp_path):
    assert "Put a ' before 2 cells" in printed_by_export(run, "--to", tmp_path / "safe.csv")
    result = json.loads(printed_by_export(run, "--to", tmp_path / "raw.csv", "--no-escape-formulas", "--json"))
    safe, raw = (csv_rows(tmp_path / name)[4] for name in ("safe.csv", "raw.csv"))
    assert (safe["text"], safe["output"], raw["text"], raw["output"]) == ("'+new", "'+NEW", "+new", "+NEW")
    assert result["cells_escaped"] == 0


def test_options_that_do_not_fit_are_refused_before_anything_is_written(run, tmp_path):
    before = contents(tmp_path)
    for target, options, message in (
        ("a.csv", {"columns": "id,ouput"}, "no such column. Did you mean 'output'"),
        ("a.csv", {"columns": ","}, "names no column"),
        ("new", {"columns": "id"}, "--columns is for tables"),
        ("a.patch", {"card": True}, "--card is for tables"),
        ("a.jsonl", {"escape_formulas": False}, "is for CSV"),
        ("a.parquet.gz", {"format": "parquet"}, "Leave out the .gz"),
        ("a.jsonl.lz4", {}, "can't write .lz4"),
        ("a.gz", {}, "--format"),
        ("a.csv", {"format": "parquet"}, "no name for parquet"),
        ("in/b.parquet", {}, "would lie in the input"),
        ("in/new", {"format": "parquet"}, "would lie in the input"),
        ("out", {"format": "parquet", "overwrite": True}, "lies in the output folder"),
    ):
        with pytest.raises(JobError, match=message):
            export(run, tmp_path / target, **options)
    assert contents(tmp_path) == before


def test_another_runs_parts_are_never_replaced(run, tmp_path, job_with):
    job = job_with({"output.path": tmp_path / "other"})
    with pytest.raises(JobError, match="output folder of another run"):
        export(run, finish(job), format="parquet", overwrite=True)
    assert len(plan_run(job).inventory.finished) == 1


@pytest.mark.parametrize(("sample", "rows"), [("format-1", 12), ("format-2", 6)])
def test_a_run_of_an_earlier_release_becomes_a_data_set(tmp_path, sample, rows):
    run = SAMPLES / sample / "run"
    result = export(run, tmp_path / "rows", card=True, unflagged=True, partial=True, include_edited=True)
    assert pq.read_table(tmp_path / "rows" / "part-00000000.parquet").num_rows == result["rows"]
    assert result["rows"] + result["rows_left_out"] == rows
    assert ("### Retry 1" in (tmp_path / "rows" / "README.md").read_text()) == (sample == "format-2")
