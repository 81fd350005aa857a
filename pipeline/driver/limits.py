"""Whether a run's rows pass its limits, or are bound to."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..config.sections import Limits
from ..output.stats import ShardStats

_FEW_ROWS = 10  # never fail a job, unless its limit is 0
_LEAST_ROWS, _LEAST_SHARDS = 200, 8  # before a run stops early
_DEVIATIONS = 4  # the sample is judged after every shard, so chance gets many tries
_KINDS = {
    "max_failed_fraction": ("too_long", "invalid_input", "error"),
    "max_cut_fraction": ("truncated", "looping"),
}


class _Sums(NamedTuple):
    """Over shards, with the products that a ratio's variance needs."""

    shards: int = 0
    rows: int = 0
    bad: int = 0
    rows_rows: int = 0
    rows_bad: int = 0
    bad_bad: int = 0

    def plus(self, rows: int, bad: int) -> "_Sums":
        return _Sums(*map(sum, zip(self, (1, rows, bad, rows * rows, rows * bad, bad * bad), strict=True)))

    def least_share(self) -> float:
        """Rows of one shard are alike, so it is the shards that vary by chance."""
        share = self.bad / self.rows
        scatter = max(0.0, self.bad_bad - 2 * share * self.rows_bad + share**2 * self.rows_rows)
        variance = max(scatter * self.shards / (self.shards - 1), self.bad * (1 - share))
        return share - _DEVIATIONS * math.sqrt(variance) / self.rows


class RowLimits:
    """Input is often sorted, so only shards that were drawn at random say anything about the rest."""

    def __init__(self, limits: Limits, rows: int, finished: Iterable[ShardStats]) -> None:
        self._limits, self._rows = limits, rows
        self._all, self._drawn = dict.fromkeys(_KINDS, _Sums()), dict.fromkeys(_KINDS, _Sums())
        for stats in finished:
            self.add(stats, was_drawn=False)

    def add(self, stats: ShardStats, *, was_drawn: bool) -> None:
        for key, statuses in _KINDS.items():
            for sums in (self._all, self._drawn) if was_drawn else (self._all,):
                sums[key] = sums[key].plus(stats["rows"], sum(stats[f"rows_{status}"] for status in statuses))

    @property
    def look_bad(self) -> bool:
        return any(sums.bad > self._allowed(key, sums.rows) for key, sums in self._all.items())

    def breach(self) -> str | None:
        """By the rows that are stored."""
        return next((self._describe(key) for key in self._passed()), None)

    def foreseen_breach(self) -> str | None:
        if any(sums.rows < _LEAST_ROWS for sums in self._all.values()):
            return None
        for key, drawn in self._drawn.items():
            known = self._all[key]
            is_fair = drawn.shards >= _LEAST_SHARDS and drawn.rows > 0
            coming = max(0.0, drawn.least_share()) * (self._rows - known.rows) if is_fair else 0
            if known.bad + coming > self._allowed(key, self._rows):
                return self._describe(key)
        return None

    def _passed(self) -> Iterator[str]:
        return (key for key, sums in self._all.items() if sums.bad > self._allowed(key, self._rows))

    def _allowed(self, key: str, rows: int) -> float:
        fraction = getattr(self._limits, key)
        return max(fraction * rows, _FEW_ROWS) if fraction else 0

    def _describe(self, key: str) -> str:
        sums = self._all[key]
        return (
            f"{sums.bad:,} of the {sums.rows:,} finished rows ({sums.bad / sums.rows:.1%}) are "
            f"{' or '.join(_KINDS[key])}, which puts the run over limits.{key} ({getattr(self._limits, key):g}). "
            "All finished rows are kept. See their causes with `redraft report`; then mend them with "
            "`redraft retry`, or raise the limit and run the job again."
        )
