"""From a setup to a loaded model, on a worker or in this process."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import torch
import transformers

from ..backends.native import Rewriter
from ..cache.fetch import open_static
from ..cache.lookup_files import with_lookup_files
from ..checkpoints.resolve import localise
from ..cluster.placement import WorkerResources
from ..config.speculation import Speculation
from ..model.loading import local_device
from .config import ResolvedJob

log = logging.getLogger(__name__)


class Loaded(NamedTuple):
    rewriter: Rewriter
    speculations: list[Speculation]  # as its loops take them
    cache_version: int | None

    @property
    def device_name(self) -> str:
        device = self.rewriter.model.shape.device
        return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def load(setup: ResolvedJob, resources: WorkerResources | None, speculations: Sequence[Speculation] = ()) -> Loaded:
    """Without `speculations`, for the job's own."""
    transformers.logging.disable_progress_bar()
    job = setup.job.model_copy(update={"model": localise(setup.job.model, setup.model.revision)})
    device, share = _seated(resources) if resources else _unseated(job.workers.gpus)
    static, cache_version = open_static(setup.static)
    localised = [setup.assistants.localised(own) for own in speculations or [job.speculation]]
    rewriter = Rewriter(
        job,
        setup.templates,
        device,
        today=setup.today,
        truncate=job.input.on_too_long == "truncate",
        memory_share=share,
        caches=with_lookup_files(job.cache, static, job.model),
        alternatives=localised,
        commits=setup.assistants.commits,
    )
    return Loaded(rewriter, localised, cache_version)


def _seated(resources: WorkerResources) -> tuple[torch.device, float]:
    torch.set_num_threads(resources.threads)
    if resources.gpus and torch.cuda.is_available():
        return torch.device("cuda:0"), resources.gpus
    if resources.gpus:
        log.warning(
            "torch can't use the worker's GPU, so it runs on the CPU. Install a CUDA build, or set workers.gpus: 0."
        )
    return torch.device("cpu"), resources.memory_share


def _unseated(gpus: float | str) -> tuple[torch.device, float]:
    device = local_device(gpus)
    return device, gpus if device.type == "cuda" and not isinstance(gpus, str) else 1.0
