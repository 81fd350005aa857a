"""The report of a run with several rewrites of each row."""

import pytest

from pipeline.commands.lineage import Lineage
from pipeline.commands.report import variants
from pipeline.commands.report.examples import choose_examples
from pipeline.commands.report.report import write_report
from pipeline.commands.report.variants import compare_variants
from pipeline.output.folder import open_run
from pipeline.output.status import finished_statistics

from ..export.runs import work
from ..tables import write


def test_each_variant_has_its_figures(with_variants):
    figures = compare_variants(Lineage(*open_run(with_variants)).last, [0, 1])
    assert {name: dict(own.statuses) for name, own in figures.items()} == {
        "faq": {"ok": 6, "empty_input": 2},
        "loud one": {"ok": 4, "truncated": 2, "empty_input": 2},
    }
    assert [own.mean_characters for own in figures.values()] == pytest.approx([14 / 3, 10])
    assert [dict(own.flags) for own in figures.values()] == [{}, {"not_extracted": 2}]


def test_each_variant_has_its_examples_which_name_their_sample(with_variants):
    folder, manifest = open_run(with_variants)
    examples = choose_examples(Lineage(folder, manifest), finished_statistics(folder, manifest), 9)
    rows = {topic.name: [(row.row, row.rewrite) for row in own] for topic, own in examples.items()}
    assert list(rows)[-2:] == ["faq", "loud one"]
    assert rows["truncated"] == [(2, "loud one, sample 0"), (2, "loud one, sample 1")]
    assert rows["faq"] == [(row, f"faq, sample {sample}") for row in range(3) for sample in range(2)]


def test_a_variant_is_shown_although_all_its_rows_are_flagged(job_with, tmp_path):
    write(tmp_path / "in" / "a.parquet", text=["one"])
    prompts = {"prompt.user": None, "prompt.variants": {"faq": "{text}?", "plain": "{text}"}}
    write_report(work(job_with(prompts | {"output.extract": "[?]"})), tmp_path / "r.html")
    assert 'href="#variant-plain"' in (tmp_path / "r.html").read_text()


def test_a_large_run_is_compared_on_some_parts_and_says_so(with_variants, tmp_path, monkeypatch):
    monkeypatch.setattr(variants, "_MOST_PARTS", 1)
    write_report(with_variants, tmp_path / "r.html", examples=0)
    page = (tmp_path / "r.html").read_text()
    assert "From 8 rows across the run." in page and 'href="#variant-' not in page


def test_a_run_without_variants_shows_none(planned, tmp_path):
    write_report(planned().store(0).url, tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    assert 'id="variants"' not in page and "pill variant" not in page
