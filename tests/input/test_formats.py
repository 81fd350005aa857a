"""Input in other formats than parquet, from their discovery to a shard's rows."""

import bz2
import csv
import gc
import gzip
import io
import json
import lzma
import shutil
import tracemalloc
from decimal import Decimal

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline import Job, JobError, RedraftError
from pipeline.cluster.placement import WorkerLayout
from pipeline.config.fields import MOST_ROW_BYTES
from pipeline.driver.plan import plan_run
from pipeline.input import discovery
from pipeline.input import reader as reading
from pipeline.input.reader import ShardReader
from pipeline.input.sample import take_sample
from pipeline.output.folder import OutputFolder
from pipeline.output.manifest import encode_schema
from pipeline.storage.parquet import ParquetBuffer

from ..conftest import SHARED
from ..tables import sentences, write
from .steps import packs, put, read, start

PARQUET_FILES = SHARED / "parquet-files"
ROWS = [{"id": "007", "text": 'Café, "open"\nlate'}, {"id": "1e3", "text": "NA"}]
CSV = 'id,text\n007,"Café, ""open""\nlate"\n1e3,NA\n'
JSONL = "".join(f"{json.dumps(row)}\n" for row in ROWS)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV),
        ("a.CSV", f"\ufeff\n{CSV},\n\n"),
        ("a.csv", CSV.encode("utf-16")),
        ("a.csv", CSV.encode("utf-32")),
        ("a.csv", 'sep=;\r\n id ;text;\r\n007;"Café, ""open""\nlate";\r\n1e3;NA;'),
        ("a.csv", 'id, text\r007, "Café, ""open""\nlate"\r1e3, NA\r'),
        ("a.tsv", 'id\ttext\n007\t"Café, ""open""\nlate"\n1e3\tNA\n'),
        ("a.csv.gz", gzip.compress(CSV.encode())),
        ("a.tsv", CSV),
        ("a.csv.gz", CSV),
        ("a.csv.bz2", bz2.compress(CSV.encode())),
        ("a.jsonl", f"\ufeff{JSONL}\n \n".replace("\n", "\r\n")),
        ("a.ndjson.xz", lzma.compress(JSONL.encode())),
        ("a.jsonl.zst", pa.compress(JSONL.encode(), "zstd", asbytes=True)),
        ("a.jsonl.lz4", pa.compress(JSONL.encode(), "lz4", asbytes=True)),
    ],
    ids=lambda value: value if str(value).startswith("a.") else "",
)
def test_a_table_gives_the_same_rows_however_it_was_saved(rows_of, name, content):
    rows = rows_of({name: content, "README.md": "About the data."})
    assert rows.kept.to_pylist() == ROWS
    assert rows.sources == [(name, 0), (name, 1)]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.csv": "id,text\n1,a\n2,b, and c\n"}, "line 3 has 3 values, but the header on line 1 has 2"),
        ({"a.csv": "id,text\n1,a\nb\n"}, "line 3 has 1 value,"),
        ({"a.csv": 'id,text\n1,"a\n2,b\n'}, "starts on line 2 don't pair up"),
        ({"a.csv": "text,text\na,b\n"}, "two columns named 'text'"),
        ({"a.csv": "1,a\n2,b\n"}, "first line must name the columns"),
        ({"a.csv": CSV.encode("cp1252")}, "line 2 is not utf-8 text.*input.encoding"),
        ({"a.csv.gz": gzip.compress(CSV.encode())[:-12]}, r"a\.csv\.gz as CSV.*ended"),
        ({"a.jsonl": JSONL + '{"text": "cut'}, "line 3 is not JSON"),
        ({"a.jsonl": json.dumps(ROWS)}, "line 1 is not a JSON object"),
        ({"a.jsonl": "[" * 100_000}, "nests too deeply"),
        ({"a.jsonl": '{"text": "a", "n": 9007199254740993}', "b.jsonl": '{"text": "b", "n": 0.5}'}, "can't hold"),
        ({"a.csv": CSV, "b.md": "Text."}, "both tables.*input.format"),
        ({"a.csv": "id,text\n", "b.jsonl": ""}, r"no rows.*a\.csv, b\.jsonl"),
        ({"a.rst": "Text."}, r"It has a\.rst.*input\.format"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_its_cause(tmp_path, rows_of, files, message):
    with pytest.raises(JobError, match=message):
        rows_of(files)
    assert not (tmp_path / "out").exists()


def test_a_document_in_another_encoding_is_named_before_any_work(rows_of, caplog):
    rows_of({"new.md": "Café", "old.md": "Café".encode("cp1252")})
    assert "In old.md, the file is not utf-8 text; save it as UTF-8, or set input.encoding." in caplog.text


def test_settings_say_what_a_file_cannot(tmp_path, rows_of):
    assert rows_of({"a.csv": CSV.encode("cp1252")}, {"input.encoding": "Windows-1252"}).kept.to_pylist() == ROWS
    told = {"input.paths": [tmp_path / "in" / "*.dat"], "input.format": "csv", "input.delimiter": "^"}
    rows = rows_of({"a.dat": 'id^text\n1^"Hi," he said\n'}, told | {"input.quoting": False})
    assert rows.fields == [{"text": b'"Hi," he said'}]
    assert rows_of({"a.csv": CSV, "b.md": "Text."}, {"input.format": "text"}).sources == [("b.md", 0)]


TEXTS = st.text(st.sampled_from('a é,;"\n\r\t\0\u2028'))
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner),
    max_leaves=6,
)


