"""Some rows on their way through the loop: a request for each piece, and the results so far."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..engine.batch import Generation, Request
from .completion import Completion
from .pieces import SplitRow


@dataclass(frozen=True)
class Ticket:
    """A piece that is ready to run."""

    request: Request
    limit_cause: str
    short_of_memory: bool


class Workset:
    """`tickets` has a list for each of `rows`, with a ticket for each piece, or its completion if it can't run."""

    def __init__(self, rows: Sequence[SplitRow], tickets: Sequence[Sequence[Ticket | Completion]]) -> None:
        self.rows, self.tickets = rows, tickets
        self.finished: dict[int, Generation] = {}  # by request id
        runnable = [[ticket.request for ticket in row if isinstance(ticket, Ticket)] for row in tickets]
        self.requests = [request for row in runnable for request in row]
        self._owners = {request.id: at for at, row in enumerate(runnable) for request in row}
        self._running = list(map(len, runnable))
        self.rows_done = self._running.count(0)

    @property
    def running(self) -> int:
        return len(self.requests) - len(self.finished)

    def longest_first(self) -> list[Request]:
        """Short requests then fill the batch while the long ones end."""
        return sorted(self.requests, key=lambda request: -len(request.prompt))

    def record(self, finished: Generation) -> None:
        self.finished[finished.id] = finished
        row = self._owners[finished.id]
        self._running[row] -= 1
        self.rows_done += not self._running[row]

    def results(self) -> Iterator[tuple[Request, Generation]]:
        return ((request, self.finished[request.id]) for request in self.requests)
