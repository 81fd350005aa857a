"""Slips in a prompt, a path or a command line, which must not pass in silence."""

import hashlib
import random
from pathlib import Path

import fsspec
import pytest
from click.testing import CliRunner
from fsspec.implementations.local import LocalFileSystem
from hypothesis import assume, given
from hypothesis import strategies as st

from pipeline import Engine, JobError
from pipeline.cli.main import main
from pipeline.commands.cache.manage import open_store
from pipeline.commands.retry import retry
from pipeline.config.fields import find_column, near_misses
from pipeline.driver.plan import plan_run

from ..tables import write
from .steps import start

COLUMNS = ["text", "Variant Price", "Body (HTML)", "Größe in cm", "2024"]


@pytest.fixture
def products(tmp_path):
    write(tmp_path / "in" / "a.parquet", **{name: ["x"] for name in COLUMNS})


@given(st.sampled_from(COLUMNS[1:4]), st.integers(0, 12), st.integers(0, 1), st.text("aeq ", max_size=1))
def test_one_slip_in_a_name_is_a_near_miss(column, at, removed, added):
    name = column[:at] + added + column[at + removed :]
    assume(" " in name and not find_column(name, COLUMNS))
    assert list(near_misses(f"A {{{name}}}, {{{{{name}}}}}.", COLUMNS)) == [(name, column)]


@pytest.mark.parametrize(
    ("overrides", "column"),
    [
        ({"prompt.user": "{text} {Variant Prise}"}, "Variant Price"),
        ({"prompt.user": "{Price Variant}"}, "Variant Price"),
        ({"prompt.user": "{text} { Variant Price }"}, "Variant Price"),
        ({"prompt.user": "{2024} {text }"}, "text"),
        ({"prompt.system": "{Body HTML}"}, r"Body \(HTML\)"),
        ({"checks.required": ["{Variant Prise}"]}, "Variant Price"),
    ],
)
def test_a_near_miss_of_a_column_is_refused(products, job_with, overrides, column):
    with pytest.raises(JobError, match=f"{next(iter(overrides))} has the field.*Did you mean '{column}'"):
        plan_run(job_with(overrides))


def test_an_engine_refuses_a_near_miss(llama):
    with pytest.raises(JobError, match="Did you mean 'Variant Price'"):
        Engine(llama, "{text} {Variant Prise}", fields=COLUMNS)


def test_json_code_and_placeholders_stay_literal(products, job_with, caplog):
    literal = '{"Variant Price": 1} {"text"} {text: string} {your answer here} {2025} { color } {{Variant Prise}}'
    assert plan_run(job_with({"prompt.user": f"{{text}} {literal}"})).resolved.templates.fields == ["text"]
    assert not caplog.text
    plan_run(job_with({"prompt.user": "{2024} const { text } = row"}))
    assert "keeps { text } as it is typed" in caplog.text


def test_a_run_that_has_a_near_miss_resumes_but_a_retry_brings_in_none(products, job_with, monkeypatch, caplog):
    job = job_with({"prompt.user": "{text} {Variant Prise}"})
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("pipeline.input.columns.lint_fields", lambda *_, **__: [])
        stored = start(job)
    assert start(job).run_id == stored.run_id
    assert "keeps {Variant Prise} as it is typed" in caplog.text
    with pytest.raises(JobError, match=r"Did you mean 'Body \(HTML\)'"):
        retry(job.output.path, {"prompt.user": "{text} {Body HTML}"}, dry_run=True)


def test_the_documents_column_is_suggested_for_text(tmp_path, job_with):
    write(tmp_path / "in" / "a.parquet", next=[1], body=["x"])
    with pytest.raises(JobError, match=r"Did you mean 'body'\?.*write \{body\}"):
        plan_run(job_with({"input.text_column": "body"}))
    with pytest.raises(JobError, match=r"no column 'document'\. Did you mean 'body'"):
        plan_run(job_with({"input.text_column": "document"}))


class HubLike(fsspec.AbstractFileSystem):
    """Local files with the facts that the Hub's driver gives of a file: a hash, and no time."""

    protocol = "hublike"
    root_marker = "/"
    keys = ("name", "size", "type", "blob_id")

    def ls(self, path, detail=True, **options):
        entries = LocalFileSystem().ls(path, detail=True)
        for entry in entries:
            is_file = entry["type"] == "file"
            entry["blob_id"] = hashlib.sha1(Path(entry["name"]).read_bytes()).hexdigest() if is_file else None
        return [{key: entry[key] for key in self.keys} if detail else entry["name"] for entry in entries]

    def _open(self, path, mode="rb", **options):
        return LocalFileSystem().open(path, mode)


def test_an_edit_on_the_hub_is_seen_also_in_a_run_that_began_without_stamps(tmp_path, job_with, monkeypatch):
    fsspec.register_implementation("hublike", HubLike, clobber=True)
    file = write(tmp_path / "in" / "a.parquet", text=["x"], noise=[random.Random(0).randbytes(200_000)])
    job = job_with({"input.paths": [f"hublike://{file}"]})
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(HubLike, "keys", HubLike.keys[:-1])
        assert start(job).files[0].stamp == ""
    assert start(job).files[0].stamp == hashlib.sha1(file.read_bytes()).hexdigest()
    edited = bytearray(file.read_bytes())
    edited[1000] ^= 1  # far from the footer
    file.write_bytes(edited)
    with pytest.raises(JobError, match="has changed"):
        plan_run(job)


@pytest.mark.parametrize("url", ["hf://datasets/a/b", "simplecache::hf://buckets/a/b"])
def test_the_hub_is_refused_as_an_output_or_a_cache(products, job_with, monkeypatch, url):
    monkeypatch.setattr(fsspec, "url_to_fs", lambda *_, **__: pytest.fail("it must be refused before it is opened"))
    for attempt in (
        lambda: plan_run(job_with({"output.path": url})),
        lambda: plan_run(job_with({"cache.url": url})),
        lambda: open_store(job_with({"cache.url": url}), writes=True),
        lambda: retry(url),
    ):
        with pytest.raises(JobError, match=r"can't create a file exclusively.*Use a folder"):
            attempt()


@pytest.mark.parametrize("option", ["--prompt", "--model", "--output", "--limit"])
def test_a_short_form_given_twice_is_refused(option):
    result = CliRunner().invoke(main, ["run", f"{option}=1", f"{option}=2"])
    assert result.exit_code == 2 and f"{option} is given more than once" in result.stderr


def test_a_short_form_that_set_overrides_is_named():
    result = CliRunner().invoke(main, ["run", "--limit=1", "--limit=1", "--set=input.limit=2"])
    assert "--set input.limit overrides its short form, so 1 is not used" in result.stderr
