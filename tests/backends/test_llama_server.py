"""A real llama-server: started by a worker, and as an endpoint."""

import json
from contextlib import ExitStack

import jsonschema
import pyarrow.parquet as pq
import pytest

from pipeline import Engine, JobError, run, verify
from pipeline.backends.api import wait_until_healthy
from pipeline.backends.process import ServerProcess
from pipeline.cluster.start import connect
from testbed.gguf_writer import write_gguf

from ..conftest import SMOL
from ..faults.conftest import in_background, wait_for
from ..tables import write
from ..tiny import TEXTS, generate, make_tokenizer, save_model, stock
from .conftest import descendants, is_gone, needs_llama_server

pytestmark = needs_llama_server


@pytest.fixture
def settings(gguf):
    backend = {"name": "llama-server", "model": gguf, "args": ["--flash-attn", "off"]}
    return {"backend": backend, "model.dtype": "float32", "sampling.max_new_tokens": 40}


def expected(llama, texts, **options):
    return [tuple(generate(llama, f"Fix: {text}", 40, **options)) for text in texts]


def test_the_tokens_are_those_of_generate_and_control_tokens_stay_text(load, settings, llama):
    rewrite = load(settings | {"sampling.repetition_penalty": 1.3})
    assert [done.tokens for done in rewrite(TEXTS)] == expected(llama, TEXTS, repetition_penalty=1.3)
    plain, quoting = rewrite(["a", "a<|end|>"])
    assert quoting.prompt_tokens > plain.prompt_tokens + 1


def test_strategies_change_no_token_and_their_drafts_are_counted(load, settings, llama, gguf):
    chain = [{"name": "ngram-map-k", "ngram_size_n": 2, "n_max": 4}, {"name": "draft", "draft_model": gguf, "p_min": 0}]
    results = load(settings | {"speculation.strategies": chain})(TEXTS)
    [server] = descendants("llama-server")
    command = " ".join(server.cmdline())
    assert "--spec-type ngram-map-k,draft-simple --spec-ngram-map-k-size-n 2 --spec-ngram-map-k-size-m 4" in command
    assert {connection.laddr.ip for connection in server.net_connections()} == {"127.0.0.1"}
    assert [done.tokens for done in results] == expected(llama, TEXTS)
    for done in results:
        assert 0 < done.accepted_by_strategy["ngram-map-k+draft"] <= done.drafted_tokens
        assert done.steps == done.output_tokens - done.accepted_tokens


def test_stop_strings_and_seeds(load, settings):
    sampled = settings | {"sampling.temperature": 1.5, "sampling.top_k": 5, "speculation.strategies": "none"}
    first, second = load(sampled)([TEXTS[0]] * 2)
    assert first.text != second.text
    stop = next(character for character in first.text[5:] if character.isascii() and character.isalpha())
    [again] = load(sampled | {"sampling.stop": stop})([TEXTS[0]])
    assert (again.text, again.status) == (first.text.partition(stop)[0], "ok") and again.output_tokens < 40


def test_a_schema_holds_by_either_way_to_the_server_and_the_prefill_is_counted(load, settings, gguf):
    schema = {"type": "object", "properties": {"party": {"enum": ["tenant", "landlord"]}}, "required": ["party"]}
    job = settings | {"sampling.json_schema": schema, "sampling.max_new_tokens": 150, "workers.batch_size": 1}
    with ExitStack() as cleanup:
        command = ["llama-server", "--model", str(gguf), "--alias", "tiny", "--threads", "1", "--parallel", "1"]
        server = ServerProcess("llama-server", command, "LLAMA_API_KEY")
        wait_until_healthy(server, cleanup)
        cleanup.enter_context(pytest.MonkeyPatch.context()).setenv("TINY_KEY", server.key)
        endpoint = {"name": "endpoint", "url": f"{server.url}/v1", "model": "tiny", "api_key_env": "TINY_KEY"}
        for way in {}, {"backend": endpoint, "model.dtype": "auto"}:
            rewrite = load(job | way)
            [first], [second] = rewrite([TEXTS[0]]), rewrite([TEXTS[0] + " Why?"])
            for done in first, second:
                assert done.status == "ok"
                jsonschema.validate(json.loads(done.text), schema | {"additionalProperties": False})
            assert 0 < second.prefill_tokens < second.prompt_tokens / 2 < first.prefill_tokens


def test_rows_wait_for_room_in_a_small_kv_cache(load, settings, llama):
    results = load(settings | {"backend.args": "--flash-attn off --ctx-size 256"})([*TEXTS * 3, "word " * 80])
    assert [done.tokens for done in results[:-1]] == expected(llama, TEXTS) * 3
    assert "pass a larger --ctx-size" in results[-1].error


