"""The `redraft` command. It starts outside `pipeline`, so that it can tell when something else has taken that name."""

import sys

from . import _implementation


def main() -> None:
    try:
        _implementation()
    except ImportError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)

    from pipeline.cli.main import main as command

    command()


if __name__ == "__main__":
    main()
