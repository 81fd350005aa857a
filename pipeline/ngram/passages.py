"""Earlier outputs, as the dynamic and static levels hold them.

A passage is BORDER, the source's first tokens in reverse, START, and then the output. So the first tokens of an output
are looked up by how its source begins, which finds the earlier rewrite of a like document.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from ..compiling import hot

BORDER, START, NOTHING = -1, -2, -3
DEPTH = 16  # tokens that a lookup compares
_SOURCE_TOKENS = 6


class Passages(NamedTuple):
    """Every array is int32."""

    tokens: np.ndarray
    sizes: np.ndarray  # [passages]
    leads: np.ndarray  # [passages] the first tokens, which are never looked up as followers
    counts: np.ndarray  # [passages] 0 for text; above, an imported n-gram seen this often; below, a held-out row

    @classmethod
    def of(cls, framed: Sequence[tuple[np.ndarray, int]]) -> Self:
        """From each passage's tokens and lead."""
        tokens = np.concatenate([np.zeros(0, np.int32), *(tokens for tokens, _ in framed)], dtype=np.int32)
        sizes, leads = np.array([(len(tokens), lead) for tokens, lead in framed], np.int32).reshape(-1, 2).T.copy()
        return cls(tokens, sizes, leads, np.zeros(len(framed), np.int32))

    @classmethod
    def join(cls, parts: Sequence["Passages"]) -> Self:
        return cls(*map(np.concatenate, zip(cls.of([]), *parts, strict=True)))

    @property
    def starts(self) -> np.ndarray:
        """[passages + 1] into tokens."""
        return np.concatenate([[0], np.cumsum(self.sizes, dtype=np.int64)])

    def cut(self, first: int, end: int) -> "Passages":
        start, size = (int(sizes.sum(dtype=np.int64)) for sizes in (self.sizes[:first], self.sizes[first:end]))
        return Passages(self.tokens[start : start + size], *(array[first:end] for array in self[1:]))


def frame(source: np.ndarray, output: np.ndarray) -> tuple[np.ndarray, int]:
    """A passage's tokens and its lead. `source` is the prompt from where the document begins."""
    head = source[:_SOURCE_TOKENS][::-1]
    return np.concatenate([[BORDER], head, [START], output], dtype=np.int32), len(head) + 2


@hot
def write_passage(target: np.ndarray, tokens: np.ndarray, source_start: int, prompt_length: int) -> int:
    """`frame`, for a row in flight. Returns the lead."""
    head = min(_SOURCE_TOKENS, prompt_length - source_start)
    target[0], target[head + 1] = BORDER, START
    for at in range(head):
        target[head - at] = tokens[source_start + at]
    for at in range(len(tokens) - prompt_length):
        target[head + 2 + at] = tokens[prompt_length + at]
    return head + 2


@hot
def passage_size(length: int, source_start: int, prompt_length: int) -> int:
    return min(_SOURCE_TOKENS, prompt_length - source_start) + 2 + length - prompt_length


@hot
def write_pattern(pattern: np.ndarray, tokens: np.ndarray, source_start: int, prompt_length: int) -> None:
    """The last DEPTH tokens of the row's passage so far, the newest first."""
    written, head = len(tokens) - prompt_length, min(_SOURCE_TOKENS, prompt_length - source_start)
    for at in range(DEPTH):
        if at < written:
            pattern[at] = tokens[len(tokens) - 1 - at]
        elif at == written:
            pattern[at] = START
        else:
            pattern[at] = tokens[source_start + at - written - 1] if at - written <= head else NOTHING