def holds(stored, value):
    if isinstance(stored, str) and not isinstance(value, str):
        return json.loads(stored) == value
    if isinstance(value, dict):
        return value.keys() <= stored.keys() and all(holds(inner, value.get(key)) for key, inner in stored.items())
    if isinstance(value, list):
        return all(holds(*pair) for pair in zip(stored, value, strict=True))
    return stored == value


def test_no_value_is_lost(rows_of):
    @settings(max_examples=30)
    @given(st.lists(st.tuples(TEXTS, VALUES), min_size=1, max_size=5))
    def check(pairs):
        lines = "\n".join(json.dumps({"text": text, "more": more}, ensure_ascii=False) for text, more in pairs)
        rows = rows_of({"a.jsonl": lines})
        assert [row["text"].decode() for row in rows.fields] == [text for text, _ in pairs]
        assert holds(rows.kept["more"].to_pylist(), [more for _, more in pairs])
        csv.writer(table := io.StringIO()).writerows([("id", "text"), *enumerate(text for text, _ in pairs)])
        assert rows_of({"a.csv": table.getvalue()}).fields == rows.fields

    check()


def test_json_files_may_differ_and_text_may_be_nested(rows_of):
    files = {"a.jsonl": '{"doc": {"body": "x", "n": 1}}', "b.jsonl": '{"id": 2, "doc": {"tag": "t", "body": "y"}}'}
    rows = rows_of(files | {"empty.jsonl": ""}, {"input.text_column": "doc.body", "prompt.user": "{doc.body}"})
    assert rows.fields == [{"doc.body": b"x"}, {"doc.body": b"y"}]
    assert rows.kept.to_pylist()[1] == {"doc": {"body": "y", "n": None, "tag": "t"}, "id": 2}


def test_documents_keep_their_bytes_and_a_bad_one_fails_alone(rows_of):
    rows = rows_of({"a [1]/é b.md": "\ufeff# A\r\n", "b.txt": b"caf\xe9", "c.md": "", "d.png": b"\x89PNG"})
    assert rows.sources == [("a [1]/é b.md", 0), ("b.txt", 0), ("c.md", 0)]
    first, second, third = (row["text"] for row in rows.fields)
    assert (first, second.status, third) == (b"# A\r\n", "invalid_input", b"")
    first, second = (row["text"] for row in rows_of({"a.jsonl": '{"text": "\\ud83d"}\n{"text": "x"}'}).fields)
    assert (first.status, second) == ("invalid_input", b"x")


def test_a_row_over_the_limit_is_too_long_and_never_held_whole(tmp_path, rows_of, job_with, monkeypatch):
    write(tmp_path / "big.parquet", text=["a", "x" * (MOST_ROW_BYTES + 1), "b"])
    results = [rows_of({}, {"input.paths": [tmp_path / "big.parquet"]})]
    monkeypatch.setattr("pipeline.storage.records.MOST_ROW_BYTES", 1 << 16)
    huge = 'a ""quoted"" line,\n'.ljust(500) * 40_000
    for files in (
        {"a.csv": f'text\na\n"{huge}"\nb\n'},
        {"a.jsonl": "\n".join(json.dumps({"text": text}) for text in ("a", huge, "b"))},
        {"a.md": "a", "b.md": huge, "c.md": "b"},
    ):
        results.append(rows_of(files))
        tracemalloc.start()
        discovery.discover_input(job_with())
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak < len(huge) * 0.6
    for rows in results:
        first, second, third = (row["text"] for row in rows.fields)
        assert (first, second.status, third) == (b"a", "too_long", b"b")


