"""The backend section: how it may be typed, what it refuses, and what a resumed run compares."""

import shutil
import sys
from datetime import date

import pytest

from pipeline import Job, JobError, bench
from pipeline.checkpoints.served import pin_for_backend
from pipeline.output.identity import Settings, decisive_settings, require_same_job

from ..tiny import make_tokenizer, save_model

VLLM = {"backend.name": "vllm"}
LLAMA = {"backend.name": "llama-server", "backend.model": "org/model-GGUF:Q4_K_M"}
ENDPOINT = {"backend.name": "endpoint", "backend.url": "http://127.0.0.1:9/v1"}


@pytest.mark.parametrize(
    ("backend", "key", "value"),
    [
        ({}, "workers.gpus", 2),
        (LLAMA, "workers.gpus", 2),
        (VLLM, "workers.gpus", 1.5),
        (ENDPOINT, "workers.gpus", 1),
        (VLLM, "model.quantize", "int8"),
        (VLLM | {"sampling.temperature": 0.5}, "cache.url", "cache"),
        (VLLM, "cache.lookup_static", "file"),
        (VLLM, "speculation.strategies", "ngram-mod"),
        (VLLM, "speculation.p_min", 0.5),
        (VLLM, "speculation.draft_model", "org/small"),
        (VLLM, "sampling.presence_penalty", 3),
        (LLAMA, "speculation.strategies", "nasd"),
        (LLAMA, "speculation.strategies", "suffix"),
        (LLAMA, "speculation.p_min", 0.5),
        (LLAMA, "speculation.min_acceptance_rate", 0.5),
        (LLAMA | {"speculation.strategies": "ngram-cache"}, "speculation.n_max", 4),
        (LLAMA, "sampling.presence_penalty", 1),
        (LLAMA, "workers.kv_cache_mb", 100),
        (LLAMA, "cache.lookup_dynamic", "file"),
        (LLAMA | {"cache.url": "cache"}, "cache.lookup_static", "file"),
        (ENDPOINT, "sampling.top_k", 20),
        (ENDPOINT, "sampling.repetition_penalty", 1.1),
        (ENDPOINT, "speculation.strategies", "suffix"),
        (ENDPOINT, "speculation.n_max", 4),
        (ENDPOINT, "model.dtype", "float16"),
        (ENDPOINT | {"cache.reuse": False}, "cache.url", "cache"),
    ],
)
def test_a_setting_that_a_backend_cannot_honour_is_refused(job_with, backend, key, value):
    job_with(backend)
    with pytest.raises(JobError, match=f"^{key} "):
        job_with(backend | {key: value})


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"backend.name": "sglang"}, "'vllm'"),
        ({"backend.url": "http://host/v1"}, "url is for endpoint, but name is native"),
        ({"backend.name": "endpoint"}, "needs backend.url"),
        ({"backend.name": "llama-server"}, "needs backend.model"),
        (ENDPOINT | {"backend.args": ["--x"]}, "args is for vllm or llama-server"),
        (ENDPOINT | {"backend.url": "host:8000/v1"}, "such as http://host:8000/v1"),
        (VLLM | {"backend.args": ["--host=0.0.0.0"]}, "on loopback"),
        (VLLM | {"backend.args": "--api_key sk-secret"}, "would be stored"),
        (ENDPOINT | {"backend.url": "https://me:sk-secret@host/v1"}, "Use api_key_env"),
        (ENDPOINT | {"backend.url": "https://host/v1?key=sk-secret"}, "Use api_key_env"),
        (ENDPOINT | {"backend.api_key_env": "sk-secret"}, "not the key"),
    ],
)
def test_a_faulty_section_is_refused_without_repeating_a_secret(job_with, overrides, message):
    with pytest.raises(JobError, match=message) as refusal:
        job_with(overrides)
    assert "sk-secret" not in str(refusal.value)


@pytest.mark.parametrize("args", ["-c 512 --name 'a b'", ["-c", 512, "--name", "a b"], ["-c 512", '--name "a b"']])
def test_flags_may_be_typed_as_a_line_or_a_list(job_with, args):
    assert job_with(VLLM | {"backend.args": args}).backend.args == ("-c", "512", "--name", "a b")


def test_paths_are_relative_to_the_job_file_and_names_stay_names(tmp_path, job_with):
    def backend_of(section, overrides=None):
        (tmp_path / "job.yaml").write_text(f"backend: {section}")
        rest = {"input.paths": "in", "output.path": "out", "model.name": "a/b", "prompt.user": "{text}"}
        return Job.load(tmp_path / "job.yaml", rest | (overrides or {})).backend

    own = backend_of("{name: llama-server, model: m.gguf, command: bin/serve --fast}")
    assert (own.model, own.command) == (str(tmp_path / "m.gguf"), (str(tmp_path / "bin/serve"), "--fast"))
    assert backend_of("{name: endpoint, url: 'http://host/v1', model: m.gguf}").model == "m.gguf"
    short = backend_of("vllm", {"backend.command": "vllm-nightly"})
    assert (short.name, short.command) == ("vllm", ("vllm-nightly",))


def test_a_run_resumes_only_with_the_backend_that_began_it(job_with, gguf, tmp_path):
    began = LLAMA | {"backend.model": gguf, "backend.args": ["--lora", "a", "-t", "2"]}
    model = pin_for_backend(job_with(began))
    stored = Settings(decisive=decisive_settings(job_with(began), model, model.dtype(on_gpu=True)), date=date.today())

    def resume(overrides):
        job = job_with(overrides)
        require_same_job(job, pin_for_backend(job), stored)

    moved = shutil.copy(gguf, tmp_path / "moved.gguf")
    resume(began | {"backend.model": moved, "backend.command": "other", "backend.args": "--threads=8 --lora a"})
    moved.write_bytes(moved.read_bytes()[:-1] + b"x")
    for key, overrides in {
        "name": {},
        "model": began | {"backend.model": moved},
        "args": began | {"backend.args": ["--lora", "b"]},
    }.items():
        with pytest.raises(JobError, match=f"backend.{key}: was"):
            resume(overrides)


def test_a_model_file_that_is_missing_or_no_gguf_is_refused_by_the_driver(job_with, llama, tmp_path):
    for path, message in (tmp_path / "none.gguf", "Can't read"), (llama / "model.safetensors", "no GGUF file"):
        with pytest.raises(JobError, match=message):
            pin_for_backend(job_with(LLAMA | {"backend.model": path}))


def test_bench_refuses_a_server_before_it_starts_one(job_with):
    with pytest.raises(JobError, match="`redraft preview` measures"):
        bench(job_with(VLLM))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (LLAMA, "takes no pattern"),
        (ENDPOINT, "takes no pattern"),
        (VLLM | {"prompt.prefill": "a"}, "would start the shape anew"),
    ],
)
def test_a_shape_that_a_server_cannot_hold_is_refused(job_with, overrides, message):
    with pytest.raises(JobError, match=message):
        job_with(overrides | {"sampling.regex": "a+"})


@pytest.mark.parametrize(
    ("name", "fix"), [("vllm", "--reasoning-parser"), ("llama-server", "Turn prompt.thinking off")]
)
def test_a_server_never_gives_the_reasoning_a_shape(load, tmp_path, gguf, name, fix):
    folder = save_model(tmp_path / "thinker", tokenizer=make_tokenizer(added=["<think>", "</think>"]))
    backend = {"name": name, "command": sys.executable, "model": gguf if name == "llama-server" else None}
    with pytest.raises(JobError, match=fix):
        load({"backend": backend, "model.name": folder, "prompt.thinking": True, "sampling.json_schema": {}})
