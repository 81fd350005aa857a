"""These tests run on the GPU where there is one, and else in Triton's interpreter."""

import importlib.util
import inspect
from dataclasses import replace

import pytest
import torch

from pipeline.backends import native
from pipeline.model import assembly, checks
from pipeline.model.slow_paths import SlowPaths

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# The interpreter computes with numpy, which has no bfloat16.
DTYPES = [torch.float32, torch.float16, *([torch.bfloat16] if DEVICE.type == "cuda" else [])]
SMALL = {"batch_size": 3, "kv_cache_mb": 1}
needs_gpu = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")


def broken_copy(module, right, wrong, folder):
    """The module with a piece of its source replaced."""
    source = inspect.getsource(module)
    assert source.count(right) == 1
    (folder / "broken.py").write_text(source.replace(right, wrong))
    spec = importlib.util.spec_from_file_location(f"{module.__package__}.broken", folder / "broken.py")
    broken = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(broken)
    return broken


@pytest.fixture
def gpu_rules(monkeypatch):
    """A fast path that fails is an error, whatever the device."""
    on = SlowPaths.on
    monkeypatch.setattr(SlowPaths, "on", lambda _, **options: on(torch.device("cuda"), **options))


@pytest.fixture
def gpu_path(monkeypatch, gpu_rules):
    """Without a GPU, use its kernels anyway, and run each padded step again in place of replaying a graph."""
    if DEVICE.type == "cuda":
        return
    chosen = assembly.gpu_kernels()._replace(new_recorder=lambda: lambda work: work)
    monkeypatch.setattr(assembly, "kernels_for", lambda shape: chosen)
    # The interpreter takes milliseconds for each token. test_checks.py has the checks at their real size.
    choose = native.choose_capacity
    monkeypatch.setattr(
        native, "choose_capacity", lambda *given, **more: replace(choose(*given, **more), pass_tokens=8)
    )
    monkeypatch.setattr(native, "probe_cost", lambda *_: None)
    monkeypatch.setattr(checks, "_PREFIX_TOKENS", 0)
    monkeypatch.setattr(checks, "_WINDOWS", (9,))
    monkeypatch.setattr(checks, "_ATTENTION_STEPS", [[(70, range(3))]])


@pytest.fixture
def card(monkeypatch):
    """Fakes the memory readings of a GPU, in GiB. By default all that the weights leave is free."""

    def fake(total, weights, free=None):
        free = total - weights if free is None else free
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (int(free * 2**30), int(total * 2**30)))
        monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: int(weights * 2**30))

    return fake
