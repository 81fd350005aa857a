"""The context level: a row's own prompt and output.

It needs no index, and so can't outlive its row: scanning a row costs far less than attending to it.
"""

import numba
import numpy as np

LONGEST_MATCH = 32  # a longer match predicts no better


@numba.njit(cache=True)
def find_matches(tokens: np.ndarray, followers: np.ndarray, lengths: np.ndarray) -> int:
    """Find earlier occurrences of the end of `tokens`, and return how many there are.

    Writes where the token after each one stands, and how long the match is. When the buffers are full, a longer
    match replaces the shortest.
    """
    last, count, shortest = len(tokens) - 1, 0, 0
    for end in range(last - 1, -1, -1):
        if tokens[end] != tokens[last]:
            continue
        length = 1
        while length < LONGEST_MATCH and length <= end and tokens[end - length] == tokens[last - length]:
            length += 1
        if count < len(followers):
            followers[count], lengths[count] = end + 1, length
            shortest = count if length <= lengths[shortest] else shortest
            count += 1
        elif length > lengths[shortest]:
            followers[shortest], lengths[shortest] = end + 1, length
            shortest = int(np.argmin(lengths))
    return count


@numba.njit(cache=True)
def extend_matches(tokens: np.ndarray, followers: np.ndarray, lengths: np.ndarray, count: int, token: int) -> int:
    """Keep the matches that go on with `token`, each one longer, and return how many are left."""
    kept = 0
    for match in range(count):
        if tokens[followers[match]] == token and followers[match] + 1 < len(tokens):
            followers[kept], lengths[kept] = followers[match] + 1, min(lengths[match] + 1, LONGEST_MATCH)
            kept += 1
    return kept
