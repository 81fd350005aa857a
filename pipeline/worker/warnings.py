"""A worker's warnings, held until they can go to the driver."""

import logging
import sys
from logging.handlers import BufferingHandler


class Warnings:
    def __init__(self) -> None:
        self._handler = BufferingHandler(sys.maxsize)
        self._handler.setLevel(logging.WARNING)
        logging.getLogger(__name__.partition(".")[0]).addHandler(self._handler)

    def take(self) -> list[str]:
        records, self._handler.buffer = self._handler.buffer, []
        return [record.getMessage() for record in records]
