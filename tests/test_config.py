"""Job files, overrides, validation, lint warnings, the JSON Schema and prompt templates."""

import json
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import click
import jsonschema
import pytest
import yaml
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from pipeline import Job, JobError
from pipeline.cli.llamacpp import llamacpp_flags
from pipeline.cli.options import takes_job
from pipeline.config.fields import Template
from pipeline.config.job_file import parse_assignment, with_overrides
from pipeline.config.lint import lint_redo, lint_speculation
from pipeline.config.schema import job_schema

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
        ("speculation.strategies=[draft]", "'draft' needs draft_model"),
        ("speculation={eagle3_head: a/b, strategies: [eagle3, auto]}", "same model"),
        ("speculation.filler_top_k=0", "filler_top_k must be greater than or equal to 1"),
        ("workers={count: 4, max: 2}", r"count \(4\) is above max"),
        ("prompt.template_kwargs={enable_thinking: true}", "contradicts prompt.thinking"),
        ("seed", "--set takes section.key=value"),
    ],
)
def test_a_bad_value_is_refused_with_its_key(assignment, message):
    with pytest.raises(JobError, match=message):
        job_with(assignment)


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ("{p_split: 0.2}", "speculation.p_split has no effect, since [auto] doesn't use it. It is for draft, eagle3."),
        ("{strategies: [{name: nasd, p_min: 0.5}]}", "p_min has no effect on 'nasd'."),
        ("{n_max: 8, strategies: [{name: nasd, n_max: 4}]}", "speculation.n_max has no effect, since each"),
        ("{strategies: ngram-simple, ngram_size_m: 4}", "'ngram-simple' never drafts, since ngram_size_m (4) is below"),
        ("{strategies: [nasd, ngram-mod], ngram_size_n: 4, n_min: 0, p_split: null, min_acceptance_rate: 0.3}", None),
    ],
)
def test_a_setting_without_effect_gets_a_warning(settings, warning):
    job = job_with(f"speculation={settings}")
    warnings = lint_speculation(job.speculation, job.cache)
    assert [message[: len(warning or "")] for message in warnings] == ([warning] if warning else [])


def test_a_redo_by_paragraph_is_told_that_it_needs_a_cache():
    jobs = [job_with("input.on_changed=redo", "chunking.by=paragraph", *more) for more in ([], ["cache.url=caches"])]
    assert [len(list(lint_redo(job.input, job.chunking, job.cache))) for job in jobs] == [1, 0]


def test_each_strategy_has_its_own_defaults():
    names = "speculation={draft_model: a/b, strategies: [ngram-simple, ngram-mod, {name: ngram-mod, n_max: 8}, draft]}"
    simple, mod, short, draft = job_with(names).speculation.parts()
    assert [(part.ngram_size_n, part.n_min, part.n_max) for part in (simple, mod, short)] == [
        (12, 0, 48),
        (24, 48, 64),
        (24, 8, 8),
    ]
    assert (draft.n_max, draft.n_min, draft.p_min, draft.p_split) == (16, 0, 0.75, 0.1)


def test_each_missing_key_is_named():
    with pytest.raises(JobError, match=r"(?s)model\.name is required.*--model.*output\.path is required"):
        Job(input={"paths": ["in"]}, prompt={"user": "{text}"})


def test_values_as_people_type_them():
    job = job_with("sampling.top_p=9e-1", "speculation.budget=off", "speculation.strategies=NONE", "sampling.stop=END")
    assert job.sampling.top_p == 0.9
    assert job.speculation.budget == "off"
    assert job.speculation.chain() == []
    assert job.sampling.stop == ("END",)


def test_a_name_that_looks_like_a_number_stays_as_typed():
    job = job_with("cache.domain=2024.10", "input.paths=[1.10, 2024_01]", "sampling.top_p=0.50", "input.limit=1_000")
    assert (job.cache.domain, [Path(path).name for path in job.input.paths]) == ("2024.10", ["1.10", "2024_01"])
    assert (str(job.sampling.top_p), job.input.limit) == ("0.5", 1000)


