"""The shards that wait for a worker, and who holds the others. Bookkeeping only: no Ray and no I/O."""

import random
from collections import Counter, deque
from collections.abc import Mapping

from .bisect import Bisection


class Backlog:
    def __init__(self, rows: Mapping[int, int]) -> None:
        """`rows` has the number of rows to compute, by shard."""
        self._rows = rows
        self._queue = deque(sorted(rows))
        self._to_bisect: deque[int] = deque()
        self._waiting_rows = sum(rows.values())
        self._bisections: dict[int, Bisection] = {}
        self.held: dict[str, dict[int, int]] = {}  # by ready worker: the rows left in each of its shards
        self.attempts: Counter[int] = Counter()
        self.shuffled: set[int] = set()  # the shards that are dealt in random order

    @property
    def waiting(self) -> int:
        return len(self._queue) + len(self._to_bisect)

    @property
    def has_ordinary_shards(self) -> bool:
        """Whether any that isn't being bisected is waiting."""
        return bool(self._queue)

    @property
    def is_done(self) -> bool:
        return not self.waiting and not any(self.held.values())

    @property
    def rows_left(self) -> int:
        return self._waiting_rows + sum(sum(held.values()) for held in self.held.values())

    def note_done(self, worker: str, rows_done: Mapping[int, int]) -> None:
        self.held[worker] = {shard: self._rows[shard] - done for shard, done in rows_done.items()}

    def deal(self, worker: str, wanted_rows: int, workers: int, *, bisect_first: bool) -> list[int]:
        """The worker's next shards: in order, but no more than a fair share of what is left, as others may be loading.

        A shard that is being bisected has its worker to itself.
        """
        held = self.held[worker]
        if not held and self._to_bisect and (bisect_first or not self._queue):
            return [self._take(self._to_bisect, held)]
        if not self._queue or not wanted_rows or any(map(self.is_bisected, held)):
            return []
        share_left = self.rows_left / workers - sum(held.values())
        is_busy = any(held.values())
        dealt: list[int] = []
        while self._queue and wanted_rows > 0:
            rows = self._rows[self._queue[0]]
            if (is_busy or dealt) and rows / 2 > share_left:
                break
            dealt.append(self._take(self._queue, held))
            wanted_rows -= max(1, rows)
            share_left -= rows
        return dealt

    def take_back(self, worker: str) -> None:
        """The worker's shards go to the front of the queue."""
        for shard in sorted(self.held.pop(worker, ()), reverse=True):
            queue = self._to_bisect if self.is_bisected(shard) else self._queue
            queue.appendleft(shard)
            self._waiting_rows += self._rows[shard]

    def bisection(self, shard: int) -> Bisection:
        return self._bisections.setdefault(shard, Bisection(self._rows[shard]))

    def is_bisected(self, shard: int) -> bool:
        return shard in self._bisections and self._bisections[shard].is_active

    def shuffle(self) -> None:
        """Once, so that the shards from here on are a fair sample."""
        if not self.shuffled:
            self.shuffled = set(self._queue)
            self._queue = deque(random.Random(0).sample(sorted(self.shuffled), len(self.shuffled)))

    def _take(self, queue: deque[int], held: dict[int, int]) -> int:
        shard = queue.popleft()
        held[shard] = self._rows[shard]
        self._waiting_rows -= self._rows[shard]
        self.attempts[shard] += 1
        return shard
