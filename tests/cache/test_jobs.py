"""Jobs and builds with a cache, on one embedded Ray."""

import shutil
from pathlib import Path

import fsspec
import pyarrow.parquet as pq
import pytest

from pipeline import bench, build_cache, run, status
from pipeline.cache import publish as indexing
from pipeline.cache.fetch import open_segments
from pipeline.cluster.start import connect
from pipeline.driver.cache_hooks import ShardExchange
from pipeline.driver.dispatcher import Dispatcher
from pipeline.driver.plan import plan_run
from pipeline.driver.run import execute
from pipeline.output.stats import ShardStats
from pipeline.worker.messages import Receipt, WorkerStatus
from testbed.loopback import S3_SECRET

from ..tables import sentences, write
from ..tiny import TEXTS
from .conftest import add, contents

ONE_WORKER = {"workers.count": 1, "workers.shard_rows": 32, "sampling.max_new_tokens": 30, "speculation.budget": "off"}


@pytest.fixture(scope="module", autouse=True)
def cluster(s3):
    with connect(None):
        yield


@pytest.fixture
def cached(tmp_path, job_with):
    write(tmp_path / "in" / "a.parquet", text=sentences(64))
    return lambda output, overrides=None: job_with(
        ONE_WORKER | {"cache.url": tmp_path / "caches", "output.path": tmp_path / output} | (overrides or {})
    )


def texts(folder):
    return pq.read_table(folder)["output"].to_pylist()


def test_the_next_job_gains_without_a_second_command(tmp_path, cached, command):
    first = run(cached("first"))
    before = contents(tmp_path / "caches")
    second = run(cached("second", {"cache.read_only": True, "cache.reuse": False}))

    assert (first["cache_version"], first["cache_version_published"]) == (None, 1)
    assert (second["cache_version"], second["cache_version_published"]) == (1, None)
    assert texts(tmp_path / "first") == texts(tmp_path / "second") and contents(tmp_path / "caches") == before
    assert second["steps"] < 0.7 * first["steps"] and second["accepted_by_level"]["static"] > first["output_tokens"] / 3
    assert status(tmp_path / "second")["cache_version"] == 1
    assert sorted(path.name for path in (tmp_path / "first" / "_redraft").iterdir()) == [
        "manifest.json",
        "stats.parquet",
    ]
    assert run(cached("first"))["cache_version_published"] is None

    again = command("build", "--from", tmp_path / "first")
    assert again["tokens"] == command("list")["versions"][0]["tokens"] and not again["added"]
    assert again["held_out"]["rows"] > 0

    tiny = command("build", "--set=cache.max_mb=0.002")
    assert not tiny["published"] and tiny["version"] == 2 and tiny["held_out"]["is_worse"]

    measured = bench(cached("third"), rows=8, repeats=1, batch_sizes=[2])
    assert measured["cache_version"] == 2 and measured["settings"][1]["tokens_per_step"] > 2
    assert command("build", "--set=cache.max_mb=0.002", "--force")["bytes"] <= 0.002 * 2**20


def test_a_build_from_runs_and_text_counts_each_once(tmp_path, cached, command, store_with, monkeypatch):
    run(cached("run", {"cache.url": None, "output.keep_columns": []}))
    (tmp_path / "text").mkdir()
    (tmp_path / "text" / "a.txt").write_text("\n".join(TEXTS * 9), encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "text" / "wide.txt").write_text(TEXTS[4], encoding="utf-16")
    (tmp_path / "text" / "image.png").write_bytes(b"\x89PNG\0")
    shutil.copy(tmp_path / "text" / "a.txt", tmp_path / "text" / "copy.txt")
    monkeypatch.setattr(indexing, "POSITIONS_PER_TASK", 1000)
    sources = {"runs": [tmp_path / "run", tmp_path / "r*"], "corpus": [tmp_path / "text"]}

    built = build_cache(cached("unused"), **sources)
    again = build_cache(cached("unused"), **sources)

    assert sorted(Path(label).name for label in built["added"]) == ["a.txt", "run", "wide.txt"]
    assert again["tokens"] == built["tokens"] > 2000 and len(again["skipped"]) == 3
    store = store_with()
    [segment] = open_segments(store.pinned(store.newest()))
    assert len(set(segment.parts["order"].tolist())) == built["tokens"] and len(store.segments.names()) == 1

    evaluation = command("evaluate", "--from", tmp_path / "run")
    context, _, static = (result["tokens_per_step"] for result in evaluation["results"])
    assert static > 2 * context and evaluation["rows_are_in_cache"]

    (tmp_path / "text" / "wide.txt").write_text(TEXTS[1])
    assert len(command("build", "--corpus", tmp_path / "text")["removed"]) == 1
    assert len(command("show")["sources"]) == 3
    assert "plain text" in command("build", "--corpus", tmp_path / "in", status=2)["error"]
    assert "no Redraft run" in command("build", "--from", tmp_path / "in", status=2)["error"]


def test_a_resumed_job_keeps_its_pinned_version_and_prune_spares_it(tmp_path, cached, command, store_with):
    store = store_with()
    add(store, "a")

    def stop_midway(progress):
        if list((tmp_path / "out").glob("part-*")):
            raise KeyboardInterrupt

    job = cached("out", {"workers.shard_rows": 4, "workers.batch_size": 2})
    with pytest.raises(KeyboardInterrupt):
        execute(plan_run(job), show_progress=stop_midway)
    add(store, "b")
    command("build")
    assert command("prune", "--keep=1")["kept"] == [1, 3]

    summary = run(job)

    stats = pq.read_table(tmp_path / "out" / "_redraft" / "stats.parquet")
    assert set(stats["cache_version"].to_pylist()) == {1} and 0 < summary["shards_computed"] < 16
    assert store.newest().sources[-1].shards == ((0, 16),) and command("prune", "--keep=1")["kept"] == [4]


