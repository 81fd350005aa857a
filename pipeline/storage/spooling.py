"""Publishing a file that is too large to hold in memory."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from .files import Location, publishing_locally


@contextmanager
def spooled(target: Location) -> Iterator[IO[bytes]]:
    """A local file to write to. It becomes `target` whole if the block ends well, and else never."""
    if not target.is_local:
        with tempfile.NamedTemporaryFile() as spool:
            yield spool
            spool.flush()
            target.fs.put_file(spool.name, target.path)
        return
    with publishing_locally(target.path) as file:
        yield file
