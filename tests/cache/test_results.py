"""Results: their records, their place in the store, and the backend that reuses them."""

import time
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline import Job
from pipeline.cache.fetch import open_stored_results
from pipeline.cache.publish import Change, Contribution, publish
from pipeline.cache.results import ResultFile, Results, decode_record, digest_of, encode_record, read_shard
from pipeline.cache.versions import Source
from pipeline.checkpoints.resolve import PinnedModel
from pipeline.cluster.executor import map_here
from pipeline.driver.cache_hooks import reuse_salt
from pipeline.ngram.passages import Passages
from pipeline.output.identity import decisive_settings
from pipeline.requests import FinishReason, Generation, Request
from pipeline.worker import reuse
from pipeline.worker.reuse import KnownResults, ReusingBackend
from testbed.stand_in import StandIn

from .conftest import add

TEXT = st.none() | st.text(st.characters(), max_size=9)
GENERATIONS = st.builds(
    lambda tokens, reason, text, reasoning: Generation(0, np.array(tokens, np.int32), reason, text, None, reasoning),
    st.lists(st.integers(0, 300) | st.integers(2**16 - 1, 2**18), max_size=9),
    st.sampled_from([FinishReason.END_TOKEN, FinishReason.STOP_STRING, FinishReason.LIMIT]),
    TEXT,
    TEXT,
)
# Many share their first half, which is all that the table sorts by.
DIGESTS = st.tuples(
    st.sampled_from([b"\0" * 8, b"\xff" * 8]) | st.binary(min_size=8, max_size=8), st.binary(min_size=8, max_size=8)
).map(b"".join)


def content(generation):
    return generation.tokens.tolist(), generation.finish_reason, generation.text, generation.reasoning


def file_of(generations):
    return Results.of([encode_record(digest, own) for digest, own in generations.items()]).to_bytes()


@given(st.dictionaries(DIGESTS, GENERATIONS, max_size=8), DIGESTS)
def test_a_file_gives_back_each_result_and_no_other(generations, other):
    file = ResultFile(file_of(generations))
    for digest, generation in generations.items():
        assert content(decode_record(file.find(digest), 7)) == content(generation)
    assert other in generations or file.find(other) is None


@given(st.dictionaries(DIGESTS, GENERATIONS, min_size=1, max_size=4), st.data())
def test_damage_anywhere_never_gives_another_text(generations, data):
    damaged = file_of(generations)
    for _ in range(data.draw(st.integers(1, 30))):
        damaged[data.draw(st.integers(128, len(damaged) - 1))] ^= data.draw(st.integers(1, 255))
    for digest, generation in generations.items():
        try:
            record = ResultFile(damaged).find(digest)
            found = record and decode_record(record, 0)
        except ValueError:
            continue
        assert not found or content(found) == content(generation)


def test_a_damaged_shard_is_refused_whole():
    data = file_of({bytes(16): Generation(0, np.arange(40), FinishReason.END_TOKEN, "some text")})
    assert len(read_shard(data).sizes) == 1
    with pytest.raises(ValueError, match="checksum"):
        read_shard(data.replace(b"some text", b"same text"))


def request(number, text, limit=99):
    prompt = np.array(list(text.encode()), np.int32)
    return Request(number, prompt, limit, key=number, messages=[{"role": "user", "content": text}])


def test_the_digest_is_a_stored_format_and_covers_the_whole_request():
    first = request(0, "abc")
    others = [
        replace(first, max_new_tokens=98),
        replace(first, prompt=first.prompt[::-1]),
        replace(first, messages=[{"role": "system", "content": "abc"}]),
        replace(first, source=first.prompt),
        replace(first, source=first.prompt[::-1]),
    ]
    assert (
        digest_of(first, b"salt").hex()
        == digest_of(request(5, "abc"), b"salt").hex()
        == "941c48cd2d48abc72c989b9d4b4c6963"
    )
    assert len({digest_of(first, b"other"), *(digest_of(own, b"salt") for own in [first, *others])}) == 7


def salt(overrides=None, revision="1", dtype="float32"):
    base = {"input.paths": "in", "output.path": "out", "model.name": "a/b", "prompt.user": "{text}"}
    job = Job.load(None, base | (overrides or {}))
    return reuse_salt(job, decisive_settings(job, PinnedModel(job.model, revision=revision), dtype))


def test_the_salt_has_all_that_decides_a_text_and_nothing_else():
    deciding = {
        "model.name": "a/c",
        "model.quantize": "int8",
        "backend.name": "vllm",
        "sampling.stop": "x",
        "sampling.stop_loops": False,
        "sampling.repetition_penalty": 1.1,
        "sampling.presence_penalty": 1,
        "sampling.regex": "a+",
        "sampling.json_schema": {"type": "string"},
        "prompt.prefill": "a",
        "prompt.thinking": True,
        "prompt.template_kwargs": {"a": 1},
        "editing.minimal": True,
        "editing.keep_bias": 3,
    }
    endpoints = [{"backend": {"name": "endpoint", "url": f"http://127.0.0.1:{port}/v1"}} for port in (1, 2)]
    salts = [salt(), salt(revision="2"), salt(dtype="bfloat16"), *map(salt, endpoints)]
    salts += [salt({key: value}) for key, value in deciding.items()]
    assert len(set(salts)) == len(salts) and None not in salts

    others = {"sampling.seed": 1, "checks": False, "output.extract": "a", "speculation.strategies": "none"}
    assert salt(others | {"chunking.by": "paragraph", "prompt.user": "Fix {text}"}) == salt()
    assert salt({"sampling.temperature": 0.1}) is salt({"cache.reuse": False}) is None


