"""How vLLM is started and what it is sent. vLLM needs a GPU, so a stand-in program takes its place."""

import importlib.util
import json
import re
import sys
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import pytest

from pipeline import JobError, run
from pipeline.cluster.placement import choose_layout
from pipeline.cluster.start import Node, connect
from pipeline.config.sections import Workers

from ..conftest import SMOL
from ..faults.conftest import wait_for
from ..tables import write
from ..tiny import TEXTS
from . import fake_vllm
from .conftest import is_gone


@pytest.fixture
def settings(tmp_path):
    return {"backend": {"name": "vllm", "command": [sys.executable, fake_vllm.__file__, str(tmp_path)]}}


def noted(folder, kind):
    return [json.loads(file.read_text()) for file in folder.glob(f"*.{kind}")]


def flags(start):
    words = start["arguments"]
    return {word: after for word, after in zip(words, [*words[1:], None], strict=True) if word.startswith("--")}


def test_four_gpus_hold_two_servers_of_two_which_end_with_the_run(job_with, settings, llama, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"GPU": 4}')
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    write(tmp_path / "in" / "a.parquet", text=[f"{number}. {text}" for number, text in enumerate(TEXTS * 8)])
    # The first server to start waits for the second, or it might finish the job alone.
    gate = f'touch {tmp_path}/$$.up; until [ $(ls {tmp_path}/*.up | wc -l) = 2 ]; do sleep 0.1; done; exec "$@"'
    command = ["sh", "-c", gate, "gate", *settings["backend"]["command"]]
    with connect(None):
        summary = run(job_with(settings | {"backend.command": command, "workers": {"gpus": 2, "shard_rows": 2}}))
        starts = noted(tmp_path, "start")
        processes = [pid for start in starts for pid in start["processes"]]
        wait_for(lambda: all(not psutil.pid_exists(pid) or is_gone(psutil.Process(pid)) for pid in processes))

    gpus = [start["environment"]["CUDA_VISIBLE_DEVICES"].split(",") for start in starts]
    assert [len(own) for own in gpus] == [2, 2] and sorted(gpus[0] + gpus[1]) == ["0", "1", "2", "3"]
    assert len({flags(start)["--port"] for start in starts}) == 2
    for start in starts:
        assert start["arguments"][:2] == ["serve", str(llama)]
        assert (flags(start)["--tensor-parallel-size"], flags(start)["--host"]) == ("2", "127.0.0.1")
        assert json.loads(flags(start)["--speculative-config"])["method"] == "suffix"
        assert start["environment"]["VLLM_NO_USAGE_STATS"] == "1"
    assert (summary["rows_by_status"]["ok"], summary["drafted_tokens"], summary["accepted_tokens"]) == (40, 320, 120)
    assert set(pq.read_table(tmp_path / "out/_redraft/stats.parquet")["backend"].to_pylist()) == {"vllm"}


def test_a_worker_with_several_gpus_stays_on_one_node():
    layout = choose_layout(Workers(gpus=4), [Node(96, 8, 0), Node(16, 6, 0), Node(2, 2, 0)], 1, 100)
    assert (layout.count, layout.cpus, layout.gpus) == (3, 16, 4)
    with pytest.raises(JobError, match="2 workers with 4 GPUs each don't fit"):
        choose_layout(Workers(gpus=4, count=2), [Node(16, 6, 0), Node(2, 2, 0)], 1, 100)
    with pytest.raises(JobError, match="no node has more than 6"):
        choose_layout(Workers(gpus=8), [Node(16, 6, 0), Node(2, 2, 0)], 1, 100)


@pytest.mark.parametrize(
    ("overrides", "config", "counts"),
    [
        ({"speculation.n_max": 3}, '{"method": "suffix", "num_speculative_tokens": 3}', True),
        ({"speculation.strategies": "none"}, None, False),
        ({"backend.args": ["--speculative_config.method", "mtp"]}, None, True),
    ],
)
def test_speculation_follows_the_job(load, settings, tmp_path, overrides, config, counts):
    load(settings | overrides)
    [given] = map(flags, noted(tmp_path, "start"))
    assert (given.get("--speculative-config"), "--per-request-spec-decode-metrics" in given) == (config, counts)


