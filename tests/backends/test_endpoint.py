"""The endpoint backend, against a chat server that misbehaves on request. `test_llama_server` has a real one."""

import json
import random
import shutil
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pyarrow.parquet as pq
import pytest

from pipeline import JobError, RedraftError, preview_job, run, verify
from pipeline.backends import server
from pipeline.cluster.start import connect

from ..tables import write
from ..tiny import CHAT, make_tokenizer, save_model

KEY = "sk-a-key-that-must-not-be-stored"
AT_ONCE = {"Retry-After": "0.01"}


def answer(content, finish_reason="stop", **fields):
    return 200, {"choices": [{"message": {"content": content, **fields}, "finish_reason": finish_reason}]}, {}


def failure(status, message="it failed", headers=AT_ONCE):
    return status, {"error": {"message": message}}, headers


class ChatServer(ThreadingHTTPServer):
    """It writes the last message in capitals, unless `behave` returns a status, a body and headers for it."""

    request_queue_size = 1024

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.settings = {
            "backend": {"name": "endpoint", "url": f"http://127.0.0.1:{self.server_port}/v1/", "model": "served"},
            "prompt.user": "{text}",
        }
        self.behave = lambda text: None
        self.models = [{"id": "served"}]
        self.key = None
        self.bodies = []
        self.authorizations = set()
        self.tries = Counter()
        self.in_flight = set()
        self.most_in_flight = 0

    def handle_error(self, *_):
        """A client that has timed out is no longer there for its reply."""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(200, {"data": self.server.models}, {})

    def do_POST(self):
        own = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        text = body["messages"][-1]["content"]
        own.bodies.append(body)
        own.authorizations.add(self.headers["Authorization"])
        own.tries[text] += 1
        own.in_flight.add(self)
        own.most_in_flight = max(own.most_in_flight, len(own.in_flight))
        if self.path != "/v1/chat/completions" or body["model"] == "unknown":
            outcome = failure(404, "no such model")
        elif own.key and self.headers["Authorization"] != f"Bearer {own.key}":
            outcome = failure(401, f"{self.headers['Authorization']} is wrong")
        else:
            outcome = own.behave(text) or answer(text.upper())
        own.in_flight.discard(self)
        if outcome != "hang up":
            self.reply(*outcome)

    def reply(self, status, body, headers):
        data = body.encode() if isinstance(body, str) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", "Content-Length": len(data), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@pytest.fixture
def chat():
    with ChatServer() as own:
        threading.Thread(target=own.serve_forever, args=[0.01], daemon=True).start()
        yield own
        own.shutdown()


def test_a_job_gives_every_row_its_own_reply_although_a_fifth_fail(chat, job_with, llama, tmp_path, monkeypatch, capfd):
    draws = random.Random(0)
    faults = [failure(429), failure(500), failure(503, f"{KEY} met a fault"), "hang up", (200, "<html>", {})]

    def behave(text):
        time.sleep(draws.random() / 50)  # so that replies overtake each other
        if text == "row 7":
            return failure(400, f"too rude for {KEY}")
        return draws.choice(faults) if text != "Hello" and draws.random() < 0.2 else None

    chat.behave, chat.key = behave, KEY
    texts = [f"row {row}" for row in range(200)]
    write(tmp_path / "in" / "a.parquet", text=texts)
    (tmp_path / "tokenizer").mkdir()
    for file in llama.glob("tokenizer*"):
        shutil.copy(file, tmp_path / "tokenizer")
    own = {"model.name": tmp_path / "tokenizer", "backend.api_key_env": "CHAT_KEY", "workers.batch_size": 16}
    job = job_with(chat.settings | own)

    with connect(None):  # its workers start without the key, as on a cluster
        monkeypatch.setenv("CHAT_KEY", "sk-wrong")
        with pytest.raises(JobError, match=r"status 401: Bearer \[the key\] is wrong. Check the key"):
            run(job)
        assert set(chat.tries) == {"Hello"} and not list((tmp_path / "out").glob("part*"))

        monkeypatch.setenv("CHAT_KEY", f"{KEY}\n")
        assert run(job)["complete"]
        assert preview_job(job, rows=1, seconds=0)["rows"][0]["output"].startswith("ROW")
    assert verify(tmp_path / "out", recompute=3)["recomputed"]["equal"] == 3

    rows = pq.read_table(tmp_path / "out").to_pylist()
    refused = rows.pop(7)
    assert refused["output_error"] == "the server refused the row with status 400: too rude for [the key]"
    assert [(row["output"], row["output_status"]) for row in rows] == [(row["text"].upper(), "ok") for row in rows]
    assert len(rows) == 199 and chat.tries.total() > 230 and 8 < chat.most_in_flight <= 16
    assert set(pq.read_table(tmp_path / "out/_redraft/stats.parquet")["backend"].to_pylist()) == {"endpoint"}
    stored = b"".join(file.read_bytes() for file in (tmp_path / "out").rglob("*") if file.is_file())
    assert b"CHAT_KEY" in stored and KEY.encode() not in stored and KEY not in str(capfd.readouterr())


def test_a_request_is_sent_once_within_a_run_and_not_at_all_in_the_next(chat, job_with, tmp_path):
    chat.behave = lambda text: failure(400) if text == "refused" else None
    own = chat.settings | {"cache.url": tmp_path / "caches"}
    for name, texts in ("first", ["a", "b", "a", "refused"]), ("second", ["b", "c", "refused", "a"]):
        write(tmp_path / "in" / "a.parquet", text=texts)
        summary = run(job_with(own | {"output.path": tmp_path / name}))
    assert pq.read_table(tmp_path / "second")["output"].to_pylist() == ["B", "C", None, "A"]
    assert [chat.tries[text] for text in ("a", "b", "c", "refused")] == [1, 1, 1, 2] and summary["reused_rows"] == 2