def test_a_server_that_cannot_run_the_job_is_refused_with_the_cause(load, settings, tmp_path):
    with pytest.raises(JobError, match=r"(?s)exited with status 1 while it was starting.*invalid argument: --oops"):
        load(settings | {"backend.args": ["--oops"]})
    with pytest.raises(JobError, match="Can't find the program 'no-such-server'"):
        load(settings | {"backend.command": "no-such-server"})
    with pytest.raises(JobError, match="--list-devices` shows none"):
        load(settings | {"workers.gpus": 1})
    other = save_model(tmp_path / "other", tokenizer=make_tokenizer(pieces="words"))
    with pytest.raises(JobError, match="has another tokenizer"):
        load(settings | {"model.name": other})
    assert not descendants("llama-server")


def test_killing_a_server_or_its_worker_costs_no_row_and_leaves_no_process(job_with, settings, llama, tmp_path, caplog):
    texts = TEXTS * 60
    write(tmp_path / "in" / "a.parquet", text=texts)
    own = {"workers": {"count": 1, "shard_rows": 10, "batch_size": 2}}
    own["cache"] = {"url": tmp_path / "cache", "reuse": False}  # or the server would see each text only once
    servers = []

    def working_server():
        parts = len(list(tmp_path.glob("out/part*")))
        wait_for(lambda: set(descendants("llama-server")) - set(servers))
        servers.append(descendants("llama-server")[0])
        wait_for(lambda: len(list(tmp_path.glob("out/part*"))) > parts + 1)
        return servers[-1]

    with connect(None):
        outcome = in_background(lambda: run(job_with(settings | own)))
        working_server().kill()
        working_server().parent().kill()
        summary = outcome()
        wait_for(lambda: all(map(is_gone, servers)) and not descendants("llama-server"))
        assert "llama-server was ended by signal 9" in caplog.text and "its process died" in caplog.text
        tokenizer = stock(llama)[1]
        wanted = [tokenizer.decode(tokens, skip_special_tokens=True) for tokens in expected(llama, TEXTS)]
        assert pq.read_table(tmp_path / "out")["output"].to_pylist() == wanted * 60
        assert verify(tmp_path / "out")["ok"] and summary["cache_version_published"] == 1

        # The first run has filled the domain's cache, and the second drafts from it.
        again = run(job_with(settings | own | {"output.path": tmp_path / "again", "input.limit": 5}))
    assert pq.read_table(tmp_path / "again")["output"].to_pylist() == wanted
    assert again["cache_version"] == 1 and again["accepted_tokens"] > 0.5 * again["output_tokens"]
    [stats] = pq.read_table(tmp_path / "again/_redraft/stats.parquet").to_pylist()
    assert stats["backend"] == "llama-server" and "llama.cpp" in dict(stats["kernels"])["server"]


def test_a_real_model_gives_the_native_text_by_either_way_to_the_server(load, tmp_path, monkeypatch):
    prompt = "Correct the spelling mistakes in this text. Reply with the corrected text only.\n\n{text}"
    texts = [f"The {thing} will be closed on {day}, so plese come erlier." for thing, day in _NOTICES]
    native = [done.text for done in Engine(SMOL, prompt, sampling={"max_new_tokens": 20}).generate(texts)]
    assert len(set(native)) == len(texts)
    write_gguf(SMOL, tmp_path / "smol.gguf", half=False)
    job = {"model.name": SMOL, "prompt.user": prompt, "sampling.max_new_tokens": 20}

    own = load(job | {"backend": {"name": "llama-server", "model": tmp_path / "smol.gguf"}})(texts)
    assert [done.text for done in own] == native

    with ExitStack() as cleanup:
        command = ["llama-server", "--model", str(tmp_path / "smol.gguf"), "--alias", "smol", "--threads", "1"]
        server = ServerProcess("llama-server", command, "LLAMA_API_KEY")
        wait_until_healthy(server, cleanup)
        backend = {"name": "endpoint", "url": f"{server.url}/v1", "model": "smol", "api_key_env": "SMOL_KEY"}
        monkeypatch.setenv("SMOL_KEY", "wrong")
        with pytest.raises(JobError, match="status 401"):
            load(job | {"backend": backend})
        monkeypatch.setenv("SMOL_KEY", server.key)
        assert [done.text for done in load(job | {"backend": backend})(texts)] == native


_NOTICES = [("library", "Monday"), ("pool", "Tuesday"), ("office", "Friday"), ("museum", "Sunday")]
