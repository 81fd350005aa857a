"""The requests of some rows, usually a shard's, and their generations so far."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple, Self

from ..requests import Generation, Request
from .completion import Completion
from .pieces import SplitRow


class RewriteId(NamedTuple):
    row: int  # among the rows that were encoded together
    variant: int
    sample: int


@dataclass(frozen=True)
class PieceRequest:
    """A piece that can run, and what to say if it reaches its token limit."""

    request: Request
    limit_cause: str
    is_short_of_memory: bool


class RequestGroup:
    """Its rows are those of the output: an input row stands in it once for each of its rewrites."""

    def __init__(
        self, rows: Sequence[SplitRow], pieces: Sequence[Sequence[PieceRequest | Completion]], ids: Sequence[RewriteId]
    ) -> None:
        """`pieces` has a list for each row. A piece that can't run already has its completion there."""
        self.rows = rows
        self.pieces = pieces
        self.ids = ids
        self.generations: dict[int, Generation] = {}  # by request id
        by_row = [self.requests_of(row) for row in range(len(rows))]
        self.requests = list(chain.from_iterable(by_row))
        self._row_of = {request.id: row for row, requests in enumerate(by_row) for request in requests}
        self._running_by_row = [len(requests) for requests in by_row]
        self.rows_done = self._running_by_row.count(0)

    @property
    def running(self) -> int:
        return len(self.requests) - len(self.generations)

    def requests_of(self, row: int) -> list[Request]:
        return [piece.request for piece in self.pieces[row] if isinstance(piece, PieceRequest)]

    def in_starting_order(self) -> list[Request]:
        """The longest go first, so that short requests fill the batch while the long ones end.

        The rewrites of one piece stay together, so that they can share its prefill.
        """
        by_piece: dict[tuple[int, int], list[Request]] = defaultdict(list)
        for own, pieces in zip(self.ids, self.pieces, strict=True):
            for at, piece in enumerate(pieces):
                if isinstance(piece, PieceRequest):
                    by_piece[own.row, at].append(piece.request)
        return list(chain.from_iterable(sorted(by_piece.values(), key=lambda requests: -len(requests[0].prompt))))

    def without_documents(self) -> Self:
        """All that it takes to generate, and little enough to send to another process."""
        return type(self)([SplitRow()] * len(self.rows), self.pieces, self.ids)

    def record(self, generation: Generation) -> None:
        self.generations[generation.id] = generation
        row = self._row_of[generation.id]
        self._running_by_row[row] -= 1
        if not self._running_by_row[row]:
            self.rows_done += 1

    def results(self) -> Iterator[tuple[Request, Generation]]:
        return ((request, self.generations[request.id]) for request in self.requests)
