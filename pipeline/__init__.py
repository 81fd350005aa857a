"""Redraft: rewrite documents in bulk. The names in `__all__` are the whole public interface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .batch.driver import run
    from .batch.summary import status
    from .benchmark.command import bench
    from .config.job import Job
    from .engine.completion import Completion
    from .engine.engine import Engine
    from .errors import JobError, RedraftError
    from .nightly.build import build_cache

__all__ = ["Completion", "Engine", "Job", "JobError", "RedraftError", "bench", "build_cache", "run", "status"]

# Imported on first use: the driver must not pay for torch, nor the engine for Ray.
_MODULES = {
    "Completion": ".engine.completion",
    "Engine": ".engine.engine",
    "Job": ".config.job",
    "JobError": ".errors",
    "RedraftError": ".errors",
    "bench": ".benchmark.command",
    "build_cache": ".nightly.build",
    "run": ".batch.driver",
    "status": ".batch.summary",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name], __name__), name)
