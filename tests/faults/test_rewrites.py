"""Runs in which a row has several rewrites, and runs that reuse results."""

import pyarrow.parquet as pq
import pytest

from pipeline import JobError, RedraftError, export, status, verify
from pipeline.cluster.start import connect
from pipeline.commands.recompute import StoredRow, recompute_rows
from pipeline.output.folder import open_run
from pipeline.output.manifest import Amendment, Span
from pipeline.output.pending import pending_work
from pipeline.output.stats import ShardStats

from ..export.runs import work
from .conftest import capitals, rows

VARIANTS = {"short": "{text}", "long": "{text} and much more"}
SEVERAL = {
    "prompt.user": None,
    "prompt.variants": VARIANTS,
    "sampling": {"n": 2, "temperature": 1, "max_new_tokens": 9},
    "limits.max_cut_fraction": 1,
}


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with connect(None):
        yield


def test_a_row_gets_each_rewrite_and_a_retry_makes_only_those_that_failed(stage):
    texts = stage.write("a", [*rows(5), None], id=range(6))
    summary = stage.run(SEVERAL)

    assert (summary["rows"], summary["input_rows"], summary["rows_done"]) == (24, 6, 24)
    assert summary["rows_by_status"] == {"ok": 10, "truncated": 10, "empty_input": 4}
    labels = list(zip(*map(stage.column, ["id", "output_prompt", "output_sample"]), strict=True))
    assert labels == [(row, name, sample) for row in range(6) for name in VARIANTS for sample in range(2)]
    assert len(stage.decoded()) == 20 and verify(stage.out)["rows_found"] == 24

    assert stage.retry(stage.out, {"sampling.max_new_tokens": 99})["rows_retried"] == 10
    assert sorted(stage.decoded()) == [f"{text} and much more" for text in texts[:5] for _ in range(2)]
    expected = [VARIANTS[name].format(text=texts[row]).upper() if texts[row] else None for row, name, _ in labels]
    settings = [source["settings"] for source in stage.column("output_source")]
    assert stage.column() == expected and settings == [0, 0, 1, 1] * 5 + [0] * 4
    assert status(stage.out)["rows_by_status"] == {"ok": 20, "empty_input": 4}

    folder, manifest = open_run(stage.out)
    stored = [StoredRow(0, 0, 1, 0, "ROW 1", None, 1), StoredRow(0, 0, 1, 0, "ROW 1", None, 2)]
    verdicts = recompute_rows(manifest.stored_job(folder.url, {}), manifest, stored, None, stage.load)
    assert list(verdicts.values()) == ["equal", "different"]

    with pytest.raises(JobError, match=r"prompt\.variants: was"):
        stage.run(SEVERAL | {"prompt.variants": dict(reversed(VARIANTS.items()))})
    for overrides in {"sampling.n": 3}, {"prompt.variants.more": "{text}!"}:
        with pytest.raises(JobError, match="A retry can't change"):
            stage.retry(stage.out, overrides)

    part = stage.out / "part-00000000.parquet"
    table = pq.ParquetFile(part).read()
    footer = pq.read_metadata(part).metadata[b"redraft"]
    pq.write_table(table.take([1, 0, *range(2, 16)]).replace_schema_metadata({b"redraft": footer}), part)
    with pytest.raises(RedraftError, match="16 rows in order"):
        verify(stage.out)


def test_a_retry_keeps_the_limit_of_a_run_with_several_rewrites(stage):
    stage.write("a", rows(6), id=range(6))
    stage.run(SEVERAL | {"input.limit": 2})

    summary = stage.retry(stage.out, {"sampling.max_new_tokens": 99})
    assert (summary["input_rows"], summary["rows"], summary["rows_done"]) == (2, 8, 8)
    stage.run(SEVERAL)
    assert stage.column("id") == [row for row in range(6) for _ in range(4)]


def test_a_later_retry_overrules_only_the_rewrites_that_it_makes():
    def retry(settings, *numbers):
        return Amendment(cause="retry", settings=settings, rows={0: (Span(0, 0, 2),)}, rewrites={0: numbers})

    amendments = [retry(1, (0, 1), (2,)), retry(2, (1,), (2, 3))]
    [work] = pending_work([(Span(0, 0, 2),)], amendments, {0: ShardStats(shard=0)}).values()
    assert (work.spans, work.rewrites, work.settings, work.output_rows(4)) == ((Span(0, 0, 1),), ((0,),), 1, 1)


def test_equal_rows_are_computed_once_but_not_in_a_retry_or_with_reuse_off(stage):
    texts = stage.write("a", ["too long for its limit", *rows(2)] * 4)
    summary = stage.run({"limits.max_cut_fraction": 1, "sampling.max_new_tokens": 9})

    assert sorted(stage.decoded()) == sorted(texts[:3]) and stage.column() == [text[:9] for text in capitals(texts)]
    assert (summary["reused_rows"], summary["reused_tokens"], summary["prefill_tokens"]) == (9, 3 * (9 + 3), 9)
    assert summary["savings"]["reuse"]["tokens"] == sum(stage.shards("reused_tokens")) == 36

    stage.retry(stage.out)
    assert stage.decoded() == texts[:1] * 4
    assert stage.run({"cache.reuse": False}, restart=True)["reused_rows"] == 0 and len(stage.decoded()) == 12


def test_a_row_that_a_retry_has_mended_reaches_the_next_step_with_a_redo(stage, tmp_path):
    stage.write("a", ["short", "too long for its limit"])
    work(stage.job({"limits.max_cut_fraction": 1, "sampling.max_new_tokens": 9}))
    second = {"input.paths": [stage.out], "output.path": tmp_path / "second", "prompt.user": "{text}!"}
    work(stage.job(second))
    assert export(tmp_path / "second", tmp_path / "early")["rows_failed_earlier"] == 1

    stage.retry(stage.out, {"sampling.max_new_tokens": 99})
    with pytest.raises(JobError, match="on_changed=redo"):
        export(tmp_path / "second", tmp_path / "new")
    stage.run(second | {"input.on_changed": "redo"})
    assert export(tmp_path / "second", tmp_path / "new")["rows_by_status"] == {"ok": 2}
    assert (tmp_path / "new" / "a.parquet" / "00000001.txt").read_text() == "TOO LONG FOR ITS LIMIT!"
