"""How work is handed out, without saying to whom."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

# Calls a function with each tuple of arguments, and yields the results in order.
Spread = Callable[[Callable[..., Any], Sequence[tuple[Any, ...]]], Iterator[Any]]


def spread_here(function: Callable[..., Any], calls: Sequence[tuple[Any, ...]]) -> Iterator[Any]:
    return (function(*arguments) for arguments in calls)
