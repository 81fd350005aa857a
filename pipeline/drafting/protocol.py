"""A strategy's own model, from its files to its KV cache."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from ..ngram.levels import Levels

if TYPE_CHECKING:
    import torch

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


def widened(by_position: np.ndarray, history: History) -> np.ndarray:
    """An array of [slots, positions, ...] with room for every position of `history`, which grows with its rows."""
    missing = history.tokens.shape[1] - by_position.shape[1]
    return (
        np.pad(by_position, [(0, 0), (0, missing), *[(0, 0)] * (by_position.ndim - 2)]) if missing > 0 else by_position
    )


class Resources(NamedTuple):
    """What a strategy is made with, besides its settings."""

    slots: int
    levels: Levels
    vocabulary: int
    assistant: Any = None  # what its `load` returned, if it drafts with a model


class DraftPrices(NamedTuple):
    """What drafting is worth in this step, in output tokens. Without a budget, all is free."""

    floor: float = 0.0  # a token with a lower chance won't be verified, so it need not be made
    token_price: float = 0.0  # of verifying one token: the chance at which that just pays
    second_price: float = 0.0
    # The tokens that the job's sampling would choose from logits, in these slots, after these draft tokens
    # [samples, depth]. None where that is simply the best one.
    sample_like_target: "Callable[[torch.Tensor, np.ndarray, np.ndarray], np.ndarray] | None" = None


class Kept(NamedTuple):
    """The tokens of a pass that are now part of their rows, row after row, each at its row's next position."""

    counts: np.ndarray  # [rows]
    first_positions: np.ndarray  # [rows]
    indices: np.ndarray  # into the pass's tokens


class Pass(Protocol):
    """The target's last pass."""

    def kept(self) -> Kept: ...

    def top_tokens(self, count: int) -> np.ndarray:
        """[added tokens, count]: the target's best at the position of each, row after row."""


class Drafter(Protocol):
    """A strategy. Each method is called once for the whole batch; a wrong draft costs time, never text."""

    most_nodes: int

    def begin(self, history: History, slots: np.ndarray) -> None:
        """New rows have taken these slots."""

    def draft(
        self, history: History, slots: np.ndarray, depths: np.ndarray, terms: DraftPrices, drafts: Drafts
    ) -> None:
        """Write row i's tree, at most `depths[i]` deep, into `drafts`. Leave rows with a depth of 0 untouched."""

    def observe(self, history: History, slots: np.ndarray, added: np.ndarray, target: Pass | None) -> None:
        """The rows of the last `draft` call have each grown by `added` tokens, whether or not drafts were sent.

        A replay has no `target`.
        """


if TYPE_CHECKING:
    from ..model.packed import PackedModel

LEAST_PAGES = 16  # beyond the prefix: a few megabytes, so that short rows are drafted however tight memory is


class DraftLimits(NamedTuple):
    """What the target works with, and the pages that are left for a model beside it."""

    rows: int
    pass_tokens: int
    pages: int
    max_context: int
    prefix: Sequence[int]


class Assistant(Protocol):
    """Made from its settings and the target's Checkpoint before the target loads, so that a misfit is refused early."""

    parameters: int
    page_bytes: int  # once loaded: what it adds to a page of the target's KV cache

    def load(self, target: "PackedModel") -> None: ...

    def settle(self, room: DraftLimits) -> None:
        """The target has made no pass yet."""

    def see_prefix(self, tokens: int) -> None:
        """The target has just computed so many more tokens of the prefix."""