def test_a_column_is_matched_whatever_its_case_and_spaces(tmp_path, job_with):
    write(tmp_path / "in" / "a.parquet", **{"Text ": ["x"], "Old Name": ["y"]})
    manifest = start(job_with({"prompt.user": "{TEXT} {old name} { text }", "output.keep_columns": []}))
    assert read(manifest).fields == [{"text": b"x", "Old Name": b"y"}]


def test_files_that_spell_a_column_differently_share_it(tmp_path, job_with, rows_of):
    files = {"a.csv": "ID,Text\n1,x\n", "b.jsonl": '{"text": "y", "id": 2}', "c.csv": "TEXT \nz\n"}
    assert rows_of(files).kept.to_pydict() == {"ID": ["1", None, None], "Text": list("xyz"), "id": [None, 2, None]}
    assert rows_of(files, {"output.keep_columns": ["text"]}).kept.to_pydict() == {"Text": list("xyz")}
    put(tmp_path / "in", {"later.csv": "tExt\nw\n"})
    assert read(start(job_with({"output.keep_columns": ["text"]}))).kept["Text"].to_pylist() == list("xyzw")
    with pytest.raises(JobError, match="can't hold"):
        rows_of({"a.jsonl": '{"text": "a", "n": 0.5}', "b.jsonl": '{"text": "b", "N": 9007199254740993}'})


def test_a_run_that_stored_both_spellings_keeps_both(tmp_path, job_with):
    put(tmp_path / "in", {"a.csv": "Text\nx\n", "b.csv": "text\ny\n"})
    both = encode_schema(pa.schema({"Text": pa.string(), "text": pa.string()}))
    OutputFolder(str(tmp_path / "out")).write_manifest(start(job_with()).model_copy(update={"kept_columns": both}))
    assert read(start(job_with())).kept.to_pydict() == {"Text": ["x", None], "text": [None, "y"]}


def test_categories_of_several_files_fit_one_part_and_keep_their_order(tmp_path, job_with):
    names = [[f"{file}{at}" for at in range(100)] for file in "ab"]
    for own in names:
        kinds = pa.DictionaryArray.from_arrays(pa.array(range(99, -1, -1), pa.int8()), own, ordered=True)
        write(tmp_path / "in" / f"{own[0]}.parquet", text=sentences(100), kind=kinds)
    kept = read(start(job_with())).kept
    assert kept["kind"].chunk(0).dictionary.to_pylist() == names[0]
    assert (
        pq.read_table(pa.BufferReader(ParquetBuffer(kept).finish({})))["kind"].to_pylist()
        == names[0][::-1] + names[1][::-1]
    )


@pytest.mark.parametrize(
    "nest",
    [
        lambda kinds: pa.StructArray.from_arrays([kinds], ["kind"]),
        lambda kinds: pa.ListArray.from_arrays(range(101), kinds),
        lambda kinds: pa.LargeListArray.from_arrays(range(101), kinds),
        lambda kinds: pa.FixedSizeListArray.from_arrays(kinds, 1),
        lambda kinds: pa.MapArray.from_arrays(range(101), ["key"] * 100, kinds),
    ],
)
def test_nested_categories_of_several_files_fit_one_part(tmp_path, job_with, nest):
    values = []
    for file in "ab":
        nested = nest(
            pa.DictionaryArray.from_arrays(pa.array(range(100), pa.int8()), [f"{file}{at}" for at in range(100)])
        )
        write(tmp_path / "in" / f"{file}.parquet", text=sentences(100), nested=nested)
        values += nested.to_pylist()
    part = ParquetBuffer(read(start(job_with())).kept).finish({})
    assert pq.read_table(pa.BufferReader(part))["nested"].to_pylist() == values


def test_decimals_are_not_rounded_to_suit_another_file(tmp_path, job_with):
    write(tmp_path / "in" / "a.parquet", text=["x"], price=[Decimal("1.000000000000000000001")])
    write(tmp_path / "in" / "b.parquet", text=["y"], price=[0.5])
    with pytest.raises(JobError, match="Give it one type"):
        start(job_with())


