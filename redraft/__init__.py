"""Redraft: rewrite documents in bulk. This offers what `import pipeline` offers; the code lives in that package."""

import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pipeline import *  # noqa: F403


def _implementation() -> Any:
    """The package `pipeline`, unless a file of the user's has taken that common name."""
    spec = importlib.util.find_spec("pipeline")
    found = Path(spec.origin).resolve() if spec and spec.origin else None
    if found and not (found.parent / "drafting").is_dir():
        raise ImportError(
            f"{found} hides Redraft's own package, which is also called 'pipeline'.\n"
            "Rename it, or take its folder out of PYTHONPATH.",
            name="pipeline",
        )
    return importlib.import_module("pipeline")


def __getattr__(name: str) -> Any:
    if name != "__all__" and name not in _implementation().__all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_implementation(), name)


def __dir__() -> list[str]:
    return list(_implementation().__all__)
