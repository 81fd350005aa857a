"""Runs that meet faults, on one embedded Ray."""

import errno
import json
import random
import shutil
from contextlib import suppress
from functools import partial

import fsspec
import psutil
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

from pipeline import JobError, RedraftError, export, status, verify
from pipeline.cli.main import main
from pipeline.cluster.start import connect
from pipeline.driver import driver, health
from pipeline.driver.backlog import Backlog
from pipeline.driver.bisect import Bisection
from pipeline.input import staging
from pipeline.storage.listing import list_files

from ..input.steps import put
from ..tables import write_plain
from .conftest import capitals, in_background, rows, wait_for
from .doubles import Shaky, gpu_worker, load_impatient, load_with_moody_codec, load_with_stuck_checks


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with connect(None):
        yield


def problems(out):
    result = CliRunner().invoke(main, ["verify", str(out), "--json"])
    found = json.loads(result.stdout)["problems"]
    assert result.exit_code == bool(found)
    return sorted((problem["kind"], problem["name"].removeprefix("part-0000000")) for problem in found)


def test_a_dead_or_hung_worker_costs_only_its_shards_in_flight(stage):
    texts = stage.write("a", [*rows(20), "die once", *rows(19, "middle"), "hang once", *rows(7, "end")])
    stage.behave(step_seconds=0.1)
    stage.run({"workers.stall_seconds": 4})
    assert stage.column() == capitals(texts) and len(set(stage.shards("worker"))) == 3
    assert len(stage.decoded()) <= len(texts) + 2 * 8 and set(stage.shards("attempts")) == {1, 2}


def test_a_slow_worker_is_left_alone(stage):
    stage.write("a", rows(14))
    stage.behave(step_seconds=0.5)
    stage.run({"workers": {"count": 1, "shard_rows": 14, "batch_size": 1, "stall_seconds": 4}})
    assert stage.shards("attempts") == [1]


def test_a_worker_that_waits_for_a_silent_store_is_left_alone(stage, caplog):
    texts = stage.write("a", ["silence 4", *rows(3)])
    stage.load = partial(load_impatient, stage.load)
    stage.run({"output.path": f"shaky://{stage.out}", "workers.stall_seconds": 1.4})
    assert stage.column() == capitals(texts) and stage.shards("attempts") == [1]
    assert "isn't answering" in caplog.text


@pytest.mark.parametrize("is_bisected", [False, True])
def test_a_worker_with_slow_checks_is_left_alone(stage, monkeypatch, is_bisected):
    """The pattern uses up its time on each row, which makes 4 s for the shard."""
    if is_bisected:
        monkeypatch.setattr(Backlog, "is_bisected", lambda *_: True)
        monkeypatch.setattr(Bisection, "groups", lambda _: (tuple(range(20)),))
    stage.write("a", [random.Random(row).randbytes(3000).hex() for row in range(20)])
    stage.load = partial(load_impatient, stage.load)
    workers = {"count": 1, "shard_rows": 20, "stall_seconds": 1.4}
    stage.run({"checks.forbidden": [r"(?s)(.{20,}).*\1"], "sampling.max_new_tokens": 6000, "workers": workers})
    assert stage.shards("attempts") == [1] and all("unchecked" in flags for flags in stage.column("output_flags"))


def test_a_worker_whose_checks_never_end_is_replaced(stage):
    texts = stage.write("a", rows(4))
    stage.load = partial(load_with_stuck_checks, stage.load, stage.folder / "stuck")
    stage.run({"workers.stall_seconds": 1.4})
    assert stage.column() == capitals(texts) and stage.shards("attempts") == [2]


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(process).status() == psutil.STATUS_ZOMBIE
    return True


def test_no_row_is_lost_and_no_helper_is_left_when_a_gpu_worker_or_its_helper_dies_or_hangs(stage, monkeypatch, caplog):
    monkeypatch.setattr(driver, "Worker", gpu_worker)
    stage.behave(step_seconds=0.03)
    stage.load = partial(load_with_moody_codec, stage.load, stage.folder)
    faults = "die once", "fatal the first time", "stuck the first time"
    texts = stage.write("a", [text for fault in faults for text in (*rows(23), fault)])
    stage.run({"workers.stall_seconds": 1.4})
    assert stage.column() == capitals(texts) and verify(stage.out)["ok"]
    for cause in "its process died", "its helper process was ended by signal 9", "no progress":
        assert cause in caplog.text
    assert {f"process {helper}" for helper in stage.decoders()}.isdisjoint(stage.shards("device"))
    wait_for(lambda: all(map(is_gone, stage.decoders())), seconds=10)


