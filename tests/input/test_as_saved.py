"""Files with the oddities that real programs and people leave in them."""

import csv
import io
import json
import math
import os

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline import JobError
from pipeline.storage.compression import zstd

from ..documents.test_prompts import codec_for, encoded
from ..tables import write
from ..tiny import make_tokenizer
from .steps import packs, put, read, start

TWO_LINES = b'{"text": "a"}\n{"text": "b"}\n'
SKIPPABLE = b"\x50\x2a\x4d\x18\x04\0\0\0size"


def lines(*rows):
    return "".join(f"{json.dumps(row)}\n" for row in rows)


@pytest.mark.parametrize(
    ("empty", "full", "filled"),
    [
        ({}, {"lang": "en"}, {"lang": None}),
        ({"n": 1, "in": {}}, {"n": 2, "in": {"lang": "en"}}, {"n": 1, "in": {"lang": None}}),
        ([{}, None], [{"lang": "en"}], [{"lang": None}, None]),
        ({}, "none", "{}"),
        ([{"in": {}}], None, [{"in": "{}"}]),
    ],
)
def test_an_empty_object_takes_the_keys_that_other_files_have(rows_of, empty, full, filled):
    blank = lines({"text": "a"}, *[{"text": "b", "meta": empty}] * 2000)
    for first, second in ("a.jsonl", "b.jsonl"), ("b.jsonl", "a.jsonl"):
        rows = rows_of({first: blank, second: lines({"text": "c", "meta": full})}, {"workers.shard_rows": 700})
        by_source = dict(zip(rows.sources, rows.kept["meta"].to_pylist(), strict=True))
        assert [by_source[first, row] for row in range(2001)] == [None, *[filled] * 2000]
        assert by_source[second, 0] == full


def test_a_later_file_may_have_empty_objects(tmp_path, job_with):
    write(tmp_path / "first.parquet", text=["a"], meta=[{"n": 1}])
    start(job_with({"input.paths": [tmp_path / "first.parquet"]}))
    put(tmp_path, {"later.jsonl": lines({"text": "b", "meta": {}})})
    job = job_with({"input.paths": [tmp_path / "first.parquet", tmp_path / "later.jsonl"]})
    assert read(start(job)).kept["meta"].to_pylist() == [{"n": 1}, {"n": None}]


def test_nan_is_a_missing_value(tmp_path, rows_of):
    missing = {"text": math.nan, "tags": math.nan}
    rows = rows_of({"a.jsonl": lines({"text": "NaN", "tags": ["x"]}, missing), "b.jsonl": lines(missing)})
    assert rows.kept.to_pydict() == {"text": ["NaN", None, None], "tags": [["x"], None, None]}

    write(tmp_path / "pandas" / "a.parquet", text=["x"])
    write(tmp_path / "pandas" / "b.parquet", text=pa.array([math.nan] * 2, pa.float64(), from_pandas=True))
    assert rows_of({}, {"input.paths": [tmp_path / "pandas"]}).kept["text"].to_pylist() == ["x", None, None]

    codec = codec_for(make_tokenizer(), "{text} {more}")
    assert codec.decode(encoded(codec, math.nan))[0].status == "empty_input"
    assert codec.decode(encoded(codec, "x", np.float32("nan")))[0].status == "invalid_input"


def test_a_file_that_was_only_touched_keeps_the_types_that_its_run_stored(tmp_path, job_with, monkeypatch):
    put(tmp_path / "in", {"a.jsonl": lines({"text": "a", "tags": ["x"]}, {"text": "b", "tags": math.nan})})
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("pipeline.storage.jsonl._DECODER", json.JSONDecoder())
        start(job_with())
    packs(tmp_path)[0].unlink()
    os.utime(tmp_path / "in" / "a.jsonl", (0, 0))
    assert read(start(job_with())).kept["tags"].to_pylist() == ['["x"]', None]


def test_half_a_surrogate_pair_fails_only_the_fields_that_hold_it(rows_of):
    files = {"a.jsonl": lines({"text": "😀", "doc": {"title": "T", "tags": ["Tea \ud83c"]}, "key \udf75": 1})}
    rows = rows_of(files, {"prompt.user": "{text} {doc.title}"})
    assert rows.fields == [{"text": "😀".encode(), "doc.title": b"T"}]
    assert rows.kept.to_pylist() == [{"text": "😀", "doc": {"title": "T", "tags": ["Tea \ufffd"]}, "key \ufffd": 1}]
    for field in "doc", "doc.tags":
        [row] = rows_of(files, {"prompt.user": f"{{text}} {{{field}}}"}).fields
        assert row[field].status == "invalid_input" and "'doc.tags' is not valid Unicode" in row[field].cause


