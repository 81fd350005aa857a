import os
from functools import cache

import pytest
import torch
from hypothesis import HealthCheck, settings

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