def test_what_a_table_writer_leaves_behind_is_named(tmp_path, job_with, caplog):
    put(tmp_path / "in", {"a.parquet": "", "_delta_log/0.json": "{}"})
    with pytest.raises(JobError, match="it is empty"):
        start(job_with())
    write(tmp_path / "in" / "b.parquet", text=["x"])
    assert read(start(job_with())).sources == [("b.parquet", 0)]
    assert "no rows in 1 file of the input: a.parquet" in caplog.text
    assert "Delta table" in caplog.text


def test_a_missing_input_says_how_its_path_was_read(tmp_path):
    put(tmp_path, {"job.yaml": "input: {paths: data}\nmodel: {name: m}\nprompt: {user: '{text}'}\noutput: {path: out}"})
    for overrides, ending in (
        ({}, r"relative path in .*job\.yaml starts at that file's folder"),
        ({"input.paths": tmp_path / "data"}, r"matches no file\.$"),
        ({"input.paths": "$DATA/in"}, r"write \$\{DATA\}"),
    ):
        with pytest.raises(JobError, match=ending):
            discovery.discover_input(Job.load(tmp_path / "job.yaml", overrides))


def test_hive_folders_are_columns_of_text(tmp_path, job_with):
    write(tmp_path / "in" / "id=007" / "city=S%C3%A3o%20Paulo" / "a.parquet", text=["x"])
    write(tmp_path / "in" / "id=8" / "city=__HIVE_DEFAULT_PARTITION__" / "a.parquet", text=["y"], id=["own"])
    rows = read(start(job_with({"prompt.user": "{id} {text}"})))
    assert rows.kept.to_pylist() == [
        {"text": "x", "id": "007", "city": "São Paulo"},
        {"text": "y", "id": "own", "city": None},
    ]
    assert rows.fields[0] == {"text": b"x", "id": b"007"}


def test_a_run_without_partition_columns_takes_new_partitions(tmp_path, job_with):
    write(tmp_path / "in" / "a.parquet", text=["x"])
    start(job_with())
    write(tmp_path / "in" / "day=2" / "a.parquet", text=["y"])
    assert read(start(job_with())).kept.to_pylist() == [{"text": "x"}, {"text": "y"}]


def test_strays_beside_parquet_stay_out_unless_typed(tmp_path, job_with):
    write(tmp_path / "in" / "000_0", text=["x"])
    put(tmp_path / "in", {"a.csv": CSV, "b.jsonl": JSONL, "notes.md": "Text."})
    names = lambda *paths: [file.name for file in discovery.discover_input(job_with({"input.paths": paths}))]  # noqa: E731
    assert names(tmp_path / "in") == names(tmp_path / "in" / "*") == ["000_0"]
    assert names(tmp_path / "in", tmp_path / "in" / "a.csv") == ["000_0", "a.csv"]


@pytest.mark.skipif(not PARQUET_FILES.exists(), reason="needs the parquet files of other writers")
def test_parquet_from_other_writers(tmp_path, job_with):
    for name, facts in json.loads((PARQUET_FILES / "manifest.json").read_text()).items():
        column = facts["column"] or "text"
        where = {"input.paths": [PARQUET_FILES / name], "output.path": tmp_path / name}
        job = job_with(where | {"input.text_column": column, "prompt.user": f"{{{column}}}"})
        if facts["column"] is None:
            with pytest.raises(JobError, match=r"Its columns are: \w"):
                start(job)
        else:
            texts = [row[column] for row in read(start(job)).fields]
            assert (len(texts), texts.count(None)) == (facts["rows"], facts["nulls"]), name


