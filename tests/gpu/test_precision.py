"""What `dtype: auto` takes on each card, and how much rounding a near tie allows for."""

import numpy as np
import pytest
import torch

from pipeline import JobError
from pipeline.cluster.placement import WorkerLayout
from pipeline.cluster.start import Cluster
from pipeline.config.sections import Model
from pipeline.driver.plan import plan_run
from pipeline.model import assembly
from pipeline.model.loading import Checkpoint
from pipeline.requests import Request

from ..engine.harness import load
from ..tables import write
from ..tiny import save_relative

ONE_GPU = WorkerLayout(1, 1, 1, 1)


@pytest.fixture(scope="module")
def in_bfloat16(tmp_path_factory, llama):
    return save_relative(tmp_path_factory.mktemp("bfloat16"), llama, dtype=torch.bfloat16)


@pytest.mark.parametrize(("capability", "expected"), [((7, 5), torch.float16), ((8, 0), torch.bfloat16)])
def test_auto_follows_the_card_of_this_process(in_bfloat16, monkeypatch, capability, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.nn.Module, "to", lambda module, _: module)
    assert Checkpoint(Model(name=str(in_bfloat16))).load_weights(torch.device("cuda")).dtype == expected


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["Tesla T4", "NVIDIA T4G", "Tesla V100-SXM2-16GB", "NVIDIA GeForce RTX 2080 Ti", "NVIDIA TITAN RTX"], False),
        (["NVIDIA L4", "NVIDIA A10G", "NVIDIA H100 80GB HBM3", "NVIDIA GeForce RTX 4090", "NVIDIA RTX A2000"], True),
    ],
)
def test_a_driver_knows_the_cards_by_rays_names(monkeypatch, names, expected):
    ray = pytest.importorskip("ray")
    from ray._private.accelerators import NvidiaGPUAcceleratorManager

    for name in names:
        label = f"accelerator_type:{NvidiaGPUAcceleratorManager._gpu_name_to_accelerator_type(name)}"
        nodes = [{"Alive": True, "Resources": {"CPU": 4}}, {"Alive": True, "Resources": {"GPU": 1, label: 1}}]
        monkeypatch.setattr(ray, "nodes", nodes.copy)
        assert Cluster({}).has_bfloat16() == expected, label


@pytest.mark.parametrize(("has_bfloat16", "dtype"), [(True, "bfloat16"), (False, "float16")])
def test_a_run_keeps_its_dtype_when_it_resumes_on_the_other_card(tmp_path, job_with, in_bfloat16, has_bfloat16, dtype):
    write(tmp_path / "in" / "a.parquet", text=["x"])
    job = job_with({"model.name": in_bfloat16})
    first = plan_run(job)
    first.folder.write_manifest(first.manifest(ONE_GPU, has_bfloat16=has_bfloat16))

    second = plan_run(job)
    manifest = second.manifest(ONE_GPU, has_bfloat16=not has_bfloat16)
    assert second.resolve(manifest, 0).model.local_settings().dtype == dtype


def test_bfloat16_on_a_card_without_it_is_only_a_warning(gpu_rules, llama, monkeypatch, caplog):
    monkeypatch.setattr(assembly, "has_bfloat16", lambda _: False)
    load(llama, model={"dtype": "bfloat16"})
    assert "only emulates bfloat16" in caplog.text


def test_a_model_that_overflows_in_float16_is_told_to_use_float32(tmp_path, llama):
    with pytest.raises(JobError, match=r"overflows in float16\. Set model\.dtype: float32"):
        load(save_relative(tmp_path, llama, noise=50), model={"dtype": "float16"})


def test_neighbouring_logits_are_a_near_tie_however_large(llama, monkeypatch):
    backend = load(llama, model={"dtype": "bfloat16"}).backend
    for best, spacing in (20, 0.125), (40, 0.25), (100, 0.5):
        logits = torch.full((1, backend.info.vocabulary), -torch.inf)
        logits[0, 5:8] = best - spacing * torch.tensor([0, 1.5, 3])  # each of two logits may be off by a step
        monkeypatch.setattr(backend.runner, "prefill", lambda *_, logits=logits: logits)
        assert backend.near_ties(Request(0, np.zeros(3, np.int32), 1), []) == {5, 6}
