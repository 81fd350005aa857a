"""The shards that wait for a worker, and who holds the others. Bookkeeping only: no Ray and no I/O."""

import heapq
import random
from collections import Counter, deque
from collections.abc import Iterable, Mapping

from ..input.sizes import longest_first
from .bisect import Bisection

_MOST_SHARE = 1.25  # of an even share of the rows that are left, in one deal


class Backlog:
    def __init__(self, rows: Mapping[int, int], sizes: Mapping[int, float] | None = None) -> None:
        """By shard: the number of rows to compute, and their size. Without `sizes`, shards are dealt in order."""
        self._rows = rows
        self._sizes: Mapping[int, float] = sizes or rows
        self._queue = deque(longest_first(sizes) if sizes else sorted(rows))
        self._to_bisect: deque[int] = deque()
        self._waiting_rows = sum(rows.values())
        self._waiting_size = sum(self._sizes.values())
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
        """The worker's next shards: the first in the queue while much is left, and then only its own share.

        `workers` counts those that are still loading too. A shard that is being bisected has its worker to itself.
        """
        held = self.held[worker]
        if not held and self._to_bisect and (bisect_first or not self._queue):
            return [self._take(self._to_bisect[0], self._to_bisect, held)]
        if not self._queue or not wanted_rows or any(map(self.is_bisected, held)):
            return []
        # A size may mislead, as that of a row which turns out too long to run. The worker can soon ask again.
        wanted_rows = min(wanted_rows, 1 + int(_MOST_SHARE * self.rows_left / workers))
        loads = {name: self._load(own) for name, own in self.held.items()}
        share_left = (self._waiting_size + sum(loads.values())) / workers - loads[worker]
        dealt = self._enough(self._queue, wanted_rows)
        if sum(self._sizes[shard] for shard in dealt) > share_left / 2:
            others = [load for name, load in loads.items() if name != worker] + [0.0] * (workers - len(loads))
            own = self._share(loads[worker], others)
            dealt = self._enough((shard for shard in self._queue if shard in own), wanted_rows)
        return [self._take(shard, self._queue, held) for shard in dealt]

    def take_back(self, worker: str) -> None:
        """The worker's shards go to the front of the queue."""
        for shard in sorted(self.held.pop(worker, ()), reverse=True):
            queue = self._to_bisect if self.is_bisected(shard) else self._queue
            queue.appendleft(shard)
            self._waiting_rows += self._rows[shard]
            self._waiting_size += self._sizes[shard]

    def bisection(self, shard: int) -> Bisection:
        return self._bisections.setdefault(shard, Bisection(self._rows[shard]))

    def is_bisected(self, shard: int) -> bool:
        return shard in self._bisections and self._bisections[shard].is_active

    def shuffle(self) -> None:
        """Once, so that the shards from here on are a fair sample."""
        if not self.shuffled:
            self.shuffled = set(self._queue)
            self._queue = deque(random.Random(0).sample(sorted(self.shuffled), len(self.shuffled)))

    def _load(self, held: Mapping[int, int]) -> float:
        """The size of the rows that a worker has left."""
        return sum(self._sizes[shard] * left / self._rows[shard] for shard, left in held.items() if left)

    def _enough(self, shards: Iterable[int], wanted_rows: int) -> list[int]:
        enough = []
        for shard in shards:
            enough.append(shard)
            wanted_rows -= max(1, self._rows[shard])
            if wanted_rows <= 0:
                break
        return enough

    def _share(self, load: float, others_loads: list[float]) -> set[int]:
        """What a worker would get if each waiting shard, the longest first, went to whoever has the least to do."""
        heapq.heapify(others_loads)
        own = set()
        for shard in self._queue if self.shuffled else sorted(self._queue, key=lambda shard: -self._sizes[shard]):
            if not others_loads or load <= others_loads[0]:
                own.add(shard)
                load += self._sizes[shard]
            else:
                heapq.heapreplace(others_loads, others_loads[0] + self._sizes[shard])
        return own

    def _take(self, shard: int, queue: deque[int], held: dict[int, int]) -> int:
        queue.remove(shard)
        held[shard] = self._rows[shard]
        self._waiting_rows -= self._rows[shard]
        self._waiting_size -= self._sizes[shard]
        self.attempts[shard] += 1
        return shard