class TestStaging:
    @pytest.fixture(autouse=True)
    def documents(self, tmp_path):
        put(tmp_path / "in", {f"{at:03}.md": f"Text {at}." for at in range(200)})

    def texts(self, manifest):
        return [row["text"].decode() for row in read(manifest).fields]

    def test_planning_and_sampling_write_nothing(self, tmp_path, job_with):
        plan_run(job_with()).manifest(WorkerLayout(1, 1, 0, 1))
        sample = take_sample(job_with(), 5, None)
        assert [row["text"].decode() for row in sample.rows] == [f"Text {int(name[:3])}." for name, _ in sample.sources]
        assert not (tmp_path / "out").exists()

    def test_small_files_share_a_pack_which_is_all_that_a_worker_needs(self, tmp_path, job_with):
        manifest = start(job_with())
        shutil.rmtree(tmp_path / "in")
        assert len(packs(tmp_path)) == 1
        assert self.texts(manifest) == [f"Text {at}." for at in range(200)]

    def test_a_later_run_reads_only_new_files(self, tmp_path, job_with, monkeypatch):
        start(job_with())
        put(tmp_path / "in", {"new.md": "New.", "stray.csv": CSV})
        opened = []
        for module, name in (discovery, "scan"), (reading, "read_batches"):
            real = getattr(module, name)
            monkeypatch.setattr(module, name, lambda file, *rest, real=real: opened.append(file) or real(file, *rest))
        assert self.texts(start(job_with()))[-2:] == ["Text 199.", "New."]
        assert {file.url for file in opened} == {str(tmp_path / "in" / "new.md")}

    def test_an_edit_is_a_change_and_a_touch_is_not(self, tmp_path, job_with):
        manifest = start(job_with())
        packs(tmp_path)[0].unlink()
        put(tmp_path / "in", {"007.md": "Text 7."})
        assert self.texts(manifest)[7] == self.texts(start(job_with()))[7] == "Text 7."
        with pytest.raises(JobError, match=r"another input\.format, encoding"):
            start(job_with({"input.encoding": "cp1252"}))
        put(tmp_path / "in", {"007.md": "Text 8."})
        with pytest.raises(JobError, match=r"007\.md has changed"):
            start(job_with())
        packs(tmp_path)[0].unlink()
        with pytest.raises(RedraftError, match=r"007\.md.*has changed"):
            read(manifest)

    def test_the_output_may_move_and_a_restart_removes_the_packs(self, tmp_path, job_with):
        start(job_with({"output.path": tmp_path / "first"}))
        (tmp_path / "first").rename(tmp_path / "out")
        assert start(job_with()).files[0].staged.url == str(packs(tmp_path)[0])
        run_plan = plan_run(job_with(), restart=True)
        run_plan.folder.discard(run_plan.earlier)
        assert not packs(tmp_path)


def test_the_copy_of_a_compressed_file_stays_small(tmp_path, rows_of):
    table = "\n".join(["text", *sentences(5000)]).encode()
    rows_of({"a.csv.gz": gzip.compress(table)})
    assert packs(tmp_path)[0].stat().st_size < len(table) / 2


def test_only_rows_within_the_limit_are_staged_on_an_object_store(bucket, job_with):
    store = fsspec.filesystem("s3", use_listings_cache=False)
    store.pipe_file(f"{bucket}/in/a.csv.gz", gzip.compress("\n".join(["text", *map(str, range(5000))]).encode()))
    for limit in 10, 3000:
        manifest = start(
            job_with({"input.paths": f"{bucket}/in", "output.path": f"{bucket}/out", "input.limit": limit})
        )
        assert manifest.files[0].staged.rows == limit
        assert len(store.ls(f"{bucket}/out/_redraft/staged")) == 1
        assert read(manifest).kept["text"].to_pylist() == list(map(str, range(limit)))


def test_a_huge_parquet_cell_is_held_once_and_only_if_it_is_kept(tmp_path, job_with):
    write(tmp_path / "in" / "a.parquet", id=range(4), text=["a", "x" * (MOST_ROW_BYTES + 1), "b", "c"])
    manifest = start(job_with())
    for kept, copies in (manifest.kept, 1), (manifest.kept.remove(1), 0):
        gc.collect()  # earlier readers lie in cycles, and would be freed in the middle of the count
        before, reader = pa.total_allocated_bytes(), ShardReader(kept, manifest.fields)
        rows = reader.read([(manifest.files[0], 0, 3)])
        assert round((pa.total_allocated_bytes() - before) / MOST_ROW_BYTES) == copies
        assert reader.read([(manifest.files[0], 3, 4)]).fields == [{"text": b"c"}]
        part = pq.ParquetFile(pa.BufferReader(ParquetBuffer(rows.kept).finish({})))
        assert part.read() == rows.kept
        columns = map(part.metadata.row_group(0).column, range(len(kept)))
        assert [column.path_in_schema for column in columns if column.has_dictionary_page] == ["id"]
        del rows, part, reader
