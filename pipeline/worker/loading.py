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
from ..cluster.placement import Seat
from ..config.speculation import Speculation
from ..model.loading import local_device
from .config import Setup

log = logging.getLogger(__name__)


class Loaded(NamedTuple):
    rewriter: Rewriter
    speculations: list[Speculation]  # as its loops take them
    cache_version: int | None

    @property
    def device_name(self) -> str:
        device = self.rewriter.model.shape.device
        return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def load(setup: Setup, seat: Seat | None, speculations: Sequence[Speculation] = ()) -> Loaded:
    """Without `speculations`, for the job's own."""
    transformers.logging.disable_progress_bar()
    job = setup.job.model_copy(update={"model": localise(setup.job.model, setup.model.revision)})
    device, share = _seated(seat) if seat else _unseated(job.workers.gpus)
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


def _seated(seat: Seat) -> tuple[torch.device, float]:
    torch.set_num_threads(seat.threads)
    if seat.gpus and torch.cuda.is_available():
        return torch.device("cuda:0"), seat.gpus
    if seat.gpus:
        log.warning(
            "torch can't use the worker's GPU, so it runs on the CPU. Install a CUDA build, or set workers.gpus: 0."
        )
    return torch.device("cpu"), seat.memory_share


def _unseated(gpus: float | str) -> tuple[torch.device, float]:
    device = local_device(gpus)
    return device, gpus if device.type == "cuda" and not isinstance(gpus, str) else 1.0
