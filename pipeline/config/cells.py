"""What holds for a column of any input: how its name is matched, and how large its values may be."""

from collections.abc import Collection
from typing import NamedTuple

MOST_ROW_BYTES = 32 << 20


class Unusable(NamedTuple):
    """Stands for a field's value that can't be read, and gives its row a status."""

    status: str
    cause: str


def oversized(what: str) -> Unusable:
    limit = f"the limit of {MOST_ROW_BYTES >> 20} MB, which holds with chunking.max_tokens too"
    return Unusable("too_long", f"{what} is over {limit}; split the document")


def folded(name: str) -> str:
    return "".join(name.split()).casefold()


def matching(name: str, columns: Collection[str]) -> str | None:
    """The column of this name, or else the only one that differs from it just by case or spaces."""
    if name in columns:
        return name
    alike = [column for column in columns if folded(column) == folded(name)]
    return alike[0] if len(alike) == 1 else None