def test_a_header_may_be_wrapped_and_hold_any_delimiter(rows_of):
    @settings(max_examples=25)
    @given(
        st.lists(st.text('a,;\t|"\n', max_size=5).map("<{}>".format), min_size=1, max_size=3, unique=True),
        st.sampled_from(",;\t|"),
    )
    def check(names, delimiter):
        header = delimiter.join('"{}"'.format(name.replace('"', '""')) for name in names)
        csv.writer(body := io.StringIO(), delimiter=delimiter).writerow([*names, "x"])
        rows = rows_of({"a.csv": f"\ufeff{header}{delimiter}text\r\n{body.getvalue()}"})
        assert rows.kept.to_pylist() == [{**dict(zip(names, names, strict=True)), "text": "x"}]

    check()
    assert rows_of({"a.csv": 'width";text\n5";x\n'}, {"input.delimiter": ";"}).kept.num_rows == 1


def long_window(data):
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 28})
    return compressor.compress(data) + compressor.flush()  # as a stream, whose size can't shrink the window


@pytest.mark.parametrize(
    "content",
    [
        lambda: SKIPPABLE + zstd.compress(TWO_LINES),
        lambda: b"".join(SKIPPABLE + zstd.compress(part) for part in (TWO_LINES[:9], TWO_LINES[9:])) + SKIPPABLE,
        lambda: SKIPPABLE + pa.compress(TWO_LINES, "lz4", asbytes=True),
        lambda: long_window(TWO_LINES),
    ],
)
def test_every_kind_of_frame_is_decompressed(rows_of, content):
    assert rows_of({"a.jsonl.zst": content()}).fields == [{"text": b"a"}, {"text": b"b"}]


@pytest.mark.parametrize(
    ("path", "format", "expected", "warned_of"),
    [
        ("*.md", "auto", ["_index.md", "page.md"], None),
        ("**/*.md", "auto", ["_index.md", "_posts/a.md", "page.md", "sub/_index.md"], None),
        ("", "auto", ["_index.md", "page.md", "sub/_index.md"], "_errors.csv, _posts"),
        ("sub/*.py", "text", ["__init__.py"], None),
        ("../tables", "auto", ["a.csv"], "_notes.txt"),
        ("../tables/*.csv", "auto", ["a.csv"], "_errors.csv"),
    ],
)
def test_an_underscore_hides_no_document_and_nothing_in_silence(
    tmp_path, rows_of, caplog, path, format, expected, warned_of
):
    put(tmp_path / "tables", dict.fromkeys(["a.csv", "_errors.csv", "_notes.txt", "_SUCCESS"], "text\nx\n"))
    names = "_index.md page.md .page.md _posts/a.md sub/_index.md sub/__init__.py _temporary/b.md _errors.csv _SUCCESS"
    rows = rows_of(dict.fromkeys(names.split(), "x"), {"input.paths": [tmp_path / "in" / path], "input.format": format})
    assert [name for name, _ in rows.sources] == expected
    assert warned_of in caplog.text if warned_of else not caplog.text
    assert "_SUCCESS" not in caplog.text


@pytest.mark.parametrize(
    ("exclude", "left_out"),
    [
        ("requirements.txt", "api/requirements.txt requirements.txt"),
        (["*.txt", "api/*.md"], "api/a.md api/requirements.txt requirements.txt"),
        ("./api/", "api/a.md api/requirements.txt api/v1/b.md"),
        ("in/api/**/*.md", "api/a.md api/v1/b.md"),
        ("**/v1/**", "api/v1/b.md"),
        (["in", "**/in/**", "age.md"], ""),  # the input's own folder, and part of a name
    ],
)
def test_exclude_leaves_files_out_without_a_warning(rows_of, caplog, exclude, left_out):
    names = ["api/a.md", "api/requirements.txt", "api/v1/b.md", "page.md", "requirements.txt"]
    rows = rows_of(dict.fromkeys(names, "x"), {"input.exclude": exclude})
    assert [name for name, _ in rows.sources] == [name for name in names if name not in left_out.split()]
    assert not caplog.text


@pytest.mark.parametrize(("exclude", "cause"), [("*", "that input.exclude leaves in"), ("**.md", "stands alone")])
def test_an_exclude_that_cannot_work_is_refused(rows_of, exclude, cause):
    with pytest.raises(JobError, match=cause):
        rows_of({"a.md": "x"}, {"input.exclude": exclude})
