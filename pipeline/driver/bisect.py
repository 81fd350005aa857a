"""Finding the row that kills its workers. Integers only.

A shard that has lost two workers runs alone, in groups of rows that are announced one by one. The group that a worker
dies in is split again, until one row has been alone at two deaths. Spot machines come and go, so a shard's first
lost nodes don't count.
"""

from collections import Counter
from dataclasses import dataclass, field

_GROUPS = 16
_EXCUSED_NODES = 3
_DEATHS_BEFORE_TRIALS = _DEATHS_TO_CONVICT = 2

Group = tuple[int, ...]


@dataclass
class Bisection:
    rows: int
    deaths: int = 0
    convicted: dict[int, str] = field(default_factory=dict)  # by row: the cause
    _lost_nodes: int = 0
    _suspects: Group = ()
    _alone_at_deaths: Counter[int] = field(default_factory=Counter)

    @property
    def is_on_trial(self) -> bool:
        return self.deaths >= _DEATHS_BEFORE_TRIALS

    def groups(self) -> tuple[Group, ...]:
        """All rows but the convicted, in the order of trying. One that isn't suspected shows that the worker works."""
        if not self.is_on_trial:
            return ()
        rows = [row for row in range(self.rows) if row not in self.convicted]
        suspects = set(self._suspects)
        others = [row for row in rows if row not in suspects]
        witness = (others.pop(self.deaths % len(others)),) if others else ()
        return tuple(group for group in (witness, *_split(list(self._suspects)), *_split(others)) if group)

    def excuses_lost_node(self) -> bool:
        self._lost_nodes += 1
        return self._lost_nodes <= _EXCUSED_NODES

    def note_death(self, group: Group | None, cause: str, *, had_worked: bool, is_last: bool = False) -> None:
        """`group` was running. A worker that `had_worked` on no row may be at fault itself.

        A lone row of the shard that `is_last` can have no witness, and needs none.
        """
        self.deaths += 1
        if not group:
            return
        if len(group) == 1 and (had_worked or (is_last and len(self.convicted) == self.rows - 1)):
            self._alone_at_deaths[group[0]] += 1
        if len(group) == 1 and self._alone_at_deaths[group[0]] >= _DEATHS_TO_CONVICT:
            self.convicted[group[0]], self._suspects = cause, ()
        elif had_worked or not self._suspects:
            self._suspects = group


def _split(rows: list[int]) -> list[Group]:
    return [tuple(rows[len(rows) * at // _GROUPS : len(rows) * (at + 1) // _GROUPS]) for at in range(_GROUPS)]
