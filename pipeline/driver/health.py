"""Telling a hung worker from a slow one, and a bad GPU or node from a bad row. Bookkeeping only: no Ray and no I/O."""

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

_LEAST_STALL_SECONDS = 60
_SLOWDOWN = 10  # a worker is hung when it is silent for so many times the longest step so far
_LOADING_SECONDS = 3600  # a download may be slow

_MOST_FAILURES = 5  # in a row, in one slot
_MOST_SLOTS_TRIED = 3


@dataclass
class _Heartbeat:
    placed_at: float
    heard_at: float
    progressed_at: float
    is_ready: bool = False


class Watchdog:
    """With `stall_seconds` "auto", its limit grows with what healthy workers are seen to take."""

    def __init__(self, stall_seconds: float | str) -> None:
        self._is_adaptive = isinstance(stall_seconds, str)
        self._stall_seconds = _LEAST_STALL_SECONDS if isinstance(stall_seconds, str) else stall_seconds
        self._heartbeats: dict[str, _Heartbeat] = {}

    @property
    def ready(self) -> set[str]:
        return {worker for worker, heartbeat in self._heartbeats.items() if heartbeat.is_ready}

    def watch(self, workers: Iterable[str], now: float) -> None:
        """These have found a slot, now or earlier."""
        for worker in workers:
            if worker not in self._heartbeats:
                self._heartbeats[worker] = _Heartbeat(now, now, now)

    def forget(self, worker: str) -> None:
        self._heartbeats.pop(worker, None)

    def note_ready(self, worker: str, now: float) -> None:
        heartbeat = self._heartbeats[worker]
        heartbeat.is_ready = True
        heartbeat.heard_at = heartbeat.progressed_at = now
        self._allow(now - heartbeat.placed_at)

    def note_call(self, worker: str, now: float) -> None:
        self._heartbeats[worker].heard_at = now

    def note_answer(self, worker: str, now: float, longest_step_seconds: float, *, has_progressed: bool) -> None:
        heartbeat = self._heartbeats[worker]
        heartbeat.heard_at = now
        if has_progressed:
            heartbeat.progressed_at = now
        self._allow(_SLOWDOWN * longest_step_seconds)

    def hung(self, now: float, *, knows_pace: bool) -> dict[str, float]:
        """Each hung worker with its seconds since any progress. Once a row has been rewritten, it `knows_pace`."""
        hung = {worker: heartbeat for worker, heartbeat in self._heartbeats.items() if self._hangs(heartbeat, now)}
        if any(not knows_pace or now - heartbeat.heard_at <= self._stall_seconds for heartbeat in hung.values()):
            self._allow(2 * self._stall_seconds)  # the work may only take longer than is known
        return {worker: now - heartbeat.progressed_at for worker, heartbeat in hung.items()}

    def _hangs(self, heartbeat: _Heartbeat, now: float) -> bool:
        if not heartbeat.is_ready:
            return now - heartbeat.placed_at > _LOADING_SECONDS
        # One that answers without progress has its second thread stuck, or in one long call, and gets twice as long.
        return now - heartbeat.heard_at > self._stall_seconds or now - heartbeat.progressed_at > 2 * self._stall_seconds

    def _allow(self, seconds: float) -> None:
        if self._is_adaptive:
            self._stall_seconds = max(self._stall_seconds, seconds)


class FailureCounts:
    """For each slot, the deaths that no row explains, since a worker there last stored a part."""

    def __init__(self) -> None:
        self._failures: Counter[Hashable] = Counter()

    def add(self, slot: Hashable) -> None:
        self._failures[slot] += 1

    def clear(self, slot: Hashable) -> None:
        del self._failures[slot]

    def is_bad(self, slot: Hashable) -> bool:
        return self._failures[slot] >= _MOST_FAILURES

    def are_all_bad(self, slots: int) -> bool:
        """Whether several of so many slots have used up their tries."""
        return self._failures.total() >= _MOST_FAILURES * min(_MOST_SLOTS_TRIED, slots)

    def may_bisect(self, slot: Hashable) -> bool:
        """After a failure, an ordinary shard comes first, since the slot or the bisected shard may be at fault."""
        return self._failures[slot] % 2 == 0
