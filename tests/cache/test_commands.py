"""The cache commands that need no Ray."""

import json
import os
import shutil
import sys
import time
import uuid
from pathlib import Path

import pytest
from botocore.exceptions import NoCredentialsError

from pipeline import Job, JobError
from pipeline.cache.publish import Change, PendingVersion, missing_shards, publish
from pipeline.cluster.executor import map_here
from pipeline.commands.cache import build
from pipeline.commands.cache.build import Comparison

from ..tiny import make_tokenizer, save_model
from .conftest import add, contents, contribution, names_in


@pytest.fixture
def store(store_with):
    store = store_with()
    for name in "abc":
        add(store, name)
    return store


def test_build_compacts_and_list_and_show_tell(store, command):
    built = command("build")
    assert (built["published"], built["version"], built["segments"], built["tokens"]) == (True, 4, 1, 1800)
    assert [version["segments"] for version in command("list")["versions"]] == [1, 2, 3, 1]
    assert [source["label"] for source in command("show", "--set=cache.version=2")["sources"]] == ["/runs/a", "/runs/b"]
    assert "The versions are: 1, 2, 3, 4" in command("show", "--set=cache.version=9", status=2)["error"]


def test_a_run_that_is_left_out_stays_out(store, command):
    assert command("build", "--leave-out", "/runs/b")["removed"] == ["/runs/b"]
    assert names_in(add(store, "b")) == ["a", "c"]
    assert command("rollback", "--to", 1) and names_in(add(store, "d")) == names_in(add(store, "b")) == ["a", "d"]
    assert "/runs/a, /runs/d" in command("build", "--leave-out", "/runs/z", status=2)["error"]


def test_rollback_is_a_new_version_with_an_old_list(store, command):
    assert command("rollback")["version"] == 4 and names_in(store.newest()) == ["a", "b"]
    assert command("rollback")["restored"] == 1
    assert command("rollback", "--to", 3)["version"] == 6 and names_in(store.newest()) == ["a", "b", "c"]
    assert "no version 9" in command("rollback", "--to", 9, status=2)["error"]


def test_a_run_that_was_rolled_back_stays_out_until_that_is_undone(store, command, caplog):
    command("rollback")
    assert "leave out /runs/c" in caplog.text and "--to 3" in caplog.text
    assert names_in(add(store, "c", compact=True)) == ["a", "b"]
    assert names_in(add(store, "d")) == ["a", "b", "d"]
    command("rollback", "--to", 3)
    assert (names_in(store.newest()), store.newest().left_out) == (["a", "b", "c"], ("d",))


def test_a_rollback_keeps_out_the_later_shards_of_a_run_and_spares_its_earlier_ones(store, command):
    [first_shard] = contribution("c").additions(None)
    second_shard = first_shard._replace(source=first_shard.source.model_copy(update={"shards": ((1, 2),)}))
    publish(store, Change("more of c", lambda _: [second_shard]), map_here)
    assert command("rollback")["tokens"] == command("build")["tokens"] == 1800
    assert missing_shards(store.newest(), "c", range(3)) == [2]


def test_a_pin_that_is_cut_short_is_named(store, command):
    store.root.join(f"pins/{uuid.uuid4().hex}.json").publish(b'{"format": 1, "ver')
    assert "is damaged: it is cut short or altered. Delete it." in command("list", status=2)["error"]


def test_prune_spares_what_is_pinned_and_what_may_be_about_to_be_published(store, command, tmp_path):
    store.pin(uuid.uuid4().hex, 1, f"file://{tmp_path}/elsewhere/")
    command("build")
    fresh, abandoned = (Path(store.segments.join(store.put(b"x", "segment").name).path) for _ in range(2))
    os.utime(abandoned, (0, time.time() - 2 * 86400))
    before = contents(tmp_path / "caches")
    assert command("prune", "--keep", 1, "--dry-run")["removed"] == [2, 3] and contents(tmp_path / "caches") == before

    assert command("prune", "--keep", 1)["kept"] == store.numbers() == [1, 4]
    assert len(store.segments.names()) == 3 and fresh.exists() and not abandoned.exists()
    assert command("show", "--set=cache.version=1")["tokens"] == 600
    assert command("prune", "--keep", 1, "--release", tmp_path / "elsewhere")["kept"] == [4]


