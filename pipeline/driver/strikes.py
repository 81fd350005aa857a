"""Telling a bad place from a bad row. Counts only."""

from collections import Counter
from collections.abc import Hashable

_MOST_STRIKES, _MOST_PLACES_TRIED = 5, 3


class Strikes:
    """A place gets a strike for each death that no row explains, until a worker there publishes a part."""

    def __init__(self) -> None:
        self.have_worked: set[str] = set()  # the workers that have rewritten a row
        self._strikes: Counter[Hashable] = Counter()

    def add(self, place: Hashable) -> None:
        self._strikes[place] += 1

    def clear(self, place: Hashable) -> None:
        del self._strikes[place]

    def is_out(self, place: Hashable) -> bool:
        return self._strikes[place] >= _MOST_STRIKES

    def is_hopeless(self, places: int) -> bool:
        """Nothing has worked yet, though several of these many places have had their tries."""
        return not self.have_worked and self._strikes.total() >= _MOST_STRIKES * min(_MOST_PLACES_TRIED, places)

    def may_try_a_suspect(self, place: Hashable) -> bool:
        """After a strike, another shard comes first, since either the place or the suspect may be at fault."""
        return self._strikes[place] % 2 == 0
