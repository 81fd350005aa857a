"""Counts of the tokens that followed one context."""

import numpy as np

from ...compiling import hot

_MOST_TOKENS = 256
# Votes are an int64 array [1 + _MOST_TOKENS, 2] of tokens with their counts. Row 0 has their number and their total.
DISTINCT, TOTAL = (0, 0), (0, 1)


def new_votes() -> np.ndarray:
    return np.zeros((1 + _MOST_TOKENS, 2), np.int64)


@hot
def clear(votes: np.ndarray) -> None:
    votes[DISTINCT] = votes[TOTAL] = 0


@hot
def vote(votes: np.ndarray, token: int, count: int) -> int:
    """Returns the token's count. When there is no room, a token replaces one with a lower count."""
    votes[TOTAL] += count
    least = 1
    for at in range(1, votes[DISTINCT] + 1):
        if votes[at, 0] == token:
            votes[at, 1] += count
            return votes[at, 1]
        least = at if votes[at, 1] < votes[least, 1] else least
    if votes[DISTINCT] < _MOST_TOKENS:
        least = votes[DISTINCT] = votes[DISTINCT] + 1
    elif votes[least, 1] >= count:
        return count
    votes[least, 0], votes[least, 1] = token, count
    return count


@hot
def count_of(votes: np.ndarray, token: int) -> int:
    for at in range(1, votes[DISTINCT] + 1):
        if votes[at, 0] == token:
            return votes[at, 1]
    return 0
