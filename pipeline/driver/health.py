"""Telling a bad place from a bad row. Counts only."""

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

_LEAST_STALL_SECONDS, _SLOWDOWN = 60, 10  # hung is silent for so many times the longest step so far
_LOADING_SECONDS = 3600  # a download may be slow


@dataclass
class _Life:
    placed_at: float
    heard_at: float
    progressed_at: float
    is_ready: bool = False


class Watchdog:
    """With `stall_seconds` "auto", the limit grows with what healthy workers are seen to take."""

    def __init__(self, stall_seconds: float | str) -> None:
        self._is_adaptive = isinstance(stall_seconds, str)
        self._stall_seconds = _LEAST_STALL_SECONDS if isinstance(stall_seconds, str) else stall_seconds
        self._lives: dict[str, _Life] = {}

    @property
    def ready(self) -> set[str]:
        return {worker for worker, life in self._lives.items() if life.is_ready}

    def watch(self, workers: Iterable[str], now: float) -> None:
        """These have found a place, now or earlier."""
        self._lives |= {worker: _Life(now, now, now) for worker in workers if worker not in self._lives}

    def forget(self, worker: str) -> None:
        self._lives.pop(worker, None)

    def note_ready(self, worker: str, now: float) -> None:
        life = self._lives[worker]
        life.is_ready, life.heard_at, life.progressed_at = True, now, now
        self._allow(now - life.placed_at)

    def note_call(self, worker: str, now: float) -> None:
        self._lives[worker].heard_at = now

    def note_answer(self, worker: str, now: float, longest_step_seconds: float, *, has_progressed: bool) -> None:
        life = self._lives[worker]
        life.heard_at, life.progressed_at = now, now if has_progressed else life.progressed_at
        self._allow(_SLOWDOWN * longest_step_seconds)

    def hung(self, now: float, *, knows_pace: bool) -> dict[str, float]:
        """Each with its seconds since any progress. Once a row has been rewritten, it `knows_pace`."""
        lives = {worker: life for worker, life in self._lives.items() if self._hangs(life, now)}
        if any(not knows_pace or now - life.heard_at <= self._stall_seconds for life in lives.values()):
            self._allow(2 * self._stall_seconds)  # it may only take longer than is known
        return {worker: now - life.progressed_at for worker, life in lives.items()}

    def _hangs(self, life: _Life, now: float) -> bool:
        if not life.is_ready:
            return now - life.placed_at > _LOADING_SECONDS
        # One that answers without progress waits for a read or a write.
        return max(now - life.heard_at, (now - life.progressed_at) / 2) > self._stall_seconds

    def _allow(self, seconds: float) -> None:
        if self._is_adaptive:
            self._stall_seconds = max(self._stall_seconds, seconds)


_MOST_STRIKES, _MOST_PLACES_TRIED = 5, 3


class FailureCounts:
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