@pytest.mark.parametrize(
    ("lines", "warning"),
    [
        (r"user: Fix:\n\n{text}", "line 2: prompt.user has a backslash and an n"),
        ("user: Fix {text} as in rule #2", "line 2: prompt.user ends before the #"),
        ('user: a\nchecks:\n  forbidden: "\\bold"', "line 4: checks.forbidden has a backspace"),
        (r'user: "Fix #2:\n{text} \\n"', ""),
        (r"user: Keep \newline in {text}  # LaTeX", ""),
    ],
)
def test_yaml_that_means_something_else_is_pointed_out(tmp_path, caplog, lines, warning):
    (tmp_path / "job.yaml").write_text(f"prompt:\n  {lines}")
    Job.load(tmp_path / "job.yaml", MINIMAL)
    assert [warning in message for message in caplog.messages] == ([True] if warning else [])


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
        ("# A job\nsampling:\n  seed: 1\n  top_p: 2", r"job.yaml, line 4: sampling.top_p must be less"),
        ("model:\n  nmae: a", "line 2: Unknown key 'model.nmae'"),
        ("model:\n\tname: a", "line 2.*spaces, not tabs"),
        ('output:\n  path: "C:\\data"', "line 2.*single quotes"),
        ("output:\n  path: ${NO_SUCH_VARIABLE}/out", "line 2: output.path: .*NO_SUCH_VARIABLE is not set"),
        ("prompt:\n  user_file: none.txt", r"line 2: prompt.user_file: .*none\.txt doesn't exist"),
        ("prompt:\n  user: a\n  user_file: job.yaml", "line 3.*Keep one"),
        ("input:\n  path: a", "line 2: Unknown key 'input.path'. Did you mean 'input.paths'"),
        ("input:\n  paths: [${HOME}/a]", "line 2.*a variable needs quotes"),
        ("input:\n  paths: *.csv", r"line 2.*starts with \* needs quotes"),
        ("input:\n\xa0\xa0paths: a", "line 2.*plain spaces"),
        ("prompt.user: hi {text}", "write 'user:' indented below 'prompt:'"),
        ("input:\n---\n", "line 2: expected a single document"),
        ("input:\n  paths: \a", "line 2 has an unacceptable character"),
        ("speculation:\n  strategies: [{name: nasd, n_max: x}, foo]", "n_max of entry 1 must be a valid integer; got"),
        ("a: " + "[" * 100_000, "at most 32 levels"),
        ("a: &a [*a]", "within itself"),
        ("a0: &a0 []\n" + "".join(f"a{at + 1}: &a{at + 1} [*a{at}]\n" for at in range(99)), "at most 32 levels"),
        (
            "a0: &a0 {x: 1}\n" + "".join(f"a{at + 1}: &a{at + 1} {{<<: [{f'*a{at},' * 9}]}}\n" for at in range(12)),
            "100,000 values",
        ),
        ("#" * (5 << 20), "over 4 MB"),
    ],
    ids=lambda value: value[:30],
)
def test_a_broken_job_file_is_explained(tmp_path, text, message):
    (tmp_path / "job.yaml").write_text(text)
    with pytest.raises(JobError, match=message):
        Job.load(tmp_path / "job.yaml")


def test_a_job_file_as_people_save_it(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("BUCKET", "s3://b")
    (tmp_path / "fix.txt").write_bytes("\ufeffFix é:\r\n\r\n{text}\r\n".encode())
    lines = (
        "\ufeffinput: {paths: [~/in, '${BUCKET}/in', 007], limit: 1e3}",
        "output: {path: out}",
        "model: {name: a/b}",
        "prompt: {user_file: fix.txt}",
        "sampling: {temperature: 1e-3}",
    )
    path = tmp_path / "job.yaml"
    path.write_bytes("\r\n".join(lines).encode())
    job = Job.load(path)
    assert job.input.paths == (str(tmp_path / "home" / "in"), "s3://b/in", str(tmp_path / "007"))
    assert (job.input.limit, job.sampling.temperature, job.prompt.user) == (1000, 0.001, "Fix é:\n\n{text}")
    assert Job.load(path, {"prompt.user": "{text}"}).prompt.user == "{text}"
    (tmp_path / "other.txt").write_text("Mend: {text}")
    assert Job.load(path, {"prompt.user_file": tmp_path / "other.txt"}).prompt.user == "Mend: {text}"
    with pytest.raises(JobError, match=r"^sampling\.temperature must"):  # the file's line isn't at fault
        Job.load(path, {"sampling.temperature": -1})


@pytest.mark.parametrize(
    ("assignment", "is_valid"),
    [
        ("sampling={temperature: 1e-3, stop: END, stop_loops: 'no', max_new_tokens: 1e3}", True),
        ("speculation={strategies: Suffix, budget: off}", True),
        ("speculation.strategies={name: suffix, n_max: 3}", True),
        ("speculation.strategies=[NASD, {name: suffix}]", True),
        ("model={name: a/b, quantize: off, revision: 123}", True),
        (f"prompt={{user_file: {json.dumps(__file__)}}}", True),
        ("workers=", True),
        ("sampling.temprature=1", False),
        ("sampling.top_p=2", False),
        ("sampling.top_k=many", False),
        ("input.format=xml", False),
        ("speculation.strategies=[{n_max: 3}]", False),
        ("speculation.n_max=2000", False),
    ],
    ids=lambda value: str(value)[:30],
)
def test_the_schema_agrees_with_validation(assignment, is_valid):
    values = with_overrides({}, MINIMAL | dict([parse_assignment(assignment)]))
    assert jsonschema.Draft202012Validator(job_schema()).is_valid(values) == is_valid
    with nullcontext() if is_valid else pytest.raises(JobError):
        job_with(assignment)


def test_the_schema_takes_the_shipped_jobs_and_every_default():
    for values in job_with().model_dump(mode="json"), *(yaml.safe_load(path.read_text()) for path in JOBS):
        jsonschema.validate(values, job_schema())


@pytest.mark.parametrize("path", JOBS, ids=lambda path: path.name)
def test_the_shipped_jobs_pass_validation_without_torch_or_ray(path):
    check = (
        "import sys, pipeline.cli.main, pipeline.driver.run as driver\n"
        "job = driver.Job.load(sys.argv[1])\n"
        "is_second_step = '/out/' in job.input.paths[0]\n"
        "assert job.output.path.startswith('s3://') or is_second_step or driver.plan_run(job, restart=True)\n"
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


def test_llamacpps_flags_become_keys_and_a_types_own_flag_stays_with_it():
    seen = []
    command = click.command()(takes_job("input", "output", "prompt")(llamacpp_flags(lambda job: seen.append(job))))
    flags = "--model=a/b --spec-type=ngram-mod,draft-simple -md a/c --spec-ngram-mod-n-min=9 --spec-draft-n-max=12"
    assert CliRunner().invoke(command, flags.split()).exit_code == 0
    parts = [(part.name, part.model, part.n_min, part.n_max) for part in seen[0].speculation.parts()]
    assert parts == [("ngram-mod", None, 9, 12), ("draft", "a/c", 0, 12)]
