"""A document's file, which takes another text and keeps all else."""

import io
import os
import shutil
from contextlib import suppress
from typing import NamedTuple, Self

from ..config.fields import MOST_ROW_BYTES
from .compression import Codec, decompressed
from .files import Location, spooled
from .formats import Dialect, Malformed, encoding_of

_MOST_BYTES = 4 * (MOST_ROW_BYTES + 1)  # of a document that a run takes, in the widest encoding


class NotReplaced(Exception):
    """A file stays as it is. The message says why."""


class DocumentFile(NamedTuple):
    data: bytes  # as stored
    codec: Codec | None  # that it is compressed with
    mark: bytes  # its byte order mark
    encoding: str
    encoded: bytes  # its text, without the mark
    text: str

    @classmethod
    def parse(cls, data: bytes, dialect: Dialect) -> Self:
        """Raises Malformed."""
        try:
            stream, codec = decompressed(io.BytesIO(data))
            plain = stream.read(_MOST_BYTES)
            mark, encoding = encoding_of(plain, dialect.encoding)
            encoded = plain.removeprefix(mark)
            return cls(data, codec, mark, encoding, encoded, encoded.decode(encoding))
        except Exception as error:  # each decompressor has its own
            raise Malformed(f"it is not {dialect.encoding} text") from error

    def data_with(self, text: str) -> bytes:
        """The file's bytes with this text for its own. Raises NotReplaced."""
        try:
            plain = self.mark + text.encode(self.encoding)
            is_faithful = self.text.encode(self.encoding) == self.encoded
        except UnicodeEncodeError as error:
            raise NotReplaced(f"{self.encoding} lacks the character {error.object[error.start]!r}") from None
        if not is_faithful:  # some encodings spell a character in two ways
            raise NotReplaced(f"writing it as {self.encoding} would change bytes that the rewrite doesn't")
        return self.codec.compress(plain) if self.codec else plain


def replace_file(file: Location, before: bytes, after: bytes) -> None:
    """Put `after` in the place of `before` in one step. `file` must be no symbolic link. Raises NotReplaced."""

    def require_unedited() -> None:
        if file.read() != before:
            raise NotReplaced("it was edited during the export")

    if not file.is_local:
        if not file.is_in_object_store:
            raise NotReplaced("its storage can't replace a file in one step")
        require_unedited()
        file.publish(after)
        return
    if not os.access(file.path, os.W_OK):  # which renaming wouldn't ask for
        raise NotReplaced("it is read-only")
    with spooled(file) as new:
        _copy_permissions(file.path, new.name)  # first, so that a private text is never open to others
        new.write(after)
        new.flush()
        os.fsync(new.fileno())  # the slow step comes before the last look
        require_unedited()


def _copy_permissions(source: str, target: str) -> None:
    """Only root can give a file away, but others may keep its group."""
    status = os.stat(source)
    for owner, group in (-1, status.st_gid), (status.st_uid, -1):
        with suppress(OSError):
            os.chown(target, owner, group)
    shutil.copystat(source, target)  # with its access lists; writing then renews the time
