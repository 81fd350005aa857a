import csv
import json
import os
import shutil
from datetime import datetime
from decimal import Decimal

import pyarrow as pa
import pytest
from click.testing import CliRunner

from pipeline import JobError, status
from pipeline.cli.export import export_command as command
from pipeline.commands.export import export
from pipeline.config.fields import MOST_ROW_BYTES
from pipeline.driver.plan import plan_run
from pipeline.output.folder import OutputFolder
from pipeline.storage.files import locate
from pipeline.worker.loading import load_rewriter

from ..input.steps import put, start
from ..tables import write
from .runs import contents, finish, work


def test_a_run_on_documents_comes_back_as_documents(tmp_path, job_with):
    put(tmp_path / "in", {"a.md": "First.", "deep/é b.txt": "Second.", "huge.md": "x" * (MOST_ROW_BYTES + 1)})
    job = job_with({"workers.shard_rows": 3, "workers.kv_cache_mb": 8, "speculation.strategies": "none"})
    summary = status(work(job, load_rewriter))
    assert (summary["rows_done"], summary["rows_by_status"]["too_long"]) == (3, 1)
    export(tmp_path / "out", tmp_path / "rows.jsonl")
    rows = [json.loads(line) for line in (tmp_path / "rows.jsonl").read_text().splitlines()]
    assert "over the limit of 32 MB" in rows[2]["output_error"]
    result = CliRunner().invoke(command, [str(tmp_path / "out"), "--to", str(tmp_path / "new"), "--json"])
    assert (json.loads(result.stdout)["rows"], json.loads(result.stdout)["rows_left_out"]) == (2, 1)
    assert contents(tmp_path / "new") == {row["output_source"]["file"]: row["output"].encode() for row in rows[:2]}
    assert sorted(contents(tmp_path / "new")) == ["a.md", "deep/é b.txt"]


def test_a_folder_export_names_the_documents_that_need_a_look(tmp_path, job_with):
    blanks = {f"e{at:02}.md": "" for at in range(22)}
    put(tmp_path / "in", {"a.md": "fine", "b.md": "cut", "語.md": "chatty", **blanks})
    result = CliRunner(charset="cp1252").invoke(command, [finish(job_with()), "--to", str(tmp_path / "new")])
    lines = result.stdout.splitlines()
    assert lines[1:7] == [
        "Not fully rewritten: 1 file. --status ok leaves such files out.",
        "  b.md: truncated",
        "1 rewrite is flagged: 1 preamble.",
        r"  \u8a9e.md: ok, preamble",
        "Left out 22 rows with no rewrite or another status.",
        "  e00.md: empty_input",
    ]
    assert lines[-1].startswith("  and 2 more")


def test_json_lines_hold_every_kind_of_column(tmp_path, job_with):
    write(
        tmp_path / "in" / "a.parquet",
        text=pa.array(["é\u2028", ""], pa.string_view()),
        raw=[b"\xff", b"x"],
        nested=pa.StructArray.from_arrays([pa.array([b"\xff", b"x"]).view(pa.string()), [1, 2]], ["a", "b"]),
        at=[datetime(2024, 1, 31, 8), None],
        exact=pa.array([1, None], pa.timestamp("ns")),
        took=pa.array([-1500, None], pa.duration("ms")),
        price=[Decimal("0.000000110"), None],
        score=[float("nan"), 0.5],
    )
    result = export(finish(job_with()), tmp_path / "a.jsonl", status=["ok"])
    [row] = map(json.loads, (tmp_path / "a.jsonl").read_text().splitlines())
    assert (result["rows_by_status"], result["rows_left_out"]) == ({"ok": 1}, 1)
    assert [row[name] for name in ("output", "raw", "nested", "at", "price", "score")] == [
        *("É\u2028", "base64:/w==", {"a": "base64:/w==", "b": 1}, "2024-01-31T08:00:00", "0.000000110", None)
    ]
    assert (row["exact"], row["took"]) == ("1970-01-01T00:00:00.000000001", -1.5)


