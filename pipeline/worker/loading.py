"""Choosing and loading a job's backend, on a worker or in this process."""

from typing import TYPE_CHECKING

from ..cluster.forkserver import import_for_good
from ..cluster.placement import WorkerResources
from .config import ResolvedJob
from .imports import worker_modules

if TYPE_CHECKING:
    from ..rewrite.rewriter import Rewriter


def load_rewriter(resolved: ResolvedJob, resources: WorkerResources | None) -> "Rewriter":
    """Every command gets its backend here. Without `resources`, it takes the GPU or the cores of this process."""
    # Each backend is imported only now, since the driver passes this function on and never needs torch.
    if resources:
        import_for_good(worker_modules(resolved.job))
    if not resolved.job.backend.is_server:
        return _load_native(resolved, resources)
    from ..backends.loading import load_server

    return load_server(
        resolved.job,
        resolved.templates,
        resolved.model,
        resources,
        today=resolved.today,
        cache_version=resolved.cache_version if resolved.job.speculation.chain() else None,
        api_key=resolved.api_key.get_secret_value() if resolved.api_key else None,
    )


def _load_native(resolved: ResolvedJob, resources: WorkerResources | None) -> "Rewriter":
    import torch
    import transformers

    from ..backends.native import load_native
    from ..cache.fetch import open_static
    from ..cache.lookup_files import read_lookup_files
    from ..engine.speculator import Caches
    from ..model.gpu.device import usable_device
    from ..model.loading import local_device

    job = resolved.job
    wanted = torch.device("cuda" if resources.gpus else "cpu") if resources else local_device(job.workers.gpus)
    device = usable_device(wanted, allow_slow_paths=job.workers.allow_slow_paths)
    if resources:
        torch.set_num_threads(resources.threads)
        memory_share = resources.gpus if device.type == "cuda" else resources.memory_share
    else:
        memory_share = job.workers.gpus if device.type == "cuda" and job.workers.gpus != "auto" else 1.0

    transformers.logging.disable_progress_bar()
    model = resolved.model.local_settings()
    drafts = any(speculation.chain() for speculation in resolved.speculations)
    segments, version = open_static(resolved.cache_version if drafts else None)
    imported_segments, earlier_outputs = read_lookup_files(job.cache, model)
    return load_native(
        job.model_copy(update={"model": model}),
        resolved.templates,
        device,
        today=resolved.today,
        truncate=job.input.on_too_long == "truncate",
        memory_share=memory_share,
        caches=Caches([*segments, *imported_segments], earlier_outputs, version),
        speculations=resolved.speculations,
        draft_models={name: drafter.local_settings() for name, drafter in resolved.drafters.items()},
    )
