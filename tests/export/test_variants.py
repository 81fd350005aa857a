"""Runs with several rewrites of each row."""

import pytest

from pipeline import JobError, export

from ..input.steps import put
from .runs import contents, json_lines, printed_by_export, work

SEVERAL = {
    "prompt.user": None,
    "prompt.variants": {"faq": "{text}?", "loud one": "{text}!!!"},
    "sampling": {"n": 2, "temperature": 1, "max_new_tokens": 6},
    "checks": False,
}


@pytest.fixture
def run(tmp_path, job_with):
    """The second variant of b.md is cut off."""
    put(tmp_path / "in", {"a.md": "one", "deep/b.md": "three"})
    return work(job_with(SEVERAL))


def test_a_table_has_every_rewrite_or_the_chosen_ones(run, tmp_path):
    result = export(run, tmp_path / "all.jsonl")
    labels = [(row["text"], row["output_prompt"], row["output_sample"]) for row in json_lines(tmp_path / "all.jsonl")]
    assert labels == [(text, name, n) for text in ("one", "three") for name in ("faq", "loud one") for n in (0, 1)]
    assert result["rows_by_variant"] == {"faq": 4, "loud one": 4}

    printed_by_export(run, "--to", tmp_path / "some.jsonl", "--variant", "loud one", "--sample", "1", "--status", "ok")
    [row] = json_lines(tmp_path / "some.jsonl")
    assert (row["output"], row["output_sample"]) == ("ONE!!!", 1)


def test_each_rewrite_of_a_document_has_a_folder_of_its_own(run, tmp_path):
    printed = printed_by_export(run, "--to", tmp_path / "all")
    files = contents(tmp_path / "all")
    assert len(files) == 8 and files["faq/sample-1/deep/b.md"] == b"THREE?"
    assert "  deep/b.md (loud one/sample-1): truncated" in printed.splitlines()
    export(run, tmp_path / "first", sample=0, status=["ok"])
    assert sorted(contents(tmp_path / "first")) == ["faq/a.md", "faq/deep/b.md", "loud one/a.md"]
    export(run, tmp_path / "one", variant="faq", sample=0)
    assert contents(tmp_path / "one") == {"a.md": b"ONE?", "deep/b.md": b"THREE?"}


def test_a_source_takes_only_a_rewrite_that_was_chosen(run, tmp_path):
    for options, message in (
        ({}, r"--variant \(faq, loud one\) and --sample \(0, 1\)"),
        ({"variant": "faq"}, "Choose one with --sample"),
        ({"variant": "fak"}, "Did you mean 'faq'"),
        ({"sample": 2}, "samples 0 to 1"),
    ):
        with pytest.raises(JobError, match=message):
            export(run, in_place=True, **options)
    assert export(run, in_place=True, variant="faq", sample=1)["rows"] == 2
    assert contents(tmp_path / "in") == {"a.md": b"ONE?", "deep/b.md": b"THREE?"}
    assert export(run, tmp_path / "a.jsonl")["edited_sources"] == []


def test_a_variant_that_loses_every_row_is_counted_and_named(tmp_path, job_with, caplog):
    put(tmp_path / "in", {"b.md": "three"})
    run = work(job_with(SEVERAL))
    assert export(run, tmp_path / "ok.csv", status=["ok"])["rows_by_variant"] == {"faq": 2, "loud one": 0}
    assert "Every row of the variant loud one was left out" in caplog.text
    assert "By variant: faq 2, loud one 2." in printed_by_export(run, "--to", tmp_path / "all.csv")


def test_the_card_has_each_variants_prompt_and_count(run, tmp_path):
    export(run, tmp_path / "set", card=True, status=["ok"])
    card = (tmp_path / "set" / "README.md").read_text()
    assert "by variant:\n  faq: 4\n  loud one: 2\n" in card and "sampling.n: 2" in card
    assert "chunking." not in card and ": null" not in card
    assert "variant `loud one`:\n\n```text\n{text}!!!\n```" in card
