"""Everything before Ray starts."""

import json
import os
import shutil

import fsspec
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline import JobError, status
from pipeline.cluster.placement import WorkerLayout, choose_layout
from pipeline.cluster.start import Node
from pipeline.config.sections import Workers
from pipeline.driver.plan import plan_run
from pipeline.input.discovery import discover_input
from pipeline.input.sharding import cut_shards
from pipeline.output.manifest import Span
from pipeline.storage.files import locate
from pipeline.storage.parquet import RangeReader
from pipeline.worker.config import resolve_stored_job

from ..tables import sentences, write
from ..tiny import save_model

ONE_WORKER = WorkerLayout(1, 1, 0, 1)


def plan(job):
    return plan_run(job).manifest(ONE_WORKER)


def store_plan(job):
    run_plan = plan_run(job)
    manifest = run_plan.manifest(ONE_WORKER)
    run_plan.folder.write_manifest(manifest)
    return manifest


def names(job):
    return [file.name for file in plan(job).files]


@given(st.lists(st.integers(0, 30), max_size=6), st.integers(1, 40))
def test_shards_hold_each_row_once_and_in_order(sizes, shard_rows):
    shards = list(cut_shards([Span(file, 0, size) for file, size in enumerate(sizes)], shard_rows))
    rows = [[(span.file, row) for span in shard for row in range(span.start, span.stop)] for shard in shards]
    assert [row for shard in rows for row in shard] == [
        (file, row) for file, size in enumerate(sizes) for row in range(size)
    ]
    assert all(len(shard) == shard_rows for shard in rows[:-1])


def test_ranges_are_read_right_in_any_order(tmp_path):
    reader = RangeReader(locate(str(write(tmp_path / "a.parquet", row_group_size=700, n=range(2000)))), ["n"])

    @given(st.integers(0, 2000), st.integers(0, 900))
    def check(start, count):
        stop = min(2000, start + count)
        assert [n for batch in reader.read(start, stop) for n in batch["n"].to_pylist()] == list(range(start, stop))

    check()


def test_a_folder_is_read_in_name_order_without_side_files_or_the_output(tmp_path, job_with, caplog):
    for name in (
        "b.parquet",
        "a/z.parquet",
        "000_0",
        "_temporary/c.parquet",
        ".d.parquet",
        "e.parquet.tmp",
        "out/part-00000000.parquet",
    ):
        write(tmp_path / "in" / name, text=["x"])
    (tmp_path / "in" / "notes.txt").write_text("hello")
    (tmp_path / "in" / "linked").symlink_to(write(tmp_path / "far" / "f.parquet", text=["x"]).parent)
    found = discover_input(job_with({"output.path": tmp_path / "in" / "out"}))
    assert [file.name for file in found] == ["000_0", "a/z.parquet", "b.parquet", "linked/f.parquet"]
    assert "notes.txt" in caplog.text


def test_a_path_that_exists_is_never_a_glob(tmp_path, job_with):
    for name in "a[1].parquet", "a1.parquet", "a2.parquet", "2024 [x]/b.parquet", "2024 [x]/deep/c.parquet":
        write(tmp_path / "in" / name, text=["x"])
    matched = lambda pattern: names(job_with({"input.paths": [tmp_path / "in" / pattern]}))  # noqa: E731
    assert matched("a[1].parquet") == ["a[1].parquet"]
    assert matched("a[12].parquet") == ["a1.parquet", "a2.parquet"]
    assert matched("2024 [x]/*.parquet") == ["b.parquet"]
    assert matched("2024*") == ["2024 [x]/b.parquet", "2024 [x]/deep/c.parquet"]


