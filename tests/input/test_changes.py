"""Input that is edited or moved while a run depends on it."""

import os

import pytest

from pipeline import JobError, RedraftError, status
from pipeline.driver.plan import plan_run
from pipeline.input.reader import ShardReader

from ..tables import write_plain
from .steps import put, start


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


@pytest.mark.parametrize("on_changed", ["refuse", "keep", "redo"])
@pytest.mark.parametrize("folders", ["abc", "cba", "b/deep a b"])
def test_a_project_may_move_after_files_of_one_name_have_joined_it(tmp_path, job_with, folders, on_changed):
    folders = folders.split() if " " in folders else list(folders)

    def job(project, folders):
        paths = [project / folder for folder in folders]
        return job_with({"input.paths": paths, "output.path": project / "out", "input.on_changed": on_changed})

    for count, folder in enumerate(folders, 1):  # one more each night
        put(tmp_path / "old" / folder, {"notes.md": f"Notes of {folder}."})
        before = start(job(tmp_path / "old", folders[:count]))
    (tmp_path / "old").rename(tmp_path / "new")

    after = start(job(tmp_path / "new", folders))
    assert (after.rows, after.shards, after.amendments) == (3, before.shards, ())
    assert [file.name for file in after.files] == [file.name for file in before.files]
    assert [file.url for file in after.files] == [str(tmp_path / "new" / own / "notes.md") for own in folders]


def test_a_file_that_goes_to_another_folder_of_the_input_is_another_file(tmp_path, job_with):
    put(tmp_path / "in", {"drafts/a.md": "A.", "b.md": "B."})
    start(job_with())
    (tmp_path / "in" / "drafts" / "a.md").rename(tmp_path / "in" / "a.md")
    (tmp_path / "in" / "b.md").rename(tmp_path / "in" / "drafts" / "b.md")
    after = start(job_with({"input.on_changed": "redo"}))
    assert [file.name for file in after.files if file.rows] == ["a.md", "drafts/b.md"]


@pytest.mark.parametrize("harm", [lambda data: data[:200], lambda _: b"", lambda _: b"{}", lambda _: b'{"format": 2}'])
def test_a_damaged_manifest_is_named_with_what_to_do(tmp_path, job_with, harm):
    put(tmp_path / "in", {"a.md": "A."})
    start(job_with())
    file = tmp_path / "out" / "_redraft" / "manifest.json"
    file.write_bytes(harm(file.read_bytes()))
    for command in lambda: status(tmp_path / "out"), lambda: plan_run(job_with(), restart=True):
        with pytest.raises(JobError, match=r"manifest\.json is damaged.*Restore it.*another output folder"):
            command()


def test_a_claim_that_is_cut_short_keeps_no_driver_out(tmp_path, job_with):
    put(tmp_path, {"in/a.md": "A.", "out/_redraft/drivers/earlier.claim": '{"format": 1, "ho'})
    assert start(job_with()).rows == 1
