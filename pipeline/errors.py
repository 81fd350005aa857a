"""Errors that a user can act on, and helpers to word them."""

import difflib
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any


class RedraftError(Exception):
    """Work failed or is unfinished. The message names the cause and the fix."""

    exit_status = 1


class JobError(RedraftError):
    """The job, its arguments or its input was refused before any work."""

    exit_status = 2


class Unfinished(RedraftError):
    """Work has ended short of its goal, with a `result` that says how far it got."""

    def __init__(self, message: str, result: Mapping[str, Any] | None = None) -> None:
        super().__init__(message)
        self.result = dict(result or {})


@contextmanager
def wrap_errors(kind: type[RedraftError], action: str) -> Iterator[None]:
    """Raise any failure within the block as `kind`, with the message "Can't <action>: <cause>".

    It catches every exception, since storage drivers raise more than OSError, as when credentials are missing.
    """
    try:
        yield
    except RedraftError:
        raise
    except Exception as error:
        raise kind(f"Can't {action}: {brief(error)}") from error


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests the known word nearest to `word`, or nothing if none is near."""
    by_lowercase = {name.strip().casefold(): name for name in known}
    nearest = difflib.get_close_matches(word.strip().casefold(), by_lowercase, n=1)
    return f" Did you mean '{by_lowercase[nearest[0]]}'?" if nearest else ""


def known_names(kind: str, names: str | Iterable[str], known: Collection[str]) -> list[str]:
    """`names` as a list. Raises JobError for one that isn't among `known`."""
    names = [names] if isinstance(names, str) else list(names)
    for name in names:
        if name not in known:
            raise JobError(f"There is no {kind} '{name}'; they are {listing(known)}.{suggest(name, known)}")
    return names


def counted(number: int, noun: str, plural: str | None = None) -> str:
    """'1 row' or '1,200 rows'. The words may hold a verb: counted(n, "row is", "rows are")."""
    if number != 1:
        noun = plural or f"{noun}s"
    return f"{number:,} {noun}"


def listing(names: Iterable[str], most: int = 20) -> str:
    """'a, b, c', or 'a, b and 7 more' where there are over `most`."""
    names = list(names)
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def brief(error: BaseException) -> str:
    """Another library's error in one line."""
    lines = str(error).strip().splitlines()
    return lines[0][:400] if lines else type(error).__name__
