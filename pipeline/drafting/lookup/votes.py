"""A counter of the tokens that followed one n-gram, for compiled code that may not allocate."""

import numpy as np

from ...compiling import hot

_MAX_TOKENS = 256
# Votes are an int64 array [1 + _MAX_TOKENS, 2] of tokens with their counts. Row 0 holds these two numbers instead.
DISTINCT = (0, 0)
TOTAL = (0, 1)


def new_votes() -> np.ndarray:
    return np.zeros((1 + _MAX_TOKENS, 2), np.int64)


@hot
def clear(votes: np.ndarray) -> None:
    votes[DISTINCT] = votes[TOTAL] = 0


@hot
def vote(votes: np.ndarray, token: int, count: int) -> int:
    """Add `count` votes, and return the token's new count. If the array is full, a token replaces a rarer one."""
    votes[TOTAL] += count
    rarest = 1
    for at in range(1, votes[DISTINCT] + 1):
        if votes[at, 0] == token:
            votes[at, 1] += count
            return votes[at, 1]
        rarest = at if votes[at, 1] < votes[rarest, 1] else rarest
    if votes[DISTINCT] < _MAX_TOKENS:
        votes[DISTINCT] += 1
        entry = votes[DISTINCT]
    elif votes[rarest, 1] < count:
        entry = rarest
    else:
        return count
    votes[entry, 0] = token
    votes[entry, 1] = count
    return count


@hot
def count_of(votes: np.ndarray, token: int) -> int:
    for at in range(1, votes[DISTINCT] + 1):
        if votes[at, 0] == token:
            return votes[at, 1]
    return 0
