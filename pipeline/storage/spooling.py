"""Publishing a file that is too large to hold in memory."""

import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from .files import Location


@contextmanager
def spooled(target: Location) -> Iterator[IO[bytes]]:
    """A local file to write to. It becomes `target` whole if the block ends well, and else never."""
    if not target.is_local:
        with tempfile.NamedTemporaryFile() as spool:
            yield spool
            spool.flush()
            target.fs.put_file(spool.name, target.path)
        return
    path = Path(target.path)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")  # as `is_leftover` knows them
    try:
        with temporary.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
