"""Redraft: rewrite documents in bulk. The names in `__all__` are the whole public interface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .audit.retry import retry
    from .audit.verify import verify
    from .batch.driver import run
    from .batch.summary import status
    from .benchmark.command import bench
    from .config.job import Job
    from .engine.completion import Completion
    from .engine.engine import Engine
    from .errors import JobError, RedraftError
    from .exporting.command import export
    from .nightly.build import build_cache
    from .preview.command import preview_job
    from .report.command import write_report
    from .submission.command import submit
    from .training.command import train_draft

__all__ = [
    "Completion",
    "Engine",
    "Job",
    "JobError",
    "RedraftError",
    "bench",
    "build_cache",
    "export",
    "preview_job",
    "retry",
    "run",
    "status",
    "submit",
    "train_draft",
    "verify",
    "write_report",
]

# Imported on first use: the driver must not pay for torch, nor the engine for Ray.
_MODULES = {
    "Completion": ".engine.completion",
    "Engine": ".engine.engine",
    "Job": ".config.job",
    "JobError": ".errors",
    "RedraftError": ".errors",
    "bench": ".benchmark.command",
    "build_cache": ".nightly.build",
    "export": ".exporting.command",
    "preview_job": ".preview.command",
    "retry": ".audit.retry",
    "submit": ".submission.command",
    "train_draft": ".training.command",
    "verify": ".audit.verify",
    "write_report": ".report.command",
    "run": ".batch.driver",
    "status": ".batch.summary",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name], __name__), name)
