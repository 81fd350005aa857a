import logging
import os
import uuid
from functools import cache
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from pipeline import Job
from testbed.loopback import s3_server

SHARED = Path(__file__).parents[2] / "shared"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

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
    with s3_server():
        yield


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
        "limits": {"max_cut_fraction": 1, "max_failed_fraction": 1},  # a random model never ends
    }
    return lambda overrides=None: Job.load(None, base | (overrides or {}))


@pytest.fixture(autouse=True)
def only_warnings_are_logged():
    """A command that an earlier test ran in this process has lowered the level."""
    logging.getLogger("pipeline").setLevel(logging.NOTSET)
