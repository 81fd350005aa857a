"""Wide kept columns wait on the local disk while their rows are generated, so that a full batch fits in memory."""

import logging
import tempfile
from contextlib import suppress
from typing import IO

import pyarrow as pa

from ..errors import brief

log = logging.getLogger(__name__)

_WIDE_ROW_BYTES = 64 << 10


class KeptColumns:
    """One shard's, from when it is read until it is written."""

    def __init__(self, table: pa.Table) -> None:
        self._file = _spilled(table) if table.nbytes > _WIDE_ROW_BYTES * len(table) > 0 else None
        self._table = None if self._file else table

    def take(self) -> pa.Table:
        """Call it once."""
        if self._file is None:
            return self._table
        with self._file as file:
            file.seek(0)
            return pa.ipc.open_stream(file).read_all()


def _spilled(table: pa.Table) -> IO[bytes] | None:
    """The file has no name, so not even a worker that is killed leaves it behind."""
    file = None
    try:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        with pa.ipc.new_stream(file, table.schema) as stream:
            stream.write_table(table)
        file.flush()
    except OSError as error:
        log.warning(
            f"Wide input columns stay in memory, since the temporary folder can't take them: {brief(error)}. "
            "Set TMPDIR to a folder with room, or keep fewer with output.keep_columns."
        )
        if file:
            with suppress(OSError):
                file.close()
        return None
    return file
