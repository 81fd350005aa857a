"""Memory doesn't follow wide kept columns. `benchmarks.scale` measures it."""

import errno
import random
import tempfile

import pyarrow as pa
import pytest

from pipeline import Job
from pipeline.input import sharding
from pipeline.input.discovery import discover_input
from pipeline.output.pending import rows_of
from pipeline.worker.spill import KeptColumns

from ..tables import write


def blobs(sizes):
    return [random.Random(row).randbytes(size) for row, size in enumerate(sizes)]


@pytest.mark.parametrize(("keep", "is_kept"), [("all", True), (["Image"], True), (["text"], False)])
def test_shards_are_smaller_just_where_the_kept_columns_are_wide(tmp_path, monkeypatch, keep, is_kept):
    monkeypatch.setattr(sharding, "_KEPT_BYTES", 105_000)
    sizes = [1] * 400 + [10_000] * 100 + [1] * 300
    write(tmp_path / "in" / "a.parquet", 100, text=["row"] * 800, image=[{"bytes": blob} for blob in blobs(sizes)])
    values = {"input.paths": tmp_path / "in", "output.path": tmp_path / "out", "output.keep_columns": keep}
    job = Job.load(None, values | {"model.name": "any", "prompt.user": "{text}"})
    plan = sharding.match_input(job, None, discover_input(job))

    shards = [[row for _, row in rows_of(shard)] for shard in sharding.auto_shards(plan, 1, on_gpu=True)]

    assert [row for shard in shards for row in shard] == list(range(800)) and len(shards[0]) == 200
    widest = max(sum(sizes[row] for row in shard) for shard in shards)
    assert (widest <= 105_000 and len(shards) <= 14) if is_kept else len(shards) == 4


def wide_table():
    return pa.table({"image": blobs([200_000] * 4), "kind": pa.array(list("abab")).dictionary_encode()})


def test_wide_columns_wait_outside_memory():
    before = pa.total_allocated_bytes()
    kept = KeptColumns(wide_table())
    assert pa.total_allocated_bytes() - before < 200_000 and kept.take() == wide_table()


def test_wide_columns_stay_in_memory_if_the_disk_is_full(monkeypatch, caplog):
    def full():
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "TemporaryFile", full)
    assert KeptColumns(wide_table()).take() == wide_table() and "TMPDIR" in caplog.text
