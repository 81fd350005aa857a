"""Drafting models, lookup files and llama.cpp's flags, as far as they are settled before any work."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import click
import huggingface_hub
import numpy as np
import pytest
from click.testing import CliRunner

from pipeline import JobError
from pipeline.cache import lookup_files
from pipeline.cli.llamacpp import llamacpp_flags
from pipeline.cli.main import main
from pipeline.cli.options import list_option, takes_job
from pipeline.config.lint import lint_speculation
from pipeline.driver import run as driver
from pipeline.driver.plan import plan_run
from pipeline.worker.loading import load_rewriter

from ..tables import write
from ..tiny import make_tokenizer, save_model, save_relative
from .test_eagle3 import save_head


@pytest.fixture
def job_file(tmp_path, job_with):
    write(tmp_path / "in" / "a.parquet", text=["Pay."])
    (tmp_path / "job.yaml").write_text(job_with().model_dump_json(exclude_unset=True))
    return tmp_path / "job.yaml"


def head_in(folder, target, layout="specforge", **options):
    folder.mkdir()
    save_head(folder, target, layout, **options)
    return folder


def test_what_does_not_suit_is_refused_before_any_work(tmp_path, job_file, llama, monkeypatch):
    monkeypatch.setattr(driver, "connect", None)
    stranger = save_model(tmp_path / "stranger", tokenizer=make_tokenizer(pieces="words"))
    cut = head_in(tmp_path / "cut", llama)
    (cut / "model.safetensors").write_bytes((cut / "model.safetensors").read_bytes()[:-9])
    (tmp_path / "foreign.bin").write_bytes(np.array([5, 7, -1, -1, 1, 99_999, 3], "<i4").tobytes())
    head = ["--spec-type=draft-eagle3", "-md"]
    cases = {
        "has another tokenizer": ["-md", stranger],
        "is a head, not a draft model": ["-md", cut],
        "GGUF": ["-md", "small.gguf"],
        "a whole model goes in draft_model": [*head, llama],
        "width of 32": [*head, head_in(tmp_path / "narrow", llama, "pickle", target_hidden_size=32)],
        "trained with another tokenizer": [*head, head_in(tmp_path / "ours", llama, redraft={"tokenizer": "other"})],
        "lm_head is": [*head, head_in(tmp_path / "shapes", llama, draft_vocab_size=99)],
        "damaged or incomplete": [*head, cut],
        "made with another tokenizer": ["-lcd", tmp_path / "foreign.bin"],
        "not a llama.cpp n-gram cache": ["-lcs", job_file],
    }
    for cause, flags in cases.items():
        for command in ["run"], ["run", "--dry-run"], ["bench"]:
            result = CliRunner().invoke(main, [*command, *map(str, [job_file, *flags])], catch_exceptions=False)
            assert result.exit_code == 2 and cause in result.stderr and "Loading" not in result.stderr
    assert not (tmp_path / "out").exists()


def test_what_suits_is_accepted_without_torch(tmp_path, job_file, llama):
    (tmp_path / "empty.bin").touch()
    settings = {
        "speculation.draft_model": str(llama),
        "speculation.eagle3_head": str(head_in(tmp_path / "head", llama)),
        "cache.lookup_static": str(tmp_path / "empty.bin"),
    }
    program = (
        "import sys; from pipeline import Job; from pipeline.driver.plan import plan_run; "
        f"plan_run(Job.load({str(job_file)!r}, {settings!r})); sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True, cwd=Path(__file__).parents[2])


def test_a_config_with_other_keys_is_judged_as_transformers_reads_it(tmp_path, job_file, job_with, tiny_model):
    gpt2 = tiny_model("gpt2")
    job = job_with({"model.name": gpt2, "speculation.eagle3_head": head_in(tmp_path / "head", gpt2)})
    assert list(plan_run(job).resolved.drafters) == [str(tmp_path / "head")]


def test_a_long_lookup_file_is_judged_by_its_start(tmp_path, job_file, job_with, monkeypatch):
    monkeypatch.setattr(lookup_files, "_CHECKED_BYTES", 40)
    (tmp_path / "cache.bin").write_bytes(np.array([5, 7, -1, -1, 1, 9, 3] * 2, "<i4").tobytes())
    plan_run(job_with({"cache.lookup_static": tmp_path / "cache.bin"}))
    with pytest.raises(JobError, match="not a llama"):
        plan_run(job_with({"cache.lookup_static": job_file}))


def test_workers_load_the_hub_commits_that_the_call_began_with(tmp_path, job_file, job_with, llama, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    models = {"draft": save_relative(tmp_path / "draft", llama), "head": head_in(tmp_path / "head", llama)}
    for name, folder in models.items():
        shutil.copytree(folder, tmp_path / "hub" / f"models--us--{name}" / "snapshots" / ("a" * 40))
        (tmp_path / "hub" / f"models--us--{name}" / "refs").mkdir()
        (tmp_path / "hub" / f"models--us--{name}" / "refs" / "main").write_text("a" * 40)
    resolved = plan_run(job_with({"speculation": {"draft_model": "us/draft", "eagle3_head": "us/head"}})).resolved
    for branch in (tmp_path / "hub").glob("*/refs/main"):
        branch.write_text("b" * 40)  # which can't be had
    assert load_rewriter(resolved, None).backend.loop.strategies == ["suffix", "eagle3", "draft"]


@pytest.mark.parametrize(
    ("flags", "parts"),
    [
        ("--spec-type ngram-simple --spec-type=nasd --spec-default", "ngram-simple:48 nasd:5 ngram-mod:64"),
        ("--set speculation.strategies=[draft-eagle3] -md a/head", "eagle3:16:a/head"),
        ("--strategies suffix+eagle3 -md a/head", "suffix:32 eagle3:16:a/head"),
        ("--strategies ngram-mod --spec-ngram-mod-n-max 7", "suffix:32 ngram-mod:7"),
        ("-md a/small --draft 3", "draft:3:a/small"),
    ],
)
def test_flags_reach_the_strategies_that_will_run(flags, parts):
    def show(job, strategies):
        found = [[part.name, part.n_max, part.model] for part in job.speculation.parts()]
        click.echo(json.dumps([":".join(str(value) for value in part if value) for part in found]))

    compares = list_option("--strategies", str, "", "")
    command = click.command()(takes_job("input", "output", "prompt")(compares(llamacpp_flags(show))))
    result = CliRunner().invoke(command, ["--model=a/b", *flags.split()], catch_exceptions=False)
    assert json.loads(result.stdout) == parts.split()


@pytest.mark.parametrize(
    ("settings", "remark"),
    [
        ({"speculation.strategies": ["auto", "suffix"]}, "'suffix' is in [auto, suffix] twice"),
        ({"speculation": {"budget": "off", "draft_model": "a/b"}}, "'auto' takes its models for free"),
        ({"cache": {"lookup_dynamic": "a.bin", "dynamic_mb": 0}}, "no room for cache.lookup_dynamic"),
    ],
)
def test_settings_that_work_against_each_other_get_a_remark(job_with, settings, remark):
    job = job_with(settings)
    assert [remark in own for own in lint_speculation(job.speculation, job.cache)] == [True]
