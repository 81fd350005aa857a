"""Which failures of storage are waited out, and for how long."""

import errno
import io
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import aiohttp
import botocore.exceptions
import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import requests
from huggingface_hub.errors import HfHubHTTPError
from s3fs.errors import translate_boto_error

from pipeline import RedraftError, heartbeat, status
from pipeline.errors import wrap_errors
from pipeline.storage import retries, timeouts
from pipeline.storage.files import locate
from testbed.loopback import s3_server


def from_s3(code, http_status):
    answer = {"Error": {"Code": code}, "ResponseMetadata": {"HTTPStatusCode": http_status}}
    return translate_boto_error(botocore.exceptions.ClientError(answer, "PutObject"))


def from_hub(http_status):
    response = requests.Response()
    response.status_code = http_status
    return HfHubHTTPError("the hub says no", response=response)


def from_gcs(http_status):
    """As gcsfs's HttpError."""
    error = Exception("GCS says no")
    error.code = http_status
    return error


def from_damaged_page():
    file = io.BytesIO()
    pq.write_table(pa.table({"text": ["intact"]}), file, compression="none", write_page_checksum=True)
    with pytest.raises(OSError, match="checksum") as raised:
        pq.read_table(io.BytesIO(file.getvalue().replace(b"intact", b"broken", 1)), page_checksum_verification=True)
    return raised.value


def caused_by(cause):
    error = RuntimeError("the upload failed")
    error.__cause__ = cause
    return error


def attempts_for(error, monkeypatch, file_name="driver.py"):
    """How often an action is tried that fails once, in a file of this name."""
    monkeypatch.setattr(retries, "_sleep", lambda seconds: None)
    tried = []

    def attempt():
        tried.append(True)
        if len(tried) == 1:
            with wrap_errors(RedraftError, "read"):
                exec(compile("raise error", file_name, "exec"), {"error": error})

    try:
        retries.with_retries("read", attempt)
    except RedraftError as raised:
        assert raised.__cause__ is error
    return len(tried)


@pytest.mark.parametrize(
    "error",
    [
        KeyError("size"),
        ValueError("Bad Request"),
        OSError("Forbidden: b/bucket/o"),  # gcsfs's 403
        OSError(errno.ENOSPC, "No space left on device"),
        botocore.exceptions.NoCredentialsError(),
        from_s3("AccessDenied", 403),
        from_s3("KMS.DisabledException", 400),
        from_hub(403),
        from_gcs(401),
        from_damaged_page(),
        caused_by(KeyError("size")),
    ],
    ids=repr,
)
def test_a_bug_a_refusal_or_damage_is_not_retried(error, monkeypatch):
    assert attempts_for(error, monkeypatch) == 1


@pytest.mark.parametrize(
    "error",
    [
        ConnectionResetError(),
        TimeoutError(),
        OSError(errno.ESTALE, "Stale file handle"),
        botocore.exceptions.EndpointConnectionError(endpoint_url="store"),
        botocore.exceptions.ReadTimeoutError(endpoint_url="store"),
        aiohttp.ServerDisconnectedError(),
        requests.exceptions.ProxyError(),  # gcsfs's 502
        from_s3("SlowDown", 503),
        from_s3("RequestTimeout", 400),
        from_s3("ConditionalRequestConflict", 409),
        from_s3("InternalError", 200),
        from_hub(429),
        from_gcs(503),
        caused_by(ConnectionResetError()),
    ],
    ids=repr,
)
def test_an_outage_is_retried_wherever_its_driver_is_installed(error, monkeypatch):
    assert attempts_for(error, monkeypatch, "/envs/pyarrow-27/driver.py") == 2


def test_waiting_between_attempts_warns_and_counts_as_progress(caplog):
    has_beaten = threading.Event()

    def attempt():
        if not caplog.text:
            raise ConnectionResetError("the store has hung up")

    with ThreadPoolExecutor(1, initializer=heartbeat.listen, initargs=(has_beaten.set,)) as thread:
        thread.submit(retries.with_retries, "read", attempt).result()
    assert has_beaten.is_set() and "(the store has hung up). Trying again" in caplog.text


class Gate:
    """Before an S3 server. While it is shut, it holds the requests with these methods, and then drops them."""

    def __init__(self):
        self.methods = ()
        self.opened = threading.Event()

    def serve(self, application, request, respond):
        if request["REQUEST_METHOD"] in self.methods and not self.opened.is_set():
            self.opened.wait(30)
            respond("503 Service Unavailable", [("Content-Length", "0"), ("Connection", "close")])
            return []
        return application(request, respond)


@pytest.fixture(scope="module")
def served_gate():
    gate = Gate()
    s3 = fsspec.get_filesystem_class("s3")
    s3.clear_instance_cache()  # an instance keeps the address of its server
    with s3_server(lambda application: partial(gate.serve, application)):
        s3().mkdir("store")
        locate("s3://store/file").publish(b"old")
        yield gate
    s3.clear_instance_cache()


@pytest.fixture
def gate(served_gate, monkeypatch):
    monkeypatch.setattr(timeouts, "SILENCE_SECONDS", 0.5)
    monkeypatch.setattr(timeouts, "_warned_at", {})
    monkeypatch.setattr("pipeline.storage.files._SHORT_RETRY_SECONDS", 0.5)
    served_gate.opened.clear()
    yield served_gate
    served_gate.opened.set()
    served_gate.methods = ()


def test_status_warns_of_a_silent_store_and_gives_up(gate, caplog):
    gate.methods = "GET", "HEAD"
    with pytest.raises(RedraftError, match=r"s3://store hasn't answered for 0\.5 s"):
        status("s3://store/out")
    assert "s3://store isn't answering" in caplog.text


def test_an_open_file_gives_up_on_a_silent_store(gate):
    file = locate("s3://store/file")
    with file.fs.open(file.path, "rb") as stream:
        gate.methods = "GET", "HEAD"
        with pytest.raises(TimeoutError, match="hasn't answered"):
            stream.read(1)


def test_a_write_that_was_given_up_is_not_tried_again_behind_our_back(gate):
    file = locate("s3://store/file")
    gate.methods = "PUT", "GET", "HEAD"
    with pytest.raises(TimeoutError, match="hasn't answered"):
        file.publish(b"stale")
    gate.opened.set()
    time.sleep(1.2)  # botocore's first retry comes within a second
    assert file.fs.driver.cat_file(file.path) == b"old"


def test_a_slow_request_may_go_on_while_the_store_answers_others(gate, monkeypatch):
    monkeypatch.setattr(timeouts, "SILENCE_SECONDS", 2.0)
    file = locate("s3://store/large")
    gate.methods = ("PUT",)
    threading.Timer(2.2, gate.opened.set).start()
    file.publish(b"late")
    assert file.read() == b"late"