def test_wide_kept_columns_arrive_whole(stage):
    images = [random.Random(row).randbytes(100_000) for row in range(12)]
    texts = stage.write("a", rows(12), image=images)
    stage.run({"workers.shard_rows": "auto"})
    assert stage.column("image") == images and stage.column() == capitals(texts) and verify(stage.out)["ok"]


def test_a_row_that_kills_its_worker_gets_an_error_and_the_others_their_text(stage):
    texts = stage.write("a", ["poison", *rows(11)], id=range(12))
    summary = stage.run()
    assert stage.column() == [None, *capitals(texts[1:])] and stage.column("id") == list(range(12))
    assert summary["rows_by_status"] == {"ok": 11, "error": 1} and summary["complete"]
    assert "ended its worker" in stage.column("output_error")[0]


def test_workers_that_fail_every_shard_end_the_run_and_no_row_is_blamed(stage, monkeypatch):
    monkeypatch.setattr(health, "_MOST_FAILURES", 4)
    stage.write("a", rows(4))
    stage.behave(bad_node="all")
    with pytest.raises(RedraftError, match=r"keep failing.*fallen off the bus"):
        stage.run()
    assert status(stage.out)["rows_done"] == 0


def test_storage_that_stumbles_costs_no_decoding_and_a_full_disk_ends_the_run(stage):
    texts, shaky = stage.write("a", rows(24)), {"output.path": f"shaky://{stage.out}"}
    stage.out.mkdir()
    Shaky.stumbles.update(["ls", "open", "write"])  # before the folder is claimed
    stage.run(shaky | {"input.limit": 4})
    assert not Shaky.stumbles
    (stage.out / "_fail").write_text(f"{errno.EIO} {errno.ECONNRESET} 0 0 {errno.ENOSPC}")
    with pytest.raises(RedraftError, match="No space left"):
        stage.run(shaky)
    decoded = stage.decoded()
    assert len(decoded) == len(set(decoded)) and 12 <= status(stage.out)["rows_done"] < 24
    assert stage.run(shaky)["complete"] and stage.column() == capitals(texts)


def test_an_input_whose_store_stumbles_is_not_taken_for_missing(stage):
    stage.write("a", rows(4))
    Shaky.stumbles.add("info")
    assert len(list_files(f"shaky://{stage.folder}/in/a.parquet")) == 1 and not Shaky.stumbles


def test_an_output_that_cannot_be_written_is_refused_before_a_worker_starts(stage):
    stage.write("a", rows(4))
    (stage.folder / "file").touch()
    with pytest.raises(JobError, match="output folder"):
        stage.run({"output.path": stage.folder / "file" / "out"})


def test_a_second_driver_is_refused_and_one_that_lost_its_claim_writes_no_more(stage):
    stage.write("a", rows(400))
    stage.behave(step_seconds=0.2)
    first = in_background(stage.run)
    wait_for(lambda: list(stage.out.glob("part-*")))
    with pytest.raises(JobError, match="Another run is at work"):
        stage.run(restart=True)

    shutil.rmtree(stage.out / "_redraft" / "drivers")  # as a driver does that takes it for dead
    parts = len(list(stage.out.glob("part-*")))
    assert "taken the folder over" in str(first())
    assert len(list(stage.out.glob("part-*"))) <= parts + 1


def test_a_late_write_of_a_discarded_run_mixes_no_rows_and_restart_spares_the_users_files(stage):
    texts = stage.write("a", rows(12))
    stage.run({"sampling.max_new_tokens": 2, "limits.max_cut_fraction": 1})
    late = (stage.out / "part-00000002.parquet").read_bytes()
    mine = [stage.out / "_notes.txt", stage.out / "_redraft" / "mine.txt", stage.out / ".hidden"]
    for file in mine:
        file.touch()
    stage.behave(step_seconds=0.3)
    stage.decoded()
    restarted = in_background(lambda: stage.run(restart=True))
    wait_for(stage.diary.read_text)
    (stage.out / "part-00000002.parquet").write_bytes(late)
    assert restarted()["complete"] and stage.column() == capitals(texts) and all(file.exists() for file in mine)


