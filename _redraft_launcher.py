"""The `redraft` command. It lives outside `pipeline` so that it can tell when something else has taken that name."""

import importlib.util
import sys
from pathlib import Path


def main() -> None:
    spec = importlib.util.find_spec("pipeline")
    found = Path(spec.origin).resolve() if spec and spec.origin else None
    if found and not (found.parent / "drafting").is_dir():
        print(
            f"Error: {found} hides Redraft's own package, which is also called 'pipeline'.\n"
            "Rename it, or take its folder out of PYTHONPATH.",
            file=sys.stderr,
        )
        sys.exit(2)

    from pipeline.cli.main import main as command

    command()