def test_files_are_planned_once_and_under_distinct_names(tmp_path, job_with):
    first, second = (write(tmp_path / "in" / folder / "part.parquet", text=["x"]) for folder in "ab")
    assert names(job_with({"input.paths": [first.parent, second.parent, first]})) == [
        "a/part.parquet",
        "b/part.parquet",
    ]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"input.paths": ["/no/such/*.parquet"]}, "doesn't exist"),
        ({"input.paths": ["nope://bucket"]}, "Can't open nope://bucket"),
        ({"input.text_column": "txet"}, "no column 'txet'. Did you mean 'text'"),
        ({"input.text_column": "id"}, "holds int64, not text"),
        ({"prompt.user": "{text} {titel}"}, "field {titel}.*Did you mean 'title'"),
        ({"prompt.system": "{nope}"}, "prompt.system has the field"),
        ({"prompt.user": "Fix it."}, "has no field"),
        ({"output.column": "Title"}, "already has a column 'title'"),
        ({"output.keep_columns": ["idd"]}, "Did you mean 'id'"),
        ({"model.name": "/no/such/model"}, "doesn't exist"),
        ({"model.name": "not a name"}, "Can't find the model"),
        ({"model.revision": "main"}, "is a folder"),
    ],
)
def test_a_job_that_cannot_work_is_refused(tmp_path, job_with, overrides, message):
    write(tmp_path / "in" / "a.parquet", id=[1], text=["x"], title=["y"])
    with pytest.raises(JobError, match=message):
        plan(job_with(overrides))
    assert not (tmp_path / "out").exists()


def test_a_damaged_or_unfitting_file_is_named(tmp_path, job_with):
    first = write(tmp_path / "in" / "a.parquet", id=[1], text=["x"])
    second = write(tmp_path / "in" / "b.parquet", id=["one"], text=["x"])
    with pytest.raises(JobError, match=r"'id' is string in .*b\.parquet"):
        plan(job_with())
    assert plan(job_with({"output.keep_columns": ["text"]})).kept.names == ["text"]
    write(second, id=[2])
    with pytest.raises(JobError, match=r"b\.parquet has no column 'text'"):
        plan(job_with())
    second.write_bytes(first.read_bytes()[:-9])
    with pytest.raises(JobError, match=r"b\.parquet as parquet.*cut short"):
        plan(job_with())


def test_an_output_that_is_not_ours_is_refused(tmp_path, job_with):
    file = write(tmp_path / "in" / "a.parquet", text=["x"])
    write(tmp_path / "out" / "part-00000000.parquet", text=["precious"])
    for output, message in (
        (tmp_path / "out", "no Redraft run's"),
        (file.parent, "lies in the output"),
        (tmp_path / "out" / "part-00000000.parquet", "is a file"),
    ):
        with pytest.raises(JobError, match=message):
            plan_run(job_with({"output.path": output}), restart=True)


class TestResuming:
    @pytest.fixture(autouse=True)
    def planned(self, tmp_path, job_with):
        write(tmp_path / "in" / "m.parquet", id=range(20), text=sentences(20))
        self.first = store_plan(job_with({"input.limit": 15, "workers.shard_rows": 10}))

    @pytest.mark.parametrize(
        "change",
        [
            {"prompt.user": "Mend: {text}"},
            {"sampling.seed": 1},
            {"model.dtype": "bfloat16"},
            {"output.column": "other"},
        ],
    )
    def test_another_job_is_refused_with_what_differs(self, job_with, change):
        with pytest.raises(JobError, match=f"another job(?s:.*){next(iter(change))}: was"):
            plan(job_with(change))

    def test_other_weights_are_another_job(self, tmp_path, job_with):
        with pytest.raises(JobError, match=r"model\.revision"):
            plan(job_with({"model.name": save_model(tmp_path / "other", seed=1)}))

    def test_speed_settings_may_change_and_everything_may_move(self, tmp_path, job_with, llama):
        shutil.copytree(tmp_path / "in", tmp_path / "moved", copy_function=shutil.copy)
        changes = {
            "input.paths": [tmp_path / "moved"],
            "model.name": shutil.copytree(llama, tmp_path / "model"),
            "input.limit": 15,
        }
        resumed = plan(job_with({**changes, "speculation.strategies": ["none"], "workers.shard_rows": 3}))
        assert (resumed.run_id, resumed.shards) == (self.first.run_id, self.first.shards)
        assert resumed.files[0].url == str(tmp_path / "moved" / "m.parquet")

    def test_a_higher_limit_and_new_files_come_after_the_frozen_shards(self, tmp_path, job_with):
        write(tmp_path / "in" / "a.parquet", text=pa.array(sentences(4), pa.large_string()))
        extended = plan(job_with({"workers.shard_rows": 10}))
        assert extended.shards == (*self.first.shards, (Span(0, 15, 20), Span(1, 0, 4)))
        assert plan(job_with({"input.on_new": "ignore"})).rows == 20
        with pytest.raises(JobError, match=r"new files.*a\.parquet"):
            plan(job_with({"input.on_new": "refuse"}))
        with pytest.raises(JobError, match="can only be raised"):
            plan(job_with({"input.limit": 14}))

    def test_a_new_file_must_fit_the_parts_so_far(self, tmp_path, job_with):
        write(tmp_path / "in" / "n.parquet", text=["x"], extra=[1])
        with pytest.raises(JobError, match=r"n\.parquet doesn't fit.*'extra'"):
            plan(job_with())

    def test_a_changed_or_vanished_file_is_refused(self, tmp_path, job_with):
        file = write(
            tmp_path / "in" / "m.parquet",
            id=range(20),
            text=[text.replace("Party 7", "Party 8") for text in sentences(20)],
        )
        with pytest.raises(JobError, match=r"m\.parquet has changed"):
            plan(job_with())
        os.rename(file, tmp_path / "in" / "other.parquet")
        with pytest.raises(JobError, match=r"m\.parquet is no longer"):
            plan(job_with())

    def test_a_newer_format_is_refused(self, tmp_path):
        path = tmp_path / "out" / "_redraft" / "manifest.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 4}))
        with pytest.raises(JobError, match=r"format 4.*upgrade"):
            status(tmp_path / "out")