def test_a_nightly_run_pays_only_for_new_and_changed_files(stage):
    a, _, c, d = (stage.write(name, rows(6, name)) for name in "abcd")
    redo = {"input.on_changed": "redo"}
    stage.run()
    stage.decoded()

    b, e = stage.write("b", rows(3, "shorter")), stage.write("e", rows(2, "e"))
    with pytest.raises(JobError, match=r"b\.parquet has changed"):
        stage.run()
    assert problems(stage.out) == [("changed", "b.parquet")]
    stage.run({"input.on_changed": "keep"})
    assert stage.decoded() == e and len(stage.column()) == 26
    stage.run(redo)
    assert stage.decoded() == b and stage.column("text") == a + b + c + d + e

    (stage.folder / "in" / "c.parquet").unlink()
    a = stage.write("a", rows(7, "longer"))
    summary = stage.run(redo)
    assert sorted(stage.decoded()) == a and stage.column() == capitals(a[:6] + b + d + e + a[6:])
    assert (summary["rows"], summary["rows_done"], summary["complete"]) == (18, 18, True) and verify(stage.out)["ok"]

    stage.write("a", rows(7), extra=range(7))
    with pytest.raises(JobError, match=r"a\.parquet doesn't fit"):
        stage.run(redo)


def test_an_input_that_is_rewritten_in_place_ends_the_run_and_a_redo_finishes_it(stage):
    path, texts = stage.folder / "in" / "a.parquet", [f"row {row:03}" for row in range(400)]
    write_plain(path, texts)
    stage.behave(step_seconds=0.1)
    run = in_background(stage.run)
    wait_for(lambda: list(stage.out.glob("part-*")))
    write_plain(path, texts[::-1])
    assert "a.parquet has changed" in str(run()) and not (stage.out / "_SUCCESS").exists()
    assert stage.column("text") == [texts[source["row"]] for source in stage.column("output_source")]

    stage.behave()
    assert stage.run({"input.on_changed": "redo"})["complete"] and stage.column() == capitals(texts[::-1])


def test_verify_finds_each_fault_and_run_mends_it(stage):
    texts = stage.write("a", rows(24))
    stage.run()
    assert not problems(stage.out)
    part = [stage.out / f"part-{shard:08d}.parquet" for shard in range(8)]
    data = bytearray(part[1].read_bytes())
    column = pq.read_metadata(part[1]).row_group(0).column(1)
    data[column.dictionary_page_offset + 30] ^= 1
    part[0].unlink()
    part[1].write_bytes(data)
    part[2].write_bytes(part[2].read_bytes()[:-9])
    shutil.copy(part[5], part[3])
    shutil.copy(part[5], part[7])
    shutil.copy(stage.folder / "in" / "a.parquet", stage.out / "other.parquet")

    assert problems(stage.out) == [
        ("damaged", "1.parquet"),
        ("damaged", "2.parquet"),
        ("duplicated", "3.parquet"),
        ("duplicated", "7.parquet"),
        ("foreign", "other.parquet"),
        ("missing", "0.parquet"),
    ]
    with pytest.raises(JobError, match=r"part-00000007\.parquet"):
        stage.run()
    part[7].unlink()
    (stage.out / "other.parquet").unlink()
    assert stage.run()["shards_computed"] == 4 and stage.column() == capitals(texts) and not problems(stage.out)
    assert len(list((stage.out / "_redraft" / "set-aside").iterdir())) == 3


def test_a_retry_replaces_only_its_rows_survives_a_failure_and_is_respected_by_mending(stage):
    texts = stage.write("a", [text for row in range(6) for text in (f"r{row}", f"a long row {row}")])
    job = {"sampling.max_new_tokens": 3, "output.path": (out := f"shaky://{stage.out}")}
    stage.run(job)
    stage.decoded()
    with pytest.raises(JobError, match=r"can't change output\.column"):
        stage.retry(out, {"output.column": "other"})
    assert stage.retry(out, flags=["refusal"])["rows_retried"] == 0

    (stage.out / "_fail").write_text(f"0 {errno.ENOSPC} {errno.ENOSPC}")
    with pytest.raises(RedraftError, match="No space left"):
        stage.retry(out, {"sampling.max_new_tokens": 99})
    assert status(out)["rows_by_status"] == {"ok": 8, "truncated": 4} and verify(out)["parts_awaiting_retry"] == 2
    with pytest.raises(JobError, match="await a retry"):
        export(out, stage.folder / "rows.csv")
    (stage.out / "_fail").unlink()
    summary = stage.retry(out, {"sampling.max_new_tokens": 99})

    assert set(stage.decoded()) == set(texts[1::2]) and summary["rows_retried"] == 4
    assert summary["rows_by_status"] == {"ok": 12} and summary["complete"] and summary["output_tokens"] == 12
    (stage.out / "part-00000001.parquet").unlink()
    assert stage.run(job)["shards_computed"] == 1 and stage.column() == capitals(texts)
    assert [source["settings"] for source in stage.column("output_source")] == [0, 1] * 6


