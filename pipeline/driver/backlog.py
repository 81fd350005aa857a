"""The shards that wait for a worker, and who holds the others. Integers only."""

import random
from collections import Counter, deque
from collections.abc import Mapping

from .bisect import Case


class Backlog:
    """`rows` has the rows to compute of each shard."""

    def __init__(self, rows: Mapping[int, int]) -> None:
        self._rows = rows
        self._queue, self._suspects = deque(sorted(rows)), deque[int]()
        self._waiting_rows = sum(rows.values())
        self.held: dict[str, dict[int, int]] = {}  # by ready worker: the rows left in each of its shards
        self.cases: dict[int, Case] = {}
        self.attempts: Counter[int] = Counter()
        self.drawn: set[int] = set()  # the shards that were dealt in random order

    @property
    def waiting(self) -> int:
        return len(self._queue) + len(self._suspects)

    @property
    def has_only_suspects(self) -> bool:
        return not self._queue

    @property
    def is_done(self) -> bool:
        return not self.waiting and not any(self.held.values())

    @property
    def rows_left(self) -> int:
        return self._waiting_rows + sum(sum(held.values()) for held in self.held.values())

    def note_done(self, worker: str, rows_done: Mapping[int, int]) -> None:
        self.held[worker] = {shard: self._rows[shard] - done for shard, done in rows_done.items()}

    def deal(self, worker: str, wanted_rows: int, workers: int, *, suspects_first: bool) -> list[int]:
        """In order, but no more than a fair share of what is left: other workers may be loading."""
        held, dealt = self.held[worker], []
        if not held and self._suspects and (suspects_first or not self._queue):
            return [self._take(self._suspects, held)]
        if not self._queue or not wanted_rows or any(self.is_on_trial(shard) for shard in held):
            return []
        room = self.rows_left / workers - sum(held.values())
        is_busy = any(held.values())
        while self._queue and wanted_rows > 0:
            rows = self._rows[self._queue[0]]
            if is_busy and rows / 2 > room:
                break
            dealt.append(self._take(self._queue, held))
            wanted_rows, room, is_busy = wanted_rows - max(1, rows), room - rows, True
        return dealt

    def is_on_trial(self, shard: int) -> bool:
        return shard in self.cases and self.cases[shard].is_on_trial

    def case(self, shard: int) -> Case:
        return self.cases.setdefault(shard, Case(self._rows[shard]))

    def take_back(self, worker: str) -> None:
        for shard in sorted(self.held.pop(worker, ()), reverse=True):
            (self._suspects if self.is_on_trial(shard) else self._queue).appendleft(shard)
            self._waiting_rows += self._rows[shard]

    def shuffle(self) -> None:
        """Once, so that the shards from here on are a fair sample."""
        if not self.drawn:
            self.drawn = set(self._queue)
            self._queue = deque(random.Random(0).sample(sorted(self.drawn), len(self.drawn)))

    def _take(self, queue: deque[int], held: dict[int, int]) -> int:
        shard = queue.popleft()
        held[shard] = self._rows[shard]
        self._waiting_rows -= self._rows[shard]
        self.attempts[shard] += 1
        return shard
