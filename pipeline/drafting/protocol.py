"""What the engine and a strategy know of each other: the `Drafter` protocol, and the records that pass through it.

A row is a request in flight, and a slot is its fixed index in the batch's arrays. The target is the job's own model.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self

import numpy as np

from ..ngram.levels import Levels

if TYPE_CHECKING:
    import torch

    from ..model.packed import PackedModel
    from ..model.slow_paths import SlowPaths

LEVELS = ("context", "dynamic", "static")  # the cache levels that a draft token can come from
CONTEXT, DYNAMIC, STATIC = range(3)
NO_LEVEL = -1
NO_PLACE = -1


class History(NamedTuple):
    """The tokens of the rows in flight, by slot. Drafters may write only past a row's length."""

    tokens: np.ndarray  # [slots, width] int32: the prompt, then the output so far
    lengths: np.ndarray  # [slots] int32
    prompt_lengths: np.ndarray  # [slots] int32
    source_starts: np.ndarray  # [slots] int32: about where the document begins in the prompt
    places: np.ndarray  # [slots] int32: where in the prompt the token that `keep_bias` favours stands, or NO_PLACE

    @classmethod
    def of_one_row(cls, tokens: np.ndarray, length: int, prompt_length: int, source_start: int = 0) -> Self:
        numbers = (length, prompt_length, source_start, NO_PLACE)
        return cls(np.array([tokens], np.int32), *(np.array([number], np.int32) for number in numbers))


class Drafts(NamedTuple):
    """One tree for each row, with its nodes in depth-first order. A linear draft has the depths 1, 2, 3 and so on."""

    counts: np.ndarray  # [rows] int32
    tokens: np.ndarray  # [rows, nodes] int32
    depths: np.ndarray  # [rows, nodes] int32
    accept_probs: np.ndarray  # [rows, nodes] float32: that the node and all its ancestors are accepted
    levels: np.ndarray  # [rows, nodes] int8: an index into LEVELS, or NO_LEVEL


class DraftPrices(NamedTuple):
    """What drafting costs in this step, counted in output tokens. Without a budget, everything is free."""

    min_accept_prob: float = 0.0  # a less likely token won't be verified, so it need not be drafted
    token_price: float = 0.0  # of verifying one token, which is also the `accept_prob` at which that breaks even
    second_price: float = 0.0  # of one second
    # Takes logits, their slots and the draft tokens that led to them [samples, depth], and returns the tokens that the
    # job's sampling would choose. None if that is always the best one.
    sample_like_target: "Callable[[torch.Tensor, np.ndarray, np.ndarray], np.ndarray] | None" = None


class CommittedTokens(NamedTuple):
    """The tokens of a forward pass that are now part of their rows: the known ones and the accepted drafts."""

    counts: np.ndarray  # [rows]
    first_positions: np.ndarray  # [rows] the others follow without a gap
    indices: np.ndarray  # into the pass's tokens, row after row
    row_pages: np.ndarray  # [rows, pages] where the rows lie in the target's KV cache
    copies: np.ndarray  # [2, n] the target's pages that were copied before the pass, from and to


class TargetPass(Protocol):
    """What a strategy may ask about the target's last forward pass."""

    def committed(self) -> CommittedTokens: ...

    def top_tokens(self, count: int) -> np.ndarray:
        """[added tokens, count]: the target's likeliest tokens at the position of each added one, row after row."""


class Resources(NamedTuple):
    """What a drafter is made with, besides its settings."""

    slots: int
    levels: Levels
    vocabulary: int
    draft_model: Any = None  # a loaded instance of the drafter's `model_class`, if it has one


class Drafter(Protocol):
    """A strategy. Each method is called once for the whole batch. A wrong draft costs time, but never changes text."""

    max_nodes: int  # in one row's draft

    def begin(self, history: History, slots: np.ndarray) -> None:
        """New rows have taken these slots."""

    def draft(
        self, history: History, slots: np.ndarray, depths: np.ndarray, prices: DraftPrices, drafts: Drafts
    ) -> None:
        """Write row i's tree, at most `depths[i]` deep, into `drafts`. Leave rows with a depth of 0 untouched."""

    def observe(self, history: History, slots: np.ndarray, added: np.ndarray, target: TargetPass | None) -> None:
        """The rows of the last `draft` call have each grown by `added` tokens, whether or not drafts were verified.

        A replay has no `target`.
        """


class DraftLimits(NamedTuple):
    """The sizes that the target works with, and the pages of KV cache that are left for a draft model."""

    rows: int
    pass_tokens: int
    pages: int
    target_pages: int
    max_context: int
    prefix: Sequence[int]  # that all prompts start with


class DraftModel(Protocol):
    """The weights and KV cache of a model that drafts. The methods are called in their order here.

    It is made from its settings and the target's `Checkpoint` before any weights load, so that a model which doesn't
    suit the target is refused early.
    """

    parameters: int
    page_bytes: int  # of one page of its KV cache, once it is loaded
    state_bytes: int  # that it keeps for each page of the target's KV cache, once it is loaded
    kernel_names: dict[str, str]  # for the statistics, once it is allocated

    def load(self, target: "PackedModel", slow_paths: "SlowPaths") -> None: ...

    def allocate(self, limits: DraftLimits) -> None:
        """Make the KV cache. The target has run no forward pass yet."""


def empty_drafts(rows: int, nodes: int) -> Drafts:
    size = (rows, nodes)
    return Drafts(
        counts=np.zeros(rows, np.int32),
        tokens=np.zeros(size, np.int32),
        depths=np.zeros(size, np.int32),
        accept_probs=np.zeros(size, np.float32),
        levels=np.zeros(size, np.int8),
    )


def pad_to_history(by_position: np.ndarray, history: History) -> np.ndarray:
    """Pad an array of [slots, positions, ...] to the width of `history`, which grows when a longer row is admitted."""
    missing = history.tokens.shape[1] - by_position.shape[1]
    if missing <= 0:
        return by_position
    padding = [(0, 0)] * by_position.ndim
    padding[1] = (0, missing)
    return np.pad(by_position, padding)