def test_no_cell_of_a_csv_is_a_formula(tmp_path, job_with):
    formulas, harmless = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", " =1", "\r=1"], ["-5", 'A,"B"\nC', "É=1"]
    write(tmp_path / "in" / "a.parquet", **{"text": formulas + harmless, "=name": range(-10, 0)})
    export(finish(job_with({"workers.shard_rows": 4})), tmp_path / "a.csv")
    with (tmp_path / "a.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    expected = [f"'{text}" for text in formulas] + harmless
    assert [row["output"] for row in rows] == [row["text"] for row in rows] == expected
    assert (rows[0]["'=name"], rows[9]["output_source.row"]) == ("-10", "9")


def test_rows_of_a_table_become_numbered_files_on_any_storage(tmp_path, job_with, bucket):
    write(tmp_path / "in" / "a.parquet", text=["x", "", "z"])
    export(finish(job_with()), f"{bucket}/new")
    folder = locate(f"{bucket}/new/a.parquet")
    assert {name: folder.join(name).read() for name in folder.names()} == {"00000000.txt": b"X", "00000002.txt": b"Z"}


def test_a_sources_name_cannot_lead_out_of_the_target(tmp_path, job_with):
    put(tmp_path / "in", {"a.md": "a", "b.md": "b"})
    folder, manifest = OutputFolder(str(tmp_path / "out")), start(job_with())
    names = "../../a.md", "/b.md"
    files = [file.model_copy(update={"name": name}) for file, name in zip(manifest.files, names, strict=True)]
    folder.write_manifest(manifest.model_copy(update={"files": tuple(files)}))
    export(finish(job_with()), tmp_path / "x" / "new")
    assert contents(tmp_path / "x") == {"new/__/__/a.md": b"A", "new/b.md": b"B"}


def test_nothing_is_replaced_or_left_out_unasked(tmp_path, job_with):
    put(tmp_path / "in", {"a.md": "a", "deep/b.md": "b"})
    output = finish(job_with({"workers.shard_rows": 1}))
    put(tmp_path, {"old.csv": "precious", "linked/keep.md": "precious", "far/b.md": "precious"})
    (tmp_path / "linked" / "deep").symlink_to(tmp_path / "far")
    before = contents(tmp_path)
    for target, options, message in (
        ("old.csv", {}, "exists.*--overwrite"),
        ("linked", {}, "holds files"),
        ("linked", {"overwrite": True}, "A link leads"),
        ("in", {"overwrite": True}, "part of the run's input"),
        ("out/a.csv", {}, "lies in the output folder"),
        ("a.xlsx", {}, "--format"),
        ("a.md", {}, "--format"),
        ("new", {"status": ["okay"]}, "Did you mean 'ok'"),
    ):
        with pytest.raises(JobError, match=message):
            export(output, tmp_path / target, **options)
    assert contents(tmp_path) == before
    (tmp_path / "out" / "part-00000001.parquet").unlink()
    with pytest.raises(JobError, match="1 of its 2 shards"):
        export(output, tmp_path / "new")
    assert export(output, tmp_path / "old.csv", partial=True, overwrite=True)["rows"] == 1


def test_the_rewrite_of_an_edited_source_is_left_out_and_named(tmp_path, job_with, caplog):
    put(tmp_path / "in", {"edited.md": "teh", "longer.md": "a", "same.md": "same", "gone.md": "gone"})
    output = finish(job_with())
    export(output, tmp_path / "earlier")
    put(tmp_path / "in", {"edited.md": "the", "longer.md": "a b", "same.md": "same"})
    (tmp_path / "in" / "gone.md").unlink()

    printed = CliRunner().invoke(command, [output, "--to", str(tmp_path / "new")]).stdout
    assert contents(tmp_path / "new") == {"same.md": b"SAME", "gone.md": b"GONE"}
    assert printed.splitlines()[1:] == ["Left out 2 rows of edited sources: edited.md, longer.md."]
    result = export(output, tmp_path / "rows.jsonl")
    assert (result["rows"], result["rows_left_out"], result["edited_sources"]) == (2, 2, ["edited.md", "longer.md"])
    assert "unnoticed: gone.md." in caplog.text
    export(output, tmp_path / "earlier", overwrite=True)
    assert "still has an older edited.md, longer.md" in caplog.text
    assert export(output, tmp_path / "all", include_edited=True)["rows"] == 4


@pytest.mark.parametrize("move", [shutil.move, shutil.copytree])
def test_an_edit_is_seen_in_a_project_that_has_moved(tmp_path, job_with, move):
    old, new = tmp_path / "old", tmp_path / "new"
    put(old / "in", {"a.md": "a", "b.md": "b"})
    finish(job_with({"input.paths": [old / "in"], "output.path": old / "out"}))
    move(old, new)
    put(new / "in", {"a.md": "edited"})
    assert export(new / "out", tmp_path / "rewrites")["edited_sources"] == ["a.md"]
    with pytest.raises(JobError, match="would lie in the input"):
        export(new / "out", new / "in" / "rewrites")
    with pytest.raises(JobError, match="part of the run's input"):
        export(new / "out", new / "in", overwrite=True)


def test_a_table_that_was_only_touched_is_exported_and_an_edited_one_gives_no_empty_file(tmp_path, job_with, caplog):
    file = write(tmp_path / "in" / "a.parquet", text=["x"], noise=[os.urandom(100_000)])
    output = finish(job_with())
    os.utime(file, (0, 0))
    assert export(output, tmp_path / "a.jsonl")["rows"] == 1 and "copied or written again" in caplog.text
    write(file, text=["y"])
    with pytest.raises(JobError, match=r"has been edited: a\.parquet.*--include-edited"):
        export(output, tmp_path / "a.jsonl", overwrite=True)
    assert json.loads((tmp_path / "a.jsonl").read_text())["output"] == "X"


@pytest.mark.parametrize(
    ("source", "path", "target", "is_read"),
    [
        ("a.md", "in", "in/new", True),
        ("a.md", "in", "link/new", True),
        ("a.md", "in/**/*.md", "in/deep/new", True),
        ("a.md", "i*", "in2/new", True),
        ("a.csv", "in", "in/new.jsonl", True),
        ("a.csv", "in/*.csv", "in/new.csv", True),
        ("a.csv", "in/*.csv", "in/new.jsonl", False),
        ("a.csv", "in/a.csv", "in/new.csv", False),
        ("a.md", "in/*.md", "in/new", False),
        ("a.md", "in", "in/_new", False),
        ("a.md", "in", "in/new.csv", False),
    ],
)
def test_an_export_is_refused_just_where_the_next_run_would_read_it(tmp_path, job_with, source, path, target, is_read):
    put(tmp_path / "in", {source: "text\nhello\n"})
    (tmp_path / "link").symlink_to(tmp_path / "in")
    job = job_with({"input.paths": [tmp_path / path]})
    output = finish(job)
    if is_read:
        with pytest.raises(JobError, match="would lie in the input"):
            export(output, tmp_path / target)
    else:
        assert export(output, tmp_path / target)["rows"] == 1
    assert plan_run(job).input.new_rows == 0