@pytest.mark.parametrize(
    ("settings", "nodes", "expected"),
    [
        ({}, [(32, 4)], (4, 4, 1)),
        ({}, [(0, 0), (2, 1), (8, 2)], (3, 2, 1)),
        ({"gpus": 0.5}, [(2, 2)], (4, 0.5, 0.5)),
        ({"count": 3}, [(16, 1)], (3, 4, 0.25)),
        ({"gpus": 0, "count": 2}, [(8, 1)], (2, 4, 0)),
        ({}, [(8, 0)], (8, 1, 0)),
        ({}, [(64, 0)], (15, 4, 0)),
        ({"count": 3}, [(2, 0)], (3, 0.666, 0)),
    ],
)
def test_workers_fit_the_cluster(settings, nodes, expected):
    layout = choose_layout(Workers(**settings), [Node(cpus, gpus, 64e9) for cpus, gpus in nodes], 10**9, 100)
    assert (layout.count, layout.cpus, layout.gpus) == expected


def test_workers_that_cannot_fit_are_refused():
    with pytest.raises(JobError, match="sees no GPU"):
        choose_layout(Workers(gpus=1), [Node(8, 0, 64e9)], 1, 9)
    with pytest.raises(JobError, match="don't fit on 2 GPUs"):
        choose_layout(Workers(gpus=1, count=3), [Node(8, 2, 64e9)], 1, 9)


def test_parquet_named_after_its_compression_is_input(tmp_path, job_with):
    for name in "a.parquet.gzip", "b.snappy.parquet", "c.parquet.bak":
        write(tmp_path / "in" / name, text=["x"])
    assert [file.name for file in plan(job_with()).files] == ["a.parquet.gzip", "b.snappy.parquet"]


@pytest.mark.parametrize(
    ("small", "large", "other"),
    [
        (pa.array([7]), pa.array([2**53 + 1]), pa.array([0.5])),
        (pa.array([{"n": 7}]), pa.array([{"n": 2**53 + 1}]), pa.array([{"n": 0.5}])),
        (pa.array([7], pa.uint64()), pa.array([2**63 + 1], pa.uint64()), pa.array([-1])),
        (pa.array([7], pa.timestamp("us")), pa.array([2**57], pa.timestamp("us")), pa.array([7], pa.timestamp("ns"))),
    ],
)
def test_a_common_type_that_would_lose_values_is_refused_before_any_work(tmp_path, job_with, small, large, other):
    write(tmp_path / "in" / "a.parquet", text=["x"], id=small)
    write(tmp_path / "in" / "b.parquet", text=["x"], id=other)
    assert plan(job_with()).rows == 2
    write(tmp_path / "in" / "a.parquet", text=["x"], id=large)
    with pytest.raises(JobError, match=r"'id(\.n)?'.*can't hold.*a\.parquet"):
        plan(job_with())


