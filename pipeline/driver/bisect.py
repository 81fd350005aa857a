"""Bisecting a shard to find its poison rows: those that kill their workers.

A shard that has lost two workers runs alone, in groups of rows that the worker announces one by one. The group that
a worker dies in is split into 16, and so on, until one row has been alone at two deaths. It gets the status `error`.
"""

from collections import Counter
from dataclasses import dataclass, field

from ..worker.messages import RowGroup

_GROUPS = 16
_DEATHS_BEFORE_BISECTING = 2
_DEATHS_OF_A_POISON_ROW = 2
_EXCUSED_NODES = 3  # spot machines come and go, so a shard's first lost nodes don't count


@dataclass
class Bisection:
    rows: int
    deaths: int = 0
    poison_rows: dict[int, str] = field(default_factory=dict)  # with the cause of death
    _lost_nodes: int = 0
    _suspects: RowGroup = ()
    _deaths_alone: Counter[int] = field(default_factory=Counter)

    @property
    def is_active(self) -> bool:
        return self.deaths >= _DEATHS_BEFORE_BISECTING

    def groups(self) -> tuple[RowGroup, ...]:
        """All rows but the poison ones, in the order of trying.

        A control row, which isn't suspected, goes first. It shows that the worker can rewrite anything at all.
        """
        suspects = set(self._suspects)
        others = [row for row in range(self.rows) if row not in self.poison_rows and row not in suspects]
        control = (others.pop(self.deaths % len(others)),) if others else ()
        return tuple(group for group in (control, *_split(list(self._suspects)), *_split(others)) if group)

    def excuses_lost_node(self) -> bool:
        self._lost_nodes += 1
        return self._lost_nodes <= _EXCUSED_NODES

    def note_death(self, group: RowGroup, cause: str, *, had_worked: bool, is_last: bool = False) -> None:
        """A worker has died while `group` ran, if one did. Unless it `had_worked` on some row, it may be at fault.

        If this shard `is_last` and has only one row left, there can be no control row, and none is needed.
        """
        self.deaths += 1
        if len(group) == 1:
            [row] = group
            if had_worked or (is_last and len(self.poison_rows) == self.rows - 1):
                self._deaths_alone[row] += 1
            if self._deaths_alone[row] >= _DEATHS_OF_A_POISON_ROW:
                self.poison_rows[row] = cause
                self._suspects = ()
                return
        if group and (had_worked or not self._suspects):
            self._suspects = group


def _split(rows: list[int]) -> list[RowGroup]:
    return [tuple(rows[len(rows) * at // _GROUPS : len(rows) * (at + 1) // _GROUPS]) for at in range(_GROUPS)]
