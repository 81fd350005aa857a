"""Which of the listed files `input.exclude` leaves out."""

import re
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath

from fsspec.utils import glob_translate

from ..storage.listing import Listed


def excluding(globs: Sequence[str], files: Iterable[Listed]) -> list[Listed]:
    """A glob matches the end of a file's path, or that of a folder between the file and the input's own folder."""
    if not globs:
        return list(files)
    # `./drafts`, `drafts/` and `drafts/**` all name the folder.
    tidy = (str(PurePosixPath(glob.rpartition("://")[2])).removesuffix("/**") for glob in globs)
    pattern = re.compile("|".join(f"(?s:.*/)?{glob_translate(glob)}" for glob in tidy))

    def is_excluded(file: Listed) -> bool:
        path = PurePosixPath(file.location.path)
        return any(pattern.match(str(own)) for own in (path, *path.parents[: file.name.count("/")]))

    return [file for file in files if not is_excluded(file)]
