"""What the engine asks of a speculation strategy."""

from typing import NamedTuple, Protocol

import numpy as np

LEVELS = ("context", "dynamic", "static")  # the cache levels that a draft token can come from
CONTEXT, DYNAMIC, STATIC = range(3)
NO_LEVEL = -1


class History(NamedTuple):
    """The tokens of the rows in flight, by slot. Drafters may write only past a row's length."""

    tokens: np.ndarray  # [slots, width] int32: the prompt, then the output so far
    lengths: np.ndarray  # [slots] int32
    prompt_lengths: np.ndarray  # [slots] int32
    source_starts: np.ndarray  # [slots] int32: about where the document begins in the prompt


class Drafts(NamedTuple):
    """One tree for each row, its nodes in depth-first order. A chain has the depths 1, 2, 3 and so on."""

    counts: np.ndarray  # [rows] int32
    tokens: np.ndarray  # [rows, nodes] int32
    depths: np.ndarray  # [rows, nodes] int32
    chances: np.ndarray  # [rows, nodes] float32: that the node and all its ancestors are accepted
    levels: np.ndarray  # [rows, nodes] int8: an index into LEVELS, or NO_LEVEL


def empty_drafts(rows: int, nodes: int) -> Drafts:
    size = (rows, nodes)
    return Drafts(
        np.zeros(rows, np.int32),
        np.zeros(size, np.int32),
        np.zeros(size, np.int32),
        np.zeros(size, np.float32),
        np.zeros(size, np.int8),
    )


class Drafter(Protocol):
    """A strategy. Each method is called once for the whole batch; a wrong draft costs time, never text."""

    name: str
    most_nodes: int

    def begin(self, history: History, slots: np.ndarray) -> None:
        """New rows have taken these slots."""

    def draft(self, history: History, slots: np.ndarray, depths: np.ndarray, floor: float, drafts: Drafts) -> None:
        """Write row i's tree, at most `depths[i]` deep, into `drafts`. Leave rows with a depth of 0 untouched.

        A token whose chance is below `floor` won't be verified, so it need not be made.
        """

    def observe(self, history: History, slots: np.ndarray, added: np.ndarray) -> None:
        """The rows of the last `draft` call have each grown by `added` tokens, whether or not drafts were sent."""
