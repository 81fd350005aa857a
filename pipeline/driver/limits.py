"""Whether a run has too many failed or cut rows for its `limits`, or is bound to have."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from ..config.sections import Limits
from ..output.stats import ShardStats
from ..rewrite.completion import CUT, FAILED

_ALWAYS_ALLOWED_ROWS = 10  # unless the limit is 0
_LEAST_ROWS = 200  # before a run stops early
_LEAST_SHARDS = 8  # before a sample says anything about the rest
_DEVIATIONS = 4  # the sample is judged after every shard, so chance gets many tries
_STATUSES_BY_LIMIT = {"max_failed_fraction": FAILED, "max_cut_fraction": CUT}


@dataclass
class _Sums:
    """Over shards, with the products that a ratio's variance needs."""

    shards: int = 0
    rows: int = 0
    bad: int = 0
    rows_rows: int = 0
    rows_bad: int = 0
    bad_bad: int = 0

    def add(self, rows: int, bad: int) -> None:
        self.shards += 1
        self.rows += rows
        self.bad += bad
        self.rows_rows += rows * rows
        self.rows_bad += rows * bad
        self.bad_bad += bad * bad

    def least_share(self) -> float:
        """A lower bound on the share of bad rows. Rows of one shard are alike, so it is the shards that vary."""
        if self.shards < _LEAST_SHARDS or not self.rows:
            return 0.0
        share = self.bad / self.rows
        scatter = max(0.0, self.bad_bad - 2 * share * self.rows_bad + share**2 * self.rows_rows)
        variance = max(scatter * self.shards / (self.shards - 1), self.bad * (1 - share))
        return max(0.0, share - _DEVIATIONS * math.sqrt(variance) / self.rows)


class RowLimits:
    """Input is often sorted, so only shards that were dealt in random order say anything about the rest."""

    def __init__(self, limits: Limits, rows: int, finished: Iterable[ShardStats]) -> None:
        self._limits = limits
        self._rows = rows
        self._all = {key: _Sums() for key in _STATUSES_BY_LIMIT}
        self._random = {key: _Sums() for key in _STATUSES_BY_LIMIT}
        for stats in finished:
            self.add(stats, is_random=False)

    def add(self, stats: ShardStats, *, is_random: bool) -> None:
        for key, statuses in _STATUSES_BY_LIMIT.items():
            bad = stats.rows_with(statuses)
            self._all[key].add(stats.rows, bad)
            if is_random:
                self._random[key].add(stats.rows, bad)

    @property
    def look_bad(self) -> bool:
        """Whether the run would pass a limit if it went on as it has begun."""
        return any(sums.bad > self._allowed(key, sums.rows) for key, sums in self._all.items())

    def breach(self) -> str | None:
        """A message, if the rows that are stored pass a limit."""
        for key, sums in self._all.items():
            if sums.bad > self._allowed(key, self._rows):
                return self._describe(key)
        return None

    def foreseen_breach(self) -> str | None:
        """A message, if they do together with the fewest bad rows that the rest can be expected to have."""
        for key, sums in self._all.items():
            coming = self._random[key].least_share() * (self._rows - sums.rows)
            if sums.rows >= _LEAST_ROWS and sums.bad + coming > self._allowed(key, self._rows):
                return self._describe(key)
        return None

    def _allowed(self, key: str, rows: int) -> float:
        fraction = getattr(self._limits, key)
        return max(fraction * rows, _ALWAYS_ALLOWED_ROWS) if fraction else 0

    def _describe(self, key: str) -> str:
        sums = self._all[key]
        statuses = " or ".join(_STATUSES_BY_LIMIT[key])
        return (
            f"{sums.bad:,} of the {sums.rows:,} finished rows ({sums.bad / sums.rows:.1%}) are {statuses}, "
            f"which puts the run over limits.{key} ({getattr(self._limits, key):g}). "
            "All finished rows are kept. See their causes with `redraft report`; then mend them with "
            "`redraft retry`, or raise the limit and run the job again."
        )
