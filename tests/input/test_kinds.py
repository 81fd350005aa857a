"""Which files of a folder are read, where it holds workbooks or compressed JSON."""

import gzip
import json
import lzma

import pytest

from pipeline import JobError
from pipeline.storage.compression import zstd

from .steps import put, start
from .test_xlsx import workbook

LINES = b'{"id": "1", "text": "a", "metadata": {"url": "x"}}\n{"id": "2", "text": "b"}\n'
CORPUS = gzip.compress(LINES)


@pytest.mark.parametrize(
    ("files", "read"),
    [
        ({"v1/a.json.gz": CORPUS, "README.md": "About."}, ["v1/a.json.gz"]),
        ({"a.json.zst": zstd.compress(LINES), "b.JSON.XZ": lzma.compress(LINES)}, ["a.json.zst", "b.JSON.XZ"]),
        ({"a.json.gz": CORPUS, "b.jsonl": LINES, "info.json": "{}"}, ["a.json.gz", "b.jsonl"]),
        ({"a.jsonl": LINES, "index.json.gz": gzip.compress(b"[\n1,\n2\n]")}, ["a.jsonl"]),
        ({"a.jsonl": LINES, "counts.json.gz": gzip.compress(b'{"rows": 2}')}, ["a.jsonl"]),
        ({"a.md": "A.", "b.json.gz": CORPUS, "c.xlsx": workbook()}, ["a.md"]),
        ({"a.csv": "text\na\n", "a.xlsx": workbook()}, ["a.csv"]),
        ({"a.xlsx": workbook(), "b.xlsm": workbook(), "README.md": "About."}, ["a.xlsx", "b.xlsm"]),
        ({"README.md": "About."}, ["README.md"]),
    ],
    ids=" ".join,
)
def test_a_folder_gives_one_kind_and_names_the_rest(rows_of, caplog, files, read):
    assert sorted({name for name, _ in rows_of(files).sources}) == read
    assert all(name in caplog.text for name in files.keys() - {*read, "README.md"})


def test_the_job_can_choose_workbooks(rows_of):
    rows = rows_of({"a.csv": "text\na\n", "a.xlsx": workbook()}, {"input.format": "xlsx"})
    assert rows.sources == [("a.xlsx", 0), ("a.xlsx", 1)]


def test_a_compressed_array_is_explained(rows_of):
    with pytest.raises(JobError, match="Put one whole object on each line"):
        rows_of({"a.json.gz": gzip.compress(b'[{"text": "a"}]')})


@pytest.mark.parametrize("on_new", ["add", "refuse"])
@pytest.mark.parametrize(("name", "content"), [("a.jsonl", LINES), ("a.csv", "text\na\n"), ("README.md", "A.")])
def test_an_earlier_releases_run_goes_on_without_the_files_that_it_passed_by(tmp_path, job_with, name, content, on_new):
    put(tmp_path / "in", {name: content})
    (tmp_path / "more").mkdir()
    job = job_with({"input.paths": [tmp_path / "in", tmp_path / "more"], "input.on_new": on_new})
    first = start(job)
    stored = tmp_path / "out" / "_redraft" / "manifest.json"
    manifest = json.loads(stored.read_text())
    assert manifest["files"][0]["source"][0].pop() is None  # a dialect had no layout
    stored.write_text(json.dumps(manifest))
    put(tmp_path, {"in/b.xlsx": workbook(), "in/c.json.gz": CORPUS, "more/d.xlsx": b"", "more/e.json.gz": b"[]"})
    assert start(job).files == first.files


def test_a_corpus_may_grow(tmp_path, job_with):
    put(tmp_path / "in", {"a.json.gz": CORPUS})
    start(job_with())
    put(tmp_path / "in", {"b.json.gz": CORPUS})
    assert [file.name for file in start(job_with()).files] == ["a.json.gz", "b.json.gz"]
