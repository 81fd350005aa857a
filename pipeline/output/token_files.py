"""A run's outputs as tokens, a file for each shard, which other workers and the domain's cache learn from."""

import re

from ..storage.files import Location, is_leftover

_NAME = re.compile(r"(\d{8})\.tokens")


class TokenFiles:
    """They are gone when the run ends."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder

    def of(self, shard: int) -> Location:
        return self._folder.join(f"{shard:08d}.tokens")

    def shards(self) -> set[int]:
        return {int(match[1]) for name in self._folder.names() if (match := _NAME.fullmatch(name))}

    def remove(self) -> None:
        self._folder.remove_all(name for name in self._folder.names() if _NAME.fullmatch(name) or is_leftover(name))
