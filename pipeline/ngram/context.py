"""The context level: a row's own prompt and output.

It needs no index, and so can't outlive its row: scanning a row costs far less than attending to it.
"""

import numpy as np

from ..compiling import hot
from .matches import LONGEST_MATCH, TOKEN, add_match, address_of


@hot
def find_in_context(tokens: np.ndarray, matches: np.ndarray) -> int:
    """Find earlier occurrences of the end of `tokens`, and return how many are kept."""
    last, count = len(tokens) - 1, 0
    for end in range(last - 1, -1, -1):
        if tokens[end] == tokens[last]:
            length = 1
            while length < LONGEST_MATCH and length <= end and tokens[end - length] == tokens[last - length]:
                length += 1
            count = add_match(matches, count, address_of(tokens) + (end + 1) * TOKEN, length)
    return count


@hot
def repeats_end(tokens: np.ndarray, follower: int, length: int) -> bool:
    """Whether the `length` tokens before `follower` equal the last of `tokens`."""
    back = 1
    while back <= length and tokens[follower - back] == tokens[len(tokens) - back]:
        back += 1
    return back > length