def test_a_server_that_will_not_start_shows_its_first_error_and_the_end_of_its_log(load, settings):
    with pytest.raises(JobError, match=r"(?s)exited with status 1 .*CUDA out of memory.*See root cause above"):
        load(settings | {"backend.args": ["--fail"]})


@pytest.fixture
def everything_sent(load, settings, tmp_path):
    """The start and a request, of a job with every setting that reaches vLLM."""
    sampling = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.1, "presence_penalty": 1.5}
    own = {
        "model": {"name": SMOL, "dtype": "bfloat16", "max_context": 300, "trust_remote_code": True},
        "workers": {"gpus": 0.5, "kv_cache_mb": 1, "batch_size": 7},
        "sampling": sampling | {"stop": "##", "max_new_tokens": 1000},
    }
    [done] = load(settings | own)(["Text."])
    [start], [request] = noted(tmp_path, "start"), noted(tmp_path, "request")
    assert request.items() >= (sampling | {"stop": ["##"], "max_tokens": 256 - done.prompt_tokens}).items()
    return start, request


def test_the_jobs_settings_reach_vllm(everything_sent):
    given = flags(everything_sent[0])
    assert re.fullmatch(r"[0-9a-f]{40}", given["--revision"]) and "--trust-remote-code" in given
    names = "--dtype", "--max-model-len", "--max-num-seqs", "--gpu-memory-utilization", "--kv-cache-memory-bytes"
    assert [given[name] for name in names] == ["bfloat16", "300", "7", "0.45", "1048576"]


@pytest.mark.parametrize(
    ("sampling", "sent"), [({"regex": "a+"}, {"regex": "a+"}), ({"json_schema": {"const": 1}}, {"json": {"const": 1}})]
)
def test_a_shape_reaches_vllm_and_cached_tokens_come_back(load, settings, tmp_path, sampling, sent):
    [done] = load(settings | {"sampling": sampling})(["Text."])
    [start], [request] = noted(tmp_path, "start"), noted(tmp_path, "request")
    assert request["structured_outputs"] == sent
    assert json.loads(flags(start)["--structured-outputs-config"])["disable_any_whitespace"]
    assert done.status == "error" and "doesn't fit" in done.error  # the stand-in ignores it
    assert "--enable-prompt-tokens-details" in flags(start) and done.prefill_tokens == done.prompt_tokens - 5


@pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM's unpacked wheel on PYTHONPATH")
def test_vllms_source_has_every_flag_and_field(everything_sent):
    start, request = everything_sent
    root = Path(importlib.util.find_spec("vllm").origin).parent
    sources = {path: path.read_text() for path in root.glob("entrypoints/**/*.py")}

    def fields(name):
        """Of the class with this name."""
        bodies = [re.search(rf"(?ms)^class {name}\b.*?(?=^class |\Z)", text) for text in sources.values()]
        return {field for body in bodies if body for field in re.findall(r"(?m)^    (\w+): ", body[0])}

    known = set(re.findall(r'"(--[\w-]+)"', (root / "engine/arg_utils.py").read_text()))
    known |= {f"--{field.replace('_', '-')}" for field in fields("FrontendArgs")}
    assert flags(start).keys() <= known
    assert all(f'"{name}"' in (root / "envs.py").read_text() for name in start["environment"])
    assert request.keys() <= fields("CompletionRequest")
    reply = fake_vllm.reply_to(request)
    assert reply.keys() <= fields("CompletionResponse")
    assert reply["choices"][0].keys() <= fields("CompletionResponseChoice")
    assert reply["metrics"]["speculative_decoding"].keys() <= fields("SpeculativeDecodingMetrics")
    assert "max_model_len" in fields("ModelCard")