def test_the_jobs_settings_reach_the_server_and_no_other_key_does(chat, load, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    sampling = {"temperature": 0.7, "top_p": 0.9, "presence_penalty": 1.5, "stop": "B", "max_new_tokens": 9}
    own = {"sampling": sampling, "prompt.system": "Shout.", "prompt.template_kwargs": {"effort": "low"}}
    rewrite = load(chat.settings | own | {"workers.batch_size": 1})
    assert [done.text for done in rewrite(["a b c", "a b c"])] == ["A ", "A "]
    first, second = chat.bodies[-2:]
    assert first.pop("seed") != second.pop("seed")
    assert first == {
        "model": "served",
        "messages": [{"role": "system", "content": "Shout."}, {"role": "user", "content": "a b c"}],
        "max_tokens": 9,
        "temperature": 0.7,
        "top_p": 0.9,
        "presence_penalty": 1.5,
        "stop": ["B"],
        "chat_template_kwargs": {"effort": "low"},
    }
    assert chat.authorizations == {None}


def test_each_way_that_a_reply_ends_has_its_status(chat, load):
    replies = {
        "cut": answer("half a", "length"),
        "loop": answer("again and " * 100, "length"),
        "filtered": answer("", "content_filter"),
        "refused": answer(None, refusal="no"),
        "poison": failure(500, "it crashed"),
        "empty": (200, {"choices": []}, {}),
    }
    chat.behave = replies.get
    results = load(chat.settings)([*replies, "fine"])
    assert [done.status for done in results] == ["truncated", "looping", "error", "error", "error", "error", "ok"]
    assert results[4].error == "the server kept failing on the row, with status 500: it crashed"
    assert chat.tries["poison"] == 18


def test_it_waits_as_long_as_retry_after_says_and_tries_again_after_a_time_out(chat, load):
    arrivals = []

    def behave(text):
        if text == "slow" and chat.tries[text] == 1:
            time.sleep(8)
            return answer("too late")
        if text == "limited":
            arrivals.append(time.monotonic())
            return failure(429, headers={"Retry-After": "2"}) if len(arrivals) == 1 else None
        return None

    chat.behave = behave
    bare = {"workers.stall_seconds": 0.1, "sampling.max_new_tokens": 1}
    rewrite = load(chat.settings | bare)
    assert [done.text for done in rewrite(["slow", "limited"])] == ["SLOW", "LIMITED"]
    assert arrivals[1] - arrivals[0] >= 2


def test_an_outage_marks_no_row_and_a_long_one_ends_the_run(chat, load, monkeypatch):
    rewrite = load(chat.settings)
    chat.behave = lambda text: failure(503) if chat.tries["Hello"] < 10 else None
    assert [done.text for done in rewrite(["a", "b"])] == ["A", "B"]

    monkeypatch.setattr(server, "_OUTAGE_SECONDS", 0.5)
    chat.behave = lambda text: failure(503, "overloaded")
    with pytest.raises(RedraftError, match=r"with status 503: overloaded\. Run the job again"):
        rewrite(["a"])
    chat.key = "a new one"
    with pytest.raises(RedraftError, match="status 401"):
        rewrite(["a"])


def test_an_unknown_model_or_a_missing_key_is_refused_before_any_row(chat, load, caplog):
    with pytest.raises(JobError, match="has no model 'other', only 'served'"):
        load(chat.settings | {"backend.model": "other"})
    load(chat.settings | {"backend.model": None})
    assert "put its name in backend.model" in caplog.text
    chat.models = []
    with pytest.raises(JobError, match="status 404: no such model"):
        load(chat.settings | {"backend.model": "unknown"})
    with pytest.raises(JobError, match=r"NO_SUCH_KEY, which backend\.api_key_env names, is not set"):
        load(chat.settings | {"backend.api_key_env": "NO_SUCH_KEY"})


def test_a_rows_limit_fits_the_context_that_the_server_states(chat, load):
    chat.models = [{"id": "served", "max_model_len": 40}]
    short, long = load(chat.settings | {"sampling.max_new_tokens": 100})(["Short.", "word " * 50])
    assert chat.bodies[-1]["max_tokens"] == 40 - short.prompt_tokens
    assert long.status == "error" and "a longer context" in long.error


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize("opens", [False, True])
def test_reasoning_stays_out_of_the_output_wherever_the_server_puts_it(chat, load, tmp_path, thinking, opens):
    template = CHAT + ("<think>\n" if opens else "{% if not enable_thinking %}<think></think>{% endif %}")
    model = save_model(tmp_path / "model", tokenizer=make_tokenizer(template, added=["<think>", "</think>"]))
    start = "" if opens else "<think>"
    replies = {
        "a": answer("Done.", reasoning_content="Hmm."),
        "b": answer("\n\nDone.", reasoning="Hmm."),
        "c": answer(f"{start}Hmm.</think>\n\nDone."),
        "d": answer(None, "length", reasoning="Hmm."),
        "e": answer(f"{start}Hmm.", "length"),
        "f": answer("Done.Hmm, and on", "length", reasoning="Hmm."),
    }
    chat.behave = replies.get
    results = load(chat.settings | {"model.name": model, "prompt.thinking": thinking, "sampling.stop": "Hmm"})(
        list(replies)
    )
    done, cut = ("Done.", "ok"), (None, "truncated")
    assert [(own.text, own.status) for own in results] == [done, done, done, cut, cut, done]
    assert ("stop" in chat.bodies[-1]) == (not thinking and not opens)
    assert {done.reasoning for done in results} == {"Hmm." if thinking else None}
    assert opens or chat.bodies[-1]["chat_template_kwargs"] == {"enable_thinking": thinking}