def test_a_job_warns_of_a_damaged_cache_and_runs_without_it(tmp_path, cached, store_with, caplog):
    store = store_with()
    file = Path(store.segments.join(add(store, "a").segments[0].name).path)
    file.write_bytes(file.read_bytes()[:-1] + b"x")
    before = contents(tmp_path / "caches")
    summary = run(cached("out", {"input.limit": 4}))
    assert summary["complete"] and summary["cache_version"] is None and contents(tmp_path / "caches") == before
    assert f"{file} is damaged" in caplog.text and "without the cache" in caplog.text


def test_input_output_model_and_cache_all_work_on_s3(tmp_path, cached, bucket, llama, caplog):
    files = fsspec.filesystem("s3", use_listings_cache=False)
    files.put_file(str(tmp_path / "in" / "a.parquet"), f"{bucket}/in/a [1].parquet")
    files.put(f"{llama}/", f"{bucket}/model/", recursive=True)
    on_s3 = {"input.paths": [f"{bucket}/in/"], "model.name": f"{bucket}/model", "cache.url": f"{bucket}/caches"}

    first = run(cached("unused", on_s3 | {"output.path": f"{bucket}/first"}))
    built = build_cache(cached("unused", on_s3), runs=[f"{bucket}/fir*"])
    second = run(cached("second", on_s3))

    assert (built["version"], second["cache_version"]) == (2, 2) and second["steps"] < 0.7 * first["steps"]
    assert status(f"{bucket}/first")["complete"] and "without the cache" not in caplog.text
    table = pq.read_table(f"{bucket}/first".removeprefix("s3://"), filesystem=files)
    assert table["output"].to_pylist() == texts(tmp_path / "second")
    assert not any(S3_SECRET.encode() in files.cat_file(path) for path in files.find(bucket))


def test_workers_learn_from_each_other(tmp_path, job_with, monkeypatch):
    """Two workers get the same rows, the second only once the first has published them."""
    write(tmp_path / "in" / "a.parquet", text=sentences(24) * 2)

    def deal_in_turn(self, worker, wanted_rows, deal=Dispatcher._deal):
        if not hasattr(self, "first"):
            self.first = worker
        if worker == self.first:
            deal(self, worker, 0 if self.backlog.attempts else wanted_rows)
        elif self.first in self.backlog.held:
            self.supervisor.advance(worker, [], [])
        else:
            deal(self, worker, wanted_rows)

    monkeypatch.setattr(Dispatcher, "_deal", deal_in_turn)
    settings = ONE_WORKER | {"workers.count": 2, "workers.shard_rows": 24, "workers.batch_size": 1}
    run(job_with(settings))
    first, second = pq.read_table(tmp_path / "out" / "_redraft" / "stats.parquet").to_pylist()
    assert first["worker"] != second["worker"] and second["steps"] < 0.7 * first["steps"]


def test_a_worker_is_told_of_others_shards_only_as_far_as_it_can_afford():
    exchange = ShardExchange()
    receipts = [Receipt(ShardStats(shard=shard, output_tokens=100), 100) for shard in range(5)]
    exchange.note("a", WorkerStatus(receipts=receipts, rows_done={}, output_tokens=500))
    assert (exchange.news_for("a"), exchange.news_for("b"), exchange.news_for("b")) == ([], [4], [])
    exchange.note("b", WorkerStatus(receipts=[], rows_done={}, output_tokens=25))
    assert exchange.news_for("b") == [3, 2]


def test_a_second_night_computes_only_the_changed_paragraphs(tmp_path, job_with, command):
    paragraphs = sentences(24)

    def night(name, overrides=None):
        documents = ["\n\n".join(paragraphs[start : start + 4]) for start in range(0, len(paragraphs), 4)]
        write(tmp_path / "in" / "a.parquet", text=documents)
        job = {"cache.url": tmp_path / "caches", "chunking.by": "paragraph", "output.path": tmp_path / name}
        return run(job_with(ONE_WORKER | job | {"editing.minimal": True} | (overrides or {})))

    first = night("first", {"cache.read_only": True})
    assert command("build", "--from", tmp_path / "first")["results"] == 24 and not first["reused_tokens"]
    paragraphs[5] = "This one is new."
    second = night("second", {"checks.forbidden": "dollars", "speculation.strategies": "none"})
    without = night("without", {"cache.reuse": False, "cache.read_only": True})

    assert (second["reused_rows"], second["cache_version"], second["cache_version_published"]) == (5, 1, 2)
    assert second["steps"] <= 30 and second["prefill_tokens"] < first["prefill_tokens"] / 10
    assert texts(tmp_path / "second") == texts(tmp_path / "without") and not without["reused_tokens"]
    for name in "prompt_tokens", "output_tokens", "rows_by_status":
        assert second[name] == without[name]
    assert second["rows_by_flag"]["forbidden_found"] == 6  # the checks have run again
    assert [source["results"] for source in command("show")["sources"]] == [24, 1]

    reuse = command("evaluate", "--from", tmp_path / "without", "--set=cache.version=1")["reuse"]
    all_tokens = second["prompt_tokens"] + second["output_tokens"]
    assert reuse["reused_rows"] == 5
    assert reuse["share_of_tokens"] == pytest.approx(second["reused_tokens"] / all_tokens, abs=0.02)
