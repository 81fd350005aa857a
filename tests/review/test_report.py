import json
import random
from pathlib import Path

import pytest
from click.testing import CliRunner

from pipeline import JobError, status
from pipeline.cli.main import main
from pipeline.cli.summary import describe_run
from pipeline.commands.report.charts import by_shard, timeline
from pipeline.commands.report.examples import choose_examples
from pipeline.commands.report.report import render, write_report
from pipeline.output.folder import OutputFolder
from pipeline.output.stats import ShardStats
from pipeline.output.status import finished_statistics

from ..tables import store_part
from ..test_stored import SAMPLES


def examples_of(run, count=5):
    return choose_examples(run.lineage, finished_statistics(run.folder, run.manifest), count)


def source_of(example):
    return "".join(span.before for passage in example.diff for span in passage.spans)


def test_each_flag_and_status_has_its_rows(planned):
    rows = {topic.name: [row.row for row in own] for topic, own in examples_of(planned().store(0, 1, 2, 3)).items()}
    sample = rows.pop("ok")
    assert rows == {"length": [33], "numbers": [5, 33], "too_long": [7]}
    assert len(sample) == 5 and {row // 10 for row in sample} == {0, 1, 2, 3} and not {5, 7, 33} & set(sample)


def test_a_row_with_several_flags_is_shown_once(planned, tmp_path):
    result = write_report(planned().store(0, 1, 2, 3).url, tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    assert page.count("<article") == result["examples"] == 8
    assert page.count('id="row-3-3"') == page.count('href="#row-3-3"') == 1
    assert page.count("Party 33 ") == 2  # its source and its rewrite
    assert page.index("<article") < page.index('class="chart')


def test_only_the_parts_with_examples_are_read(planned):
    run = planned().store(0, 1, 2, 3)
    shards = finished_statistics(run.folder, run.manifest)
    Path(run.url, "part-00000001.parquet").unlink()
    assert len(choose_examples(run.lineage, shards, 1)) == 4


def test_a_source_that_was_not_kept_comes_from_the_input(planned, tmp_path):
    run = planned({"output.keep_columns": ["id"]}).store(0, 3)
    assert [source_of(row) for row in examples_of(run)["flag", "numbers"]] == [run.texts[5], run.texts[33]]

    run.input.unlink()
    write_report(run.url, tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    assert "keep the source" in page and "Party 33 must pay" in page and "<ins>" not in page


@pytest.mark.parametrize("shards", [(), (1,), (0, 1, 2, 3)])
def test_the_command_works_at_any_stage(planned, tmp_path, shards):
    run, page = planned().store(*shards), tmp_path / "new" / "r.html"
    result = json.loads(CliRunner().invoke(main, ["report", run.url, "--html", str(page), "--json"]).stdout)
    assert (result["rows_done"], result["html"]) == (10 * len(shards), str(page))
    assert result["html_bytes"] == page.stat().st_size < 40_000
    assert ("unfinished" in page.read_text()) == (len(shards) < 4)


def test_without_examples_the_page_holds_no_document(planned, tmp_path):
    run = planned().store(0, 1, 2, 3)
    assert write_report(run.url, tmp_path / "out" / "_r.html", examples=0)["examples"] == 0
    assert "dollars" not in (tmp_path / "out" / "_r.html").read_text()


def test_a_run_of_an_earlier_release_gets_a_report(tmp_path):
    result = write_report(SAMPLES / "format-1" / "run", tmp_path / "r.html")
    assert result["rows_done"] == 12 and result["examples"] == 5
    assert "No row failed a check" not in (tmp_path / "r.html").read_text()


@pytest.mark.parametrize(
    ("output", "html", "options", "cause"),
    [
        ("in", "r.html", {}, "no Redraft run"),
        ("out", "out/r.html", {}, "lies in the output folder"),
        ("out", "in/<b>a.parquet", {}, "ends in .html"),
        ("out", "in/<b>a.parquet/r.html", {}, "Can't write the report"),
        ("out", "r.html", {"examples": -1}, "--examples"),
    ],
)
def test_refusals(planned, tmp_path, output, html, options, cause):
    planned()
    with pytest.raises(JobError, match=cause):
        write_report(tmp_path / output, tmp_path / html, **options)


def test_notes_pauses_and_flags_are_shown_where_present(planned):
    run = planned().store(0)
    summary = status(run.url) | {"strategy_notes": {"auto": "chose suffix"}, "pauses_by_strategy": {"draft": 1234}}
    page = render(summary, run.lineage, finished_statistics(OutputFolder(run.url), run.manifest), {})
    for text in page, describe_run(summary):
        assert "auto: chose suffix" in text and "1,234" in text and "numbers" in text


def test_a_redo_shows_its_own_time_and_the_earlier_work_stays_on_the_timeline(planned, tmp_path):
    run = planned().store(0, 1, 2, 3)
    part = run.folder.read_part(1)
    redo = ShardStats(shard=1, worker="later", device="cpu", started_at=86_400.0, finished_at=86_460.0)
    store_part(run.folder, run.manifest, part, run.folder.read_stats(1, run.manifest.run_id).amended(redo, part, "new"))
    shards = finished_statistics(run.folder, run.manifest)
    run.folder.write_stats_table(run.manifest.run_id, shards.values())
    assert run.folder.read_stats_table(run.manifest.run_id) == list(shards.values())

    write_report(run.url, tmp_path / "report.html")
    assert "last shard stored 1970-01-02 00:01 UTC" in (tmp_path / "report.html").read_text()
    drawn = timeline(shards.values())
    bars = [(bar.start, bar.stop) for lane in drawn.lanes for track in lane.tracks for bar in track if bar.shard == 1]
    assert (sorted(bars), drawn.seconds) == ([(1, 3), (5, 65)], 65)


def test_charts_of_a_large_run_stay_small_and_lose_no_shard():
    rng = random.Random(0)
    starts = [shard + 86_400 * (shard >= 9000) for shard in range(20_000)]
    shards = {
        shard: ShardStats(
            shard=shard,
            worker=f"w{rng.randrange(300)}",
            rows_by_status={"ok": 50},
            attempts=2 if shard == 77 else 1,
            started_at=start,
            finished_at=start + 10,
            output_tokens=30,
            seconds=2,
        )
        for shard, start in enumerate(starts)
    }
    drawn = timeline(shards.values())
    bars = [bar for lane in drawn.lanes for track in lane.tracks for bar in track]
    assert len(drawn.lanes) <= 24 and len(bars) <= 1000
    assert (sum(bar.rows for bar in bars), sum(bar.retried for bar in bars)) == (1_000_000, 1)
    assert (drawn.seconds, drawn.pauses) == (20_018, [(9009, 86_391)])

    chart = by_shard(shards, 40_000, "output_tokens", "seconds")
    assert (chart.slots, len(chart.columns), {column.value for column in chart.columns}) == (100, 50, {15})
