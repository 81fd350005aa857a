"""These tests run on the GPU where there is one, and else in Triton's interpreter."""

import pytest
import torch

from pipeline.model import assembly

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# The interpreter computes with numpy, which has no bfloat16.
DTYPES = [torch.float32, torch.float16, *([torch.bfloat16] if DEVICE.type == "cuda" else [])]
needs_gpu = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")


@pytest.fixture
def gpu_path(monkeypatch):
    """Without a GPU, use its kernels anyway, and run each padded step again in place of replaying a graph."""
    if DEVICE.type != "cuda":
        chosen = assembly.gpu_kernels()._replace(new_recorder=lambda: lambda work: work)
        monkeypatch.setattr(assembly, "kernels_for", lambda shape: chosen)