def test_a_retry_in_a_moved_folder_reads_an_edited_file_from_its_staged_copy_or_leaves_its_rows(stage):
    put(stage.folder / "in", {"a.md": "a long text", "b.md": "another long text"})
    stage.run({"sampling.max_new_tokens": 3})
    stage.out = stage.out.rename(stage.folder / "moved")
    put(stage.folder / "in", {"a.md": "edited"})
    assert stage.retry(stage.out, {"sampling.max_new_tokens": 6})["complete"]
    assert stage.column() == ["A LONG", "ANOTHE"]

    shutil.rmtree(stage.out / "_redraft" / "staged")
    summary = stage.retry(stage.out, {"sampling.max_new_tokens": 99})
    assert summary["complete"] and stage.column() == ["A LONG", "ANOTHER LONG TEXT"]


class TestLimits:
    short = {"sampling.max_new_tokens": 8, "workers.shard_rows": 20, "workers.batch_size": 10}  # noqa: RUF012

    def test_a_run_over_its_limit_keeps_its_rows_and_can_be_accepted(self, stage):
        stage.write("a", rows(20, "a long row") + rows(20))
        with pytest.raises(RedraftError, match="max_cut_fraction") as raised:
            stage.run(self.short)
        assert raised.value.result["rows_done"] == 40 and not (stage.out / "_SUCCESS").exists()
        assert stage.run(self.short | {"limits.max_cut_fraction": 0.5})["complete"]

    def test_a_run_that_is_bound_to_fail_stops_early(self, stage):
        stage.write("a", ["a long row", "row"] * 4000)
        with pytest.raises(RedraftError, match="Stopped early"):
            stage.run(self.short)
        assert status(stage.out)["rows_done"] < 800

    def test_a_bad_beginning_is_no_fair_sample(self, stage):
        stage.write("a", ["a long row"] * 400 + ["row"] * 1600)
        assert stage.run(self.short)["complete"]

    def test_hours(self, stage):
        texts = stage.write("a", rows(40))
        stage.behave(step_seconds=0.2)
        with pytest.raises(RedraftError, match="max_worker_hours"):
            stage.run({"limits.max_worker_hours": 1.5 / 3600})
        assert status(stage.out)["rows_done"] < 40
        stage.behave()
        assert stage.run()["complete"] and stage.column() == capitals(texts)


def test_tasks_stage_the_input_and_the_driver_what_they_cannot_reach(stage, monkeypatch):
    monkeypatch.setattr(staging, "_PACK_BYTES", 1)
    monkeypatch.setattr(staging, "_LEAST_BYTES_FOR_TASKS", 1)
    by_driver = []
    write_pack = staging._write_pack
    monkeypatch.setattr(staging, "_write_pack", lambda files: by_driver.append(files[0].name) or write_pack(files))
    paths = [str(stage.folder / "a.csv"), str(stage.folder / "b.csv"), f"memory:/{stage.folder}/c.csv"]
    for path, word in zip(paths, "abc", strict=True):
        with fsspec.open(path, "w") as file:
            file.write("\n".join(["text", *rows(4, word), "one, too many"]))
    expected = [text for word in "abc" for text in [*capitals(rows(4, word)), None]]

    with pytest.raises(RedraftError, match=r"over limits\.max_failed_fraction"):
        stage.run({"input.paths": paths, "limits.max_failed_fraction": 0})
    stage.run({"input.paths": paths}, restart=True)
    assert stage.column() == expected and stage.column("output_status").count("invalid_input") == 3
    assert by_driver == ["c.csv", "c.csv"]
