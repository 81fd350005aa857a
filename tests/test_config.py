import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline import Job, JobError
from pipeline.config.fields import Template
from pipeline.config.reading import parse_assignment

MINIMAL = {"input.paths": "in", "output.path": "out", "model.name": "org/model", "prompt.user": "{text}"}
JOBS = sorted((Path(__file__).parent.parent / "jobs").glob("*.yaml"))


def job_with(*assignments):
    return Job.load(None, MINIMAL | dict(map(parse_assignment, assignments)))


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("sampling.temprature=1", "Unknown key 'sampling.temprature'. Did you mean 'sampling.temperature'"),
        ("model.temperature=1", "Did you mean 'sampling.temperature'"),
        ("samplng.seed=1", "Unknown key 'samplng'. Did you mean 'sampling'"),
        ("cache.ulr=x", "Did you mean 'cache.url'"),
        ("sampling.temperature=-1", "sampling.temperature must be greater than or equal to 0; got -1"),
        ("sampling.temperature=.nan", "sampling.temperature must be a finite number"),
        ("sampling.top_p=0", "sampling.top_p must be greater than 0"),
        ("sampling.top_k=true", "sampling.top_k must be a number"),
        ("sampling.stop=['']", "sampling.stop must not be empty"),
        ("sampling=3", "sampling is a section"),
        ("workers.batch_size=0", "workers.batch_size must be 'auto' or must be greater than or equal to 1"),
        ("workers.gpus=2", "at most 1"),
        ("model.dtype=int4", "model.dtype must be 'auto', 'float32'"),
        ("input.paths=[]", "input.paths must not be empty"),
        ("prompt.user={text}", "Put the text in quotes"),
        ("speculation.strategies=[sufix]", "must be one of auto, none, suffix"),
        ("speculation.strategies=[none, suffix]", "can't be chained"),
        ("speculation.strategies=[{name: suffix, n_mxa: 3}]", "Did you mean 'n_max'"),
        ("speculation={n_min: 5, strategies: [{name: suffix, n_max: 3}]}", r"n_min \(5\) is above n_max \(3\)"),
        ("prompt.template_kwargs={enable_thinking: true}", "contradicts prompt.thinking"),
        ("seed", "--set takes section.key=value"),
    ],
)
def test_a_bad_value_is_refused_with_its_key(assignment, message):
    with pytest.raises(JobError, match=message):
        job_with(assignment)


def test_each_missing_key_is_named():
    with pytest.raises(JobError, match=r"(?s)model\.name is required.*--model.*output\.path is required"):
        Job(input={"paths": ["in"]}, prompt={"user": "{text}"})


def test_values_as_people_type_them():
    job = job_with("sampling.top_p=9e-1", "speculation.budget=off", "speculation.strategies=NONE", "sampling.stop=END")
    assert (job.sampling.top_p, job.speculation.budget, job.speculation.chain(), job.sampling.stop) == (
        0.9,
        "off",
        [],
        ("END",),
    )


def test_an_entry_takes_the_sections_settings_unless_it_has_its_own():
    chain = job_with("speculation={n_max: 5, strategies: [{name: suffix, n_max: 9}, auto]}").speculation.chain()
    assert [entry.n_max for entry in chain] == [9, 5]


def test_paths_are_relative_to_the_job_file_and_overrides_to_the_working_folder(tmp_path, monkeypatch):
    (tmp_path / "jobs" / "weights").mkdir(parents=True)
    path = tmp_path / "jobs" / "job.yaml"
    path.write_text(
        "input: {paths: [a, 's3://b/c']}\noutput: {path: x}\nmodel: {name: weights}\nprompt: {user: '{text}'}"
    )
    monkeypatch.chdir(tmp_path)
    job = Job.load("jobs/job.yaml", {"output.path": "out"})
    assert job.input.paths == (str(tmp_path / "jobs" / "a"), "s3://b/c")
    assert (job.output.path, job.model.name) == (str(tmp_path / "out"), str(tmp_path / "jobs" / "weights"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model:\n  name: a\n  name: b", "line 3: the key 'name' appears twice"),
        ("prompt:\n  user: Fix: {text}", "line 2"),
        ("", "sections"),
    ],
)
def test_a_broken_job_file_is_explained(tmp_path, text, message):
    (tmp_path / "job.yaml").write_text(text)
    with pytest.raises(JobError, match=message):
        Job.load(tmp_path / "job.yaml")


@pytest.mark.parametrize("path", JOBS, ids=lambda path: path.name)
def test_the_shipped_jobs_pass_validation_without_torch_or_ray(path):
    check = (
        "import sys, pipeline.cli.main, pipeline.batch.driver as driver\n"
        "driver.prepare(driver.Job.load(sys.argv[1]), restart=True)\n"
        "assert not {'torch', 'ray', 'numba'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", check, path], check=True)


@pytest.mark.parametrize(
    ("prompt", "filled"),
    [
        ("{text} {{text}} {{{text}}}", "T {text} {T}"),
        ('{"a": {"b": "{text}"}} {} { x }', '{"a": {"b": "T"}} {} { x }'),
        ('{{"a": {"b": 1}}}', '{"a": {"b": 1}}'),
        ("{meta.title} {two words} a{2,3}", "M W a{2,3}"),
    ],
)
def test_which_braces_are_fields(prompt, filled):
    values = {"text": "T", "meta.title": "M", "two words": "W"}
    assert "".join(piece.text for piece in Template.parse(prompt, values, "prompt.user").fill(values)) == filled


@given(st.text("{}text a"), st.text("{}text a"))
def test_escaped_braces_and_values_come_through_unchanged(literal, value):
    template = Template.parse(literal.replace("{", "{{").replace("}", "}}") + "{text}", ["text"], "prompt.user")
    assert "".join(piece.text for piece in template.fill({"text": value})) == literal + value