@pytest.mark.parametrize(
    ("key", "value"),
    [("sampling.presence_penalty", 0.5), ("input.on_too_long", "truncate"), ("checks.negation", True)],
)
def test_a_run_from_before_a_key_existed_resumes_only_with_its_default(tmp_path, job_with, key, value):
    write(tmp_path / "in" / "a.parquet", text=["x"])
    store_plan(job_with())
    file = tmp_path / "out" / "_redraft" / "manifest.json"
    stored = json.loads(file.read_text())
    del stored["settings"][0]["decisive"][key]
    file.write_text(json.dumps(stored))

    for _ in range(2):  # the second time, the manifest has been written again
        with pytest.raises(JobError, match=f"{key}: was .*, now {value!r}"):
            plan(job_with({key: value}))
        assert store_plan(job_with()).run_id == stored["run_id"]


def test_a_default_check_that_came_later_stays_off_but_one_that_was_turned_off_must_be_so_again(tmp_path, job_with):
    write(tmp_path / "in" / "a.parquet", text=["x"])
    store_plan(job_with({"checks.urls": False}))
    file = tmp_path / "out" / "_redraft" / "manifest.json"
    stored = json.loads(file.read_text())
    del stored["settings"][0]["decisive"]["checks.dates"]
    file.write_text(json.dumps(stored))

    for _ in range(2):
        with pytest.raises(JobError, match=r"differ:\n  checks.urls: was False, now True\nChoose"):
            plan(job_with())
        job = job_with({"checks.urls": False})
        checks = plan_run(job).resolve(store_plan(job), 0).job.checks
        assert (checks.dates, checks.numbers) == (False, True)


def test_the_dtype_that_a_run_stored_holds_for_its_draft_model_and_against_an_override(tmp_path, job_with, llama):
    write(tmp_path / "in" / "a.parquet", text=["x"])
    manifest = store_plan(job_with({"model.dtype": "bfloat16"}))
    run_plan = plan_run(job_with({"speculation.draft_model": llama}))
    resolved = run_plan.resolve(manifest, 0)
    assert [model.local_settings().dtype for model in (resolved.model, *resolved.drafters.values())] == ["bfloat16"] * 2
    recomputing = resolve_stored_job(job_with({"model.dtype": "float32"}), manifest.settings[0], run_plan.files)
    assert recomputing.model.local_settings().dtype == "bfloat16"


def test_a_run_with_a_key_that_this_release_lacks_is_refused(tmp_path, job_with):
    write(tmp_path / "in" / "a.parquet", text=["x"])
    store_plan(job_with())
    file = tmp_path / "out" / "_redraft" / "manifest.json"
    stored = json.loads(file.read_text())
    stored["settings"][0]["decisive"]["sampling.novelty"] = 2
    file.write_text(json.dumps(stored))
    with pytest.raises(JobError, match=r"sampling\.novelty: was 2"):
        plan(job_with())


def test_a_branch_that_has_moved_does_not_change_a_resumed_run(tmp_path, job_with, monkeypatch):
    write(tmp_path / "in" / "a.parquet", text=["x"])
    heads = {"main": "first"}

    def download(name, file, revision):
        (folder := tmp_path / heads.get(revision, revision)).mkdir(exist_ok=True)
        (folder / file).write_text("{}")
        return folder / file

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    on_branch = {"model.name": "some/model", "model.revision": "main"}
    store_plan(job_with(on_branch))
    heads["main"] = "second"
    assert plan(job_with(on_branch)).settings[0].decisive["model.revision"] == "first"
    with pytest.raises(JobError, match=r"model\.revision: was 'first', now 'second'"):
        plan(job_with(on_branch | {"model.revision": "second"}))


@pytest.mark.parametrize(
    ("typed", "stripped"), [("host:8020", ""), ("box@account.example", "box"), ("bucket", "bucket")]
)
def test_a_files_url_keeps_the_host_that_its_driver_drops(typed, stripped):
    class Dropping(fsspec.AbstractFileSystem):
        protocol = "dropping"

        @classmethod
        def _strip_protocol(cls, path):
            return path.replace(f"dropping://{typed}", stripped)

    fsspec.register_implementation("dropping", Dropping, clobber=True)
    assert locate(f"dropping://{typed}/in/").join("a.parquet").url == f"dropping://{typed}/in/a.parquet"
