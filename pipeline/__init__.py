"""Redraft: rewrite documents in bulk. The names in `__all__` are the whole public interface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .commands.bench import bench
    from .commands.cache.build import build_cache
    from .commands.export import export
    from .commands.preview import preview_job
    from .commands.report.report import write_report
    from .commands.retry import retry
    from .commands.submit import submit
    from .commands.train.train import train_draft
    from .commands.verify import verify
    from .config.job import Job
    from .driver.run import run
    from .errors import JobError, RedraftError
    from .llm import Engine
    from .output.status import status
    from .rewrite.completion import Completion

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
    "Completion": ".rewrite.completion",
    "Engine": ".llm",
    "Job": ".config.job",
    "JobError": ".errors",
    "RedraftError": ".errors",
    "bench": ".commands.bench",
    "build_cache": ".commands.cache.build",
    "export": ".commands.export",
    "preview_job": ".commands.preview",
    "retry": ".commands.retry",
    "submit": ".commands.submit",
    "train_draft": ".commands.train.train",
    "verify": ".commands.verify",
    "write_report": ".commands.report.report",
    "run": ".driver.run",
    "status": ".output.status",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name], __name__), name)
