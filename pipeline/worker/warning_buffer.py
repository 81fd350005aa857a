"""A worker's warnings on their way to the driver, which doesn't see the worker's own log."""

import logging
import re
import sys
from logging.handlers import BufferingHandler

_COLOUR_CODE = re.compile(r"\x1b\[[\d;]*m")  # transformers puts some into its warnings


def send_warnings_to(handler: logging.Handler) -> None:
    handler.setLevel(logging.WARNING)
    for library in __name__.partition(".")[0], "transformers":
        logging.getLogger(library).addHandler(handler)


class WarningBuffer:
    """Holds them until the worker next answers."""

    def __init__(self) -> None:
        self._handler = BufferingHandler(sys.maxsize)
        send_warnings_to(self._handler)

    def take(self) -> list[str]:
        records = self._handler.buffer
        self._handler.buffer = []
        return [_COLOUR_CODE.sub("", record.getMessage()) for record in records]
