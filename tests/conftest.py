import os
import threading
import uuid
from functools import cache
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from pipeline import Job

SHARED = Path(__file__).parents[2] / "shared"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
S3_SECRET = "a-secret-that-must-not-be-stored"

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
# Tiny models gain nothing from threads, and spinning ones crawl on a busy machine.
torch.set_num_threads(1)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Gives the folder of a tiny model with random weights, by family."""
    from .tiny import save_model  # transformers may import Triton

    return cache(lambda family="llama": save_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def llama(tiny_model):
    return tiny_model("llama")


@pytest.fixture(scope="session", autouse=True)
def own_node_folder(tmp_path_factory):
    """Keeps copies of segments out of the user's cache folder, and the hub's models in it."""
    from huggingface_hub.constants import HF_HOME

    os.environ |= {"HF_HOME": HF_HOME, "XDG_CACHE_HOME": str(tmp_path_factory.mktemp("node"))}


@pytest.fixture(scope="session")
def s3():
    """An S3 server on loopback. Ray must start after it, so that workers inherit its address."""
    from moto.server import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import make_server

    application, lock = DomainDispatcherApplication(create_backend_app), threading.Lock()

    def one_at_a_time(*request):  # makes a conditional write atomic, as it is on S3
        with lock:
            return application(*request)

    server = make_server("127.0.0.1", 0, one_at_a_time, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_") and "METADATA" not in name]:
            patch.delenv(name)
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        patch.setenv("AWS_ACCESS_KEY_ID", "tests")
        patch.setenv("AWS_SECRET_ACCESS_KEY", S3_SECRET)
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        yield
    server.shutdown()


@pytest.fixture
def bucket(s3):
    import fsspec

    name = uuid.uuid4().hex
    fsspec.filesystem("s3").mkdir(name)
    return f"s3://{name}"


@pytest.fixture
def job_with(tmp_path, llama):
    """Gives a job from tmp_path/in to tmp_path/out, with overrides by dotted key."""
    base = {
        "input.paths": [tmp_path / "in"],
        "output.path": tmp_path / "out",
        "model.name": llama,
        "prompt.user": "Fix: {text}",
        "sampling.max_new_tokens": 12,
    }
    return lambda overrides=None: Job.load(None, base | (overrides or {}))
