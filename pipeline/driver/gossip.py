"""Which shards of other workers a worker is told to learn from."""

from collections import Counter, deque

from ..worker.messages import Report

_FOR_EACH_OWN_TOKEN = 8  # so that learning costs a worker little, however many others there are
_REMEMBERED = 64


class Gossip:
    def __init__(self) -> None:
        self._landed: deque[tuple[int, int, set[str]]] = deque(maxlen=_REMEMBERED)  # shard, tokens, who knows it
        self._allowance: Counter[str] = Counter()

    def note(self, worker: str, report: Report) -> None:
        self._landed += [(stats["shard"], stats["output_tokens"], {worker}) for stats in report.receipts]
        self._allowance[worker] += _FOR_EACH_OWN_TOKEN * report.output_tokens

    def news_for(self, worker: str) -> list[int]:
        news = []
        for shard, tokens, knowing in reversed(self._landed):
            if worker not in knowing and self._allowance[worker] >= 0:
                knowing.add(worker)
                self._allowance[worker] -= tokens
                news.append(shard)
        return news
