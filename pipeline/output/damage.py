"""Parts that can't stay: the note that `verify` leaves about them, and the place where they go."""

import json
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

from ..storage.files import Location
from .manifest import FORMAT


class Damage:
    """`folder` is the run's own, and `part` locates a shard's part."""

    def __init__(self, folder: Location, part: Callable[[int], Location]) -> None:
        self._note, self._aside, self._part = folder.join("damage.json"), folder.join("set-aside"), part

    def note(self, shards: Iterable[int]) -> None:
        """For the next run, which reads no part that its statistics vouch for."""
        stamps = {shard: self._part(shard).stamp() for shard in shards}
        self._note.publish(json.dumps({"format": FORMAT, "stamps": stamps}).encode())

    def noted(self, present: Iterable[int]) -> set[int]:
        """Those of these parts that haven't been written since they were noted."""
        try:
            stamps = json.loads(self._note.read())["stamps"]
        except (FileNotFoundError, ValueError):
            return set()
        return {shard for shard in present if str(shard) in stamps and self._part(shard).stamp() == stamps[str(shard)]}

    def set_aside(self, shards: Iterable[int]) -> None:
        """Out of every reader's way, but not lost: it may be the user's own file. The note goes too."""
        for part in map(self._part, shards):
            with suppress(FileNotFoundError):
                self._aside.join(f"{part.path.rpartition('/')[2]}.{time.time():.0f}").publish(part.read())
            part.remove()
        self.forget()

    def forget(self) -> None:
        self._note.remove()
