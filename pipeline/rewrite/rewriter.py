"""Rows in, completions out, on any backend."""

from collections.abc import Collection, Sequence

from ..requests import Backend
from .codec import RowCodec, RowSource
from .completion import Completion
from .group import RequestGroup
from .pieces import Row


class Rewriter:
    """`rewrite` does all at once. A worker calls the four stages itself, to keep several shards in one batch.

    `prepare` and `complete` only touch text, so they may run on another thread than `start` and `step`.
    """

    def __init__(self, codec: RowCodec, backend: Backend) -> None:
        self.codec = codec
        self.backend = backend
        self._groups: dict[int, RequestGroup] = {}  # by the id of each unfinished request

    @property
    def busy(self) -> bool:
        return bool(self._groups)

    def prepare(
        self, rows: Sequence[Row], sources: Sequence[RowSource], chosen: Sequence[Collection[int]] | None = None
    ) -> RequestGroup:
        """Split and tokenize the rows. See `RowCodec.encode`."""
        return self.codec.encode(rows, sources, self.backend.info, chosen)

    def start(self, group: RequestGroup) -> None:
        self._groups.update((request.id, group) for request in group.requests)
        self.backend.add(group.in_starting_order())

    def step(self) -> int:
        """Advance all started groups. Returns the output tokens of the requests that have finished."""
        tokens = 0
        for generation in self.backend.step():
            self._groups.pop(generation.id).record(generation)
            tokens += len(generation.tokens)
        return tokens

    def complete(self, group: RequestGroup) -> list[Completion]:
        """Decode, join and check the rows of a group that has no request running."""
        return self.codec.decode(group)

    def rewrite(self, rows: Sequence[Row], sources: Sequence[RowSource]) -> list[Completion]:
        return self.run_alone(self.prepare(rows, sources))

    def run_alone(self, group: RequestGroup) -> list[Completion]:
        """Run a group to its end. Ctrl-C or an error leaves the backend idle, and fit for the next one."""
        try:
            self.start(group)
            while self.busy:
                self.step()
        finally:
            self._groups.clear()
            self.backend.clear()
        return self.complete(group)
