"""Input that is edited or moved while a run depends on it."""

import os

import pytest

from pipeline import RedraftError
from pipeline.input.reader import ShardReader

from ..tables import write_plain
from .steps import start


def reverse(path, texts):
    write_plain(path, texts[::-1])


def reverse_and_keep_the_time(path, texts):
    before = path.stat()
    reverse(path, texts)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def edit_one_row(path, texts):
    write_plain(path, [text.replace("030", "xxx") for text in texts])


def cut_short(path, texts):
    os.truncate(path, 100)


def delete(path, texts):
    path.unlink()


@pytest.fixture
def shards_of(tmp_path, job_with):
    """Plans 400 rows of some length. Gives the file, its texts, and a function that reads a shard's texts."""

    def plan(length):
        path = tmp_path / "in" / "a.parquet"
        texts = [f"{row:03}".ljust(length, ".") for row in range(400)]
        write_plain(path, texts)
        manifest = start(job_with({"workers.shard_rows": 20}))
        reader = ShardReader(manifest.kept, manifest.fields, retries=True)
        return path, texts, lambda shard: reader.read(manifest.ranges(manifest.shards[shard])).kept["text"].to_pylist()

    return plan


@pytest.mark.parametrize("change", [reverse, reverse_and_keep_the_time, edit_one_row, cut_short, delete])
@pytest.mark.parametrize("length", [10, 1000])
@pytest.mark.parametrize("is_open", [True, False])
def test_no_row_is_read_from_a_parquet_file_that_has_changed(shards_of, change, length, is_open):
    path, texts, read = shards_of(length)
    if is_open:
        assert read(0) == texts[:20]
    change(path, texts)
    with pytest.raises(RedraftError, match=r"a\.parquet has changed"):
        read(1)


def test_a_small_file_that_is_written_again_as_it_was_is_read_on(shards_of):
    path, texts, read = shards_of(10)
    assert read(0) == texts[:20]
    write_plain(path, texts)
    assert read(1) == texts[20:40]