def flip(data):
    return data[: len(data) // 2] + bytes([data[len(data) // 2] ^ 1]) + data[len(data) // 2 + 1 :]


@pytest.mark.parametrize(
    ("kind", "harm", "cause"),
    [
        ("segment", flip, "checksum is wrong"),
        ("segment", lambda data: data[:-9], "bytes instead of"),
        ("version", lambda data: data[:-9], "cut short or altered"),
        ("version", lambda data: data.replace(b'"passages": 20', b'"passages": 21'), "cut short or altered"),
        ("version", lambda data: json.dumps(json.loads(data) | {"format": 3}).encode(), "Upgrade Redraft"),
    ],
)
def test_commands_refuse_a_damaged_cache_by_name_and_leave_it(store, command, tmp_path, kind, harm, cause):
    command("show")
    place = store.version_file(3) if kind == "version" else store.segments.join(store.newest().segments[-1].name)
    Path(place.path).write_bytes(harm(place.read()))
    before = contents(tmp_path / "caches")
    for name in ["show"], ["list"], ["build"], ["prune", "--keep=1"], ["export", "--to", tmp_path / "file"]:
        error = command(*name, status=2)["error"]
        assert place.path in error and cause in error
    assert contents(tmp_path / "caches") == before
    if "Upgrade" in cause:
        command("rollback", status=2)
    else:
        assert command("rollback")["restored"] == 2 and command("show")["tokens"] == 1200
        assert names_in(add(store, "c")) == ["a", "b", "c"]  # the damage was no fault of that run


def test_a_cache_for_another_tokenizer_is_refused(store, command, tmp_path):
    other = save_model(tmp_path / "other", tokenizer=make_tokenizer(added=["<new>"]))
    error = command("show", "--model", other, status=2)["error"]
    assert "another tokenizer" in error and store.root.url in error
    own = command("build", "--model", other, status=2)["error"].split()[5]
    shutil.copytree(store.root.path, own)
    assert "00000003.json is a cache for another tokenizer" in command("show", "--model", other, status=2)["error"]


@pytest.mark.parametrize("domain", ["..", "../up", "a/b", "/etc", "a\\b", ".hidden", "", "a\n", "s3://b", "a::b", "a*"])
def test_a_domain_cannot_leave_the_caches_folder(job_with, domain):
    with pytest.raises(JobError, match=r"cache\.domain must be a plain name"):
        job_with({"cache.url": "caches", "cache.domain": domain})


@pytest.mark.parametrize("key", ["cache.url", "output.path", "input.paths", "model.name"])
@pytest.mark.parametrize("url", ["s3://id:hun/ter2@bucket/a", "https://host/a.parquet?sv=1&sig=hunter2"])
def test_a_url_with_a_secret_is_refused_without_showing_it(job_with, key, url):
    with pytest.raises(JobError, match="holds a password") as refusal:
        job_with({key: url})
    assert "ter2" not in str(refusal.value)


@pytest.mark.parametrize(
    "url", ["abfs://box@account.dfs.core.windows.net/a", "http://127.0.0.1:80/a@b", "s3://b/k=1/a"]
)
def test_a_url_without_a_secret_is_taken(job_with, url):
    assert job_with({"cache.url": url}).cache.url == url


@pytest.mark.parametrize(("url", "module", "extra"), [("gs://b/c", "gcsfs", "gcs"), ("az://b/c", "adlfs", "azure")])
def test_a_missing_driver_names_its_extra(command, monkeypatch, url, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    assert f"redraft[{extra}]" in command("list", f"--set=cache.url={url}", status=2)["error"]


def test_the_nightly_job_shares_its_cache_with_a_job():
    jobs = Path(__file__).parents[2] / "jobs"
    nightly = Job.load(jobs / "nightly.yaml")
    daily = Job.load(jobs / "cached.yaml")
    assert (nightly.cache.url, nightly.cache.domain, nightly.model) == (
        daily.cache.url,
        daily.cache.domain,
        daily.model,
    )


def test_old_text_goes_even_when_the_new_version_is_turned_down(store_with, command, monkeypatch):
    store = store_with()
    add(store, "old", days_old=40)
    add(store, "new")
    monkeypatch.setattr("pipeline.commands.cache.build.compare", lambda *_: Comparison(9, 3.0, 2.0, True))
    built = command("build", "--set=cache.max_age_days=30", "--set=cache.max_mb=0.001")
    assert (built["published"], built["removed"], names_in(store.newest())) == (False, ["/runs/old"], ["new"])
    assert (built["only_aged_out"], built["tokens"], built["max_mb"]) == (True, 600, 1024)


def test_storage_without_credentials_is_refused_in_words(command, bucket, monkeypatch):
    def refuse(*_, **__):
        raise NoCredentialsError

    monkeypatch.setattr("s3fs.S3FileSystem._call_s3", refuse)
    for arguments in (
        ["list", f"--set=cache.url={bucket}"],
        ["list", f"--model={bucket}/model"],
        ["build", f"--corpus={bucket}/text"],
        ["build", f"--from={bucket}/runs/*"],
        ["import", f"--from={bucket}/file"],
    ):
        assert bucket in command(*arguments, status=2)["error"]


def test_the_rows_that_test_a_build_are_ordered_by_age_however_its_runs_were_added(store_with, monkeypatch):
    added = [contribution(name, rows, days).additions(None)[0] for name, rows, days in [("new", 1, 0), ("old", 2, 9)]]
    monkeypatch.setattr(build, "compare", lambda passages, *_: [len(own.sizes) for own in passages])
    assert build._compare_with_base(store_with(), PendingVersion(None, [], None, None, [], added, set())) == [2, 1]
