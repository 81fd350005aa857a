"""A GPU that can't be used, or a fast path that fails there, ends the job unless slow paths are allowed."""

import re
import sys
import sysconfig

import pyarrow.parquet as pq
import pytest
import torch

from pipeline import Engine, RedraftError, run
from pipeline.cluster.start import connect
from pipeline.driver.plan import plan_run
from pipeline.model import assembly, int8
from pipeline.model.gpu import device
from pipeline.model.kv_cache import KVShape
from pipeline.model.layers import Kernels, PlainLinear
from pipeline.model.slow_paths import SlowPaths

from ..engine.harness import decode, load
from ..tables import write
from ..tiny import generate, save_relative
from .conftest import SMALL

CUDA = torch.device("cuda")
without_cuda = pytest.mark.skipif(torch.backends.cuda.is_built(), reason="needs the CPU build of torch")


def failing(error):
    def fail(*_, **__):
        raise error

    return fail


@without_cuda
def test_a_job_on_a_t4_that_torch_cannot_use(tmp_path, job_with, llama, monkeypatch, caplog):
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"GPU": 1, "accelerator_type:T4": 1}')
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    write(tmp_path / "in" / "a.parquet", text=["Short."])
    model = {"model.name": save_relative(tmp_path / "model", llama, dtype=torch.bfloat16)}
    with connect(None):
        with pytest.raises(RedraftError, match=r"without CUDA\. Install a CUDA build.*allow_slow_paths: true\.$"):
            run(job_with(model))
        assert "Lost" not in caplog.text and not list((tmp_path / "out").glob("*.parquet"))

        assert run(job_with(model | {"workers.allow_slow_paths": True}))["complete"]

    assert "Going on with the CPU, which is slower" in caplog.text
    [stats] = pq.read_table(tmp_path / "out" / "_redraft" / "stats.parquet").to_pylist()
    assert (stats["backend"], stats["device"], stats["rows"]) == ("native", "cpu", 1)
    assert dict(stats["kernels"]) == {
        "attention": "torch",
        "layers": "fused, torch",
        "linear": "torch",
        "graphs": "none",
    }
    assert plan_run(job_with(model)).resumed.settings[0].decisive["model.dtype"] == "float16"


@without_cuda
def test_an_engine_on_a_gpu_that_torch_cannot_use(llama):
    with pytest.raises(RedraftError, match="built without CUDA"):
        Engine(llama, device="cuda")
    engine = Engine(llama, sampling={"max_new_tokens": 3}, workers={"allow_slow_paths": True}, device="cuda")
    assert list(engine.generate(["Short."])[0].tokens) == generate(llama, "Short.", 3)


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        ("The NVIDIA driver on your system is too old (found version 12020).", "too old.*CUDA 13.0.*driver 580"),
        ("CUDA error: no kernel image is available for execution on the device", "no kernel image.*supports both"),
        ("CUDA error: out of memory", "memory is full. End the program"),
    ],
)
def test_a_gpu_that_fails_its_first_kernel_is_explained(monkeypatch, error, advice):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch, "ones", failing(RuntimeError(error)))
    with pytest.raises(RedraftError, match=advice):
        device.usable_device(CUDA, allow_slow_paths=False)


@pytest.mark.parametrize(
    ("lacking", "advice"),
    [
        ("compiler", r"needs a C compiler \(gcc or clang\), which.*apt-get install gcc"),
        ("headers", r"needs Python's headers, which.*python3\.\d+-dev"),
        ("triton", "Install the version of triton"),
        ("nothing", "Try another model.dtype"),
    ],
)
def test_a_kernel_that_does_not_build_names_what_the_machine_lacks(tmp_path, monkeypatch, lacking, advice):
    for name, file in ("compiler", "gcc"), ("headers", "Python.h"):
        if lacking != name:
            (tmp_path / file).touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    if lacking == "triton":
        monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setattr(assembly, "gpu_kernels", failing(RuntimeError("no launcher")))
    shape = KVShape(1, 4, 2, 16, torch.float16, CUDA)
    with pytest.raises(RedraftError, match=rf"\(no launcher\)\..*{advice}.*allow_slow_paths"):
        assembly.checked_kernels(shape, [], SlowPaths.on(CUDA, allow_on_gpu=False))
    assert assembly.checked_kernels(shape, [], SlowPaths.on(CUDA, allow_on_gpu=True)) == Kernels()


BROKEN = {
    "attention kernel": ({"attention": failing(RuntimeError("broken"))}, {"attention": "torch"}),
    "tuned layers": ({"linear": lambda weight, bias: PlainLinear(weight.flip(0), bias)}, {"layers": "stock"}),
    "CUDA graphs": ({"new_recorder": lambda: lambda work: lambda: None}, {"graphs": "none"}),  # replays old results
}


@pytest.mark.parametrize("part", BROKEN)
def test_a_fast_path_that_fails_is_an_error_unless_allowed(gpu_rules, llama, monkeypatch, caplog, part):
    fault, names = BROKEN[part]
    choose = assembly.kernels_for
    monkeypatch.setattr(assembly, "kernels_for", lambda shape: choose(shape)._replace(**fault))
    with pytest.raises(RedraftError, match=rf"{part} failed .* check .* set workers\.allow_slow_paths: true"):
        load(llama, workers=SMALL)

    rewriter = load(llama, workers=SMALL | {"allow_slow_paths": True}, max_new_tokens=3)
    assert list(decode(rewriter, ["Short."], rows=1)[0].tokens) == generate(llama, "Short.", 3)
    assert re.search(f"{part} failed .* Going on", caplog.text)
    assert names.items() <= rewriter.backend.info.kernels.items()


def test_a_draft_models_fast_paths_count_too(gpu_rules, llama, tiny_model, monkeypatch):
    choose = assembly.kernels_for
    broken = Kernels(attention=failing(RuntimeError("broken")))
    monkeypatch.setattr(assembly, "kernels_for", lambda shape: broken if shape.head_dim == 32 else choose(shape))
    sections = {"speculation": {"draft_model": tiny_model("qwen3")}, "device": "cpu"}
    with pytest.raises(RedraftError, match="attention kernel failed"):
        Engine(llama, **sections)
    kernels = Engine(llama, workers={"allow_slow_paths": True}, **sections)._rewriter.backend.info.kernels
    assert (kernels["attention"], kernels["linear"], kernels["draft.attention"]) == ("numba", "numba", "torch")


def test_int8_without_integer_products_is_a_slow_path(gpu_rules, llama, monkeypatch):
    monkeypatch.setattr("pipeline.model.assembly.checked_product", int8.checked_product.__wrapped__)
    for name in "_int_mm", "_onednn":
        monkeypatch.setattr(int8, name, failing(RuntimeError("unsupported")))
    with pytest.raises(RedraftError, match=r"int8 product failed.*Remove model\.quantize"):
        load(llama, model={"quantize": "int8"})
    rewriter = load(llama, model={"quantize": "int8"}, workers={"allow_slow_paths": True})
    assert rewriter.backend.info.kernels["linear"] == "int8, in float32"


def test_weights_that_do_not_fit_are_an_error_and_no_death(llama, monkeypatch):
    monkeypatch.setattr(assembly, "stock_logits", failing(torch.OutOfMemoryError()))
    with pytest.raises(RedraftError, match=r"ran out of memory while loading.*smaller model"):
        load(llama)