class Counting(StandIn):
    """It fails on "error", and loops on "loop"."""

    def __init__(self):
        super().__init__(
            Job(input={"paths": "a"}, output={"path": "b"}, model={"name": "c"}, prompt={"user": "{text}"})
        )
        self.info = replace(self.info, batch_size=2)
        self.seen = []

    def answer(self, request):
        text = request.messages[-1]["content"]
        self.seen.append(text)
        reason = {"error": FinishReason.ERROR, "loop": FinishReason.LOOP}.get(text, FinishReason.END_TOKEN)
        return replace(super().answer(request), finish_reason=reason)


def drain(backend, count):
    done = []
    while len(done) < count:
        done += backend.step()
    return done


@given(st.lists(st.lists(st.sampled_from(["a", "b", "c", "d", "error", "loop"]), max_size=5), max_size=6))
def test_each_request_gets_its_own_text_and_a_sound_one_is_computed_once(arrivals):
    inner = Counting()
    backend = ReusingBackend(inner, b"salt", None)
    texts, done = [], []
    for arriving in arrivals:
        backend.add([request(len(texts) + at, text) for at, text in enumerate(arriving)])
        texts += arriving
        done += backend.step()
    done += drain(backend, len(texts) - len(done))

    assert sorted((own.id, own.text) for own in done) == [(at, text.upper()) for at, text in enumerate(texts)]
    assert sorted(text for text in inner.seen if len(text) == 1) == sorted({text for text in texts if len(text) == 1})
    assert sum(own.is_reused for own in done) == len(texts) - len(inner.seen)


def test_only_sound_results_are_kept_and_other_workers_take_them():
    first, second = Counting(), Counting()
    requests = [request(at, text) for at, text in enumerate(["a", "error", "loop", "a"])]
    backend, other = ReusingBackend(first, b"salt", None), ReusingBackend(second, b"salt", None)
    backend.add(requests)
    results = backend.new_results((requests[own.id], own) for own in drain(backend, 4))
    other.learn_results(read_shard(results.to_bytes()))
    for own in backend, other:
        own.add(requests)
        drain(own, 4)
    assert (len(results.sizes), first.seen[3:], second.seen) == (1, ["error", "loop"], ["error", "loop"])


def test_a_worker_forgets_what_it_has_used_least_recently(monkeypatch):
    monkeypatch.setattr(reuse, "_RECENT_BYTES", 600)
    known = KnownResults(None)
    for digest in b"a" * 16, b"b" * 16, b"c" * 16:
        known.remember(encode_record(digest, Generation(0, np.arange(3), FinishReason.END_TOKEN)))
        known.find(b"a" * 16, 0)
    assert [bool(known.find(letter * 16, 0)) for letter in (b"a", b"b", b"c")] == [True, False, True]


def add_results(store, name, count=10, days_old=0):
    generation = Generation(0, np.arange(30), FinishReason.END_TOKEN, name)
    results = Results.of([encode_record(f"{name}{at}".encode().ljust(16), generation) for at in range(count)])
    source = Source(id=name, kind="run", label=f"/runs/{name}", written_at=time.time() - days_old * 86400)
    return publish(store, Change(name, lambda _: [Contribution.of(source, Passages.of([]), results)]), map_here)


def found(store, *names):
    known = KnownResults(store.pinned(store.newest()))
    return [name for name in names if known.find(name.encode().ljust(16), 0)]


def test_results_follow_compaction_leaving_out_rollback_ageing_and_pruning(store_with, command):
    store = store_with()
    add_results(store, "old", days_old=50)
    add(store, "n-grams")
    add_results(store, "a")
    add_results(store, "b")
    every = "old0", "a9", "b0"

    assert (command("build")["results"], len(open_stored_results(store.pinned(store.newest())))) == (30, 1)
    assert found(store, *every) == list(every)
    command("build", "--leave-out=a")
    assert found(store, *every) == ["old0", "b0"]
    command("rollback", "--to=3")
    assert found(store, *every) == ["old0", "a9"]
    command("build", "--set=cache.max_age_days=30")
    command("prune", "--keep=1")
    assert found(store, *every) == ["a9"]
    assert sorted(name.partition(".")[2] for name in store.segments.names()) == ["results", "segment"]


def test_results_count_towards_the_size_limit_and_the_oldest_go_first(store_with):
    store = store_with(max_mb=0.02)
    add_results(store, "a", 100, days_old=1)
    version = add_results(store, "b", 100)
    assert 0.015 * 2**20 < version.size <= 0.02 * 2**20
    assert found(store, "a0", "a99", "b0", "b99") == ["a99", "b0", "b99"]


def test_a_damaged_file_is_a_warning_for_a_job_and_an_error_for_a_command(tmp_path, store_with, command, caplog):
    store = store_with()
    add_results(store, "whole")
    version = add_results(store, "spoilt")
    [path] = tmp_path.rglob(version.segments[-1].results.name)
    opened = KnownResults(store.pinned(version))
    with path.open("r+b") as file:
        data = path.read_bytes()
        file.seek(data.index(b"spoilt", data.index(b"spoilt9") + 16))  # its text, which follows its digest
        file.write(b"S")

    assert opened.find(b"spoilt9".ljust(16), 0) is None and "damaged" in caplog.text
    caplog.clear()
    assert found(store, "whole0", "spoilt0") == ["whole0"] and "checksum is wrong" in caplog.text
    assert "damaged" in command("show", status=2)["error"]
