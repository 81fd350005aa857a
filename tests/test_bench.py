import json

import pytest
import yaml
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from pipeline import JobError, RedraftError, bench
from pipeline.cli.main import main
from pipeline.commands.bench import Run, figures
from pipeline.input.sample import spread
from pipeline.ngram.llamacpp import read_cache
from pipeline.output.manifest import PlannedFile
from pipeline.requests import BackendStats
from pipeline.rewrite.completion import Completion
from pipeline.rewrite.rewriter import Rewriter

from .tables import sentences, write
from .tiny import generate, stock


def test_the_command_reports_each_setting_and_ends_with_job_lines(tmp_path, llama):
    texts = sentences(6)
    answers = stock(llama)[1].batch_decode([generate(llama, text, 9) for text in texts], skip_special_tokens=True)
    write(tmp_path / "a.parquet", text=[*texts, None], right=[*answers[:4], "wrong", None, "unused"])
    arguments = ["bench", "--input", tmp_path / "a.parquet", "--model", llama, "--prompt", "{text}", "--repeats=2"]
    arguments += ["--strategies=SUFFIX,auto+suffix", "--batch-sizes=1,4", "--expected=right"]
    arguments = [*map(str, arguments), "--set=sampling.max_new_tokens=9"]

    result = json.loads(CliRunner().invoke(main, [*arguments, "--json"], catch_exceptions=False).stdout)
    printed = CliRunner().invoke(main, arguments, catch_exceptions=False).stdout

    settings = [(setting["strategy"], setting["batch_size"]) for setting in result["settings"]]
    assert settings == [(name, size) for size in (1, 4) for name in ("none", "suffix", "auto+suffix")]
    assert (result["rows"], result["rows_left_out"]) == (6, {"empty_input": 1})
    for setting in result["settings"]:
        assert (setting["equal_to_plain"], setting["score"]["exact"], setting["score"]["rows"]) == (6, 4, 5)
    assert yaml.safe_load(result["job_lines"]) == result["recommended"]
    assert yaml.safe_load(printed.partition("job file:")[2]).keys() == {"speculation", "workers"}
    assert [path.name for path in tmp_path.iterdir()] == ["a.parquet"]


def test_a_row_with_several_rewrites_is_timed_with_all_of_them(tmp_path, job_with):
    write(tmp_path / "in" / "a.parquet", text=[None, *sentences(3)], right=["unused", "a", None, "c"])
    job = job_with({"prompt.user": None, "prompt.variants": {"fix": "Fix: {text}", "say": "Say: {text}"}})
    result = bench(job, repeats=1, expected="right")
    assert (result["rows"], result["rows_left_out"]) == (6, {"empty_input": 2})
    assert {(setting["equal_to_plain"], setting["score"]["rows"]) for setting in result["settings"]} == {(6, 4)}


def test_repeats_alternate_and_none_learns_from_another(tmp_path, job_with, monkeypatch):
    write(tmp_path / "in" / "a.parquet", text=sentences(5))
    calls, rewrite = [], Rewriter.rewrite

    def noting(self, *arguments):
        completions = rewrite(self, *arguments)
        calls.append((bool(self.backend.loop.strategies), sum(done.steps for done in completions)))
        return completions

    monkeypatch.setattr(Rewriter, "rewrite", noting)
    bench(job_with({"speculation.budget": "off"}), batch_sizes=[2], repeats=3)
    assert [drafts for drafts, _ in calls] == [True, False, True, True, False, False, True]
    assert len({steps for drafts, steps in calls if drafts}) == 1


def test_compared_strategies_are_not_taken_for_one_chain(tmp_path, job_with, caplog):
    write(tmp_path / "in" / "a.parquet", text=sentences(2))
    bench(job_with({"speculation.filler_top_k": 2}), strategies=["suffix", "auto"], repeats=1)
    assert "filler_top_k has no effect" in caplog.text and "twice" not in caplog.text


def test_the_dynamic_lookup_file_gains_each_output_once_and_only_at_the_end(tmp_path, job_with, llama):
    write(tmp_path / "in" / "a.parquet", text=sentences(3))
    job = job_with({"cache.lookup_dynamic": tmp_path / "dynamic.bin", "speculation.budget": "off"})

    def accepted():
        result = bench(job, strategies=["suffix"], batch_sizes=[3, 4], repeats=2)
        return {setting["accepted_by_strategy"]["suffix"] for setting in result["settings"][1::2]}

    [cold] = accepted()
    stored = read_cache((tmp_path / "dynamic.bin").read_bytes(), 1000)
    pairs = sum(len(generate(llama, f"Fix: {text}", 12)) - 1 for text in sentences(3))
    assert stored.counts[stored.sizes == 3].sum() == pairs
    assert min(accepted()) > cold + 10


def test_looping_rows_are_not_timed_even_where_the_job_lets_them_run(tmp_path, job_with):
    write(tmp_path / "in" / "a.parquet", text=sentences(2))
    looping = {"sampling.presence_penalty": -50, "sampling.max_new_tokens": 400, "sampling.stop_loops": False}
    with pytest.raises(RedraftError, match=r"No row.*repeated itself"):
        bench(job_with(looping))


def test_figures_are_medians_and_a_text_must_be_equal_in_every_repeat():
    def run(seconds, *texts):
        return Run(
            seconds, [Completion(text=text, status="ok", tokens=(1,) * 6, steps=2) for text in texts], BackendStats()
        )

    result = figures([run(1, "a", "b"), run(2, "a", "B"), run(12, "a", "b")], [run(6, "a", "b")] * 3, None)
    assert [result[key] for key in ("tokens_per_second", "tokens_per_second_min", "speedup")] == [6, 1, 3]
    assert (result["equal_to_plain"], result["tokens_per_step"], result["output_tokens"]) == (1, 3, 12)


@given(st.lists(st.integers(0, 300), min_size=1, max_size=5), st.integers(1, 400))
def test_a_sample_has_distinct_rows_from_across_the_input(sizes, count):
    blank = {"url": "", "size": 0, "stamp": "", "digest": ""}
    files = [PlannedFile(name=str(at), rows=size, planned_rows=size, **blank) for at, size in enumerate(sizes)]
    spans = spread(files, count)
    rows = [sum(sizes[: int(file.name)]) + row for file, start, stop in spans for row in range(start, stop)]
    assert rows == sorted(set(rows)) and len(rows) == min(count, sum(sizes))
    assert all(stop <= file.rows for file, _, stop in spans) and (len(rows) < 8 or rows[-1] > sum(sizes) * 0.7)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"strategies": ["fast"]}, "--strategies fast"),
        ({"batch_sizes": [0]}, "--batch-sizes"),
        ({"repeats": 0}, "--repeats"),
        ({"expected": "Text"}, "Did you mean 'text'"),
        ({"expected": "id"}, "column of text"),
    ],
)
def test_bad_options_are_refused(tmp_path, job_with, options, cause):
    write(tmp_path / "in" / "a.parquet", text=["a"], id=[1])
    with pytest.raises(JobError, match=cause):
        bench(job_with(), **options)
