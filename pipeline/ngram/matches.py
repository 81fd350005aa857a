"""The list of matches that every level fills, and the search of a row's own prompt and output.

That search needs no index, because scanning a row costs far less than attending to it.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from ..compiling import hot

MOST_MATCHES = 16
LONGEST_MATCH = 32  # a longer match predicts no better
TOKEN = 4  # bytes in a token

# A list of matches is an int64 array [MOST_MATCHES, 2] and a separate count. These are its columns.
FOLLOWER = 0  # the address of the token after the match
LENGTH = 1


@intrinsic
def word_at(typing: Any, address: Any) -> Any:
    """The int32 at an address."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.sext(builder.load(builder.inttoptr(arguments[0], ir.IntType(32).as_pointer())), ir.IntType(64))

    return types.int64(types.int64), generate


@intrinsic
def prefetch(typing: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        word = ir.IntType(32)
        pointer = ir.IntType(8).as_pointer()
        kind = ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(arguments[0], pointer), word(0), word(3), word(1)])

    return types.void(types.int64), generate


@hot
def address_of(array: np.ndarray) -> int:
    return np.int64(array.ctypes.data)  # type: ignore[return-value]


@hot
def match_length(follower: int, pattern: np.ndarray) -> int:
    """How many of the tokens before `follower` equal `pattern`, which has the newest first."""
    length = 0
    while length < len(pattern) and word_at(follower - (length + 1) * TOKEN) == pattern[length]:
        length += 1
    return length


@hot
def add_match(matches: np.ndarray, count: int, follower: int, length: int) -> int:
    """Add a match, and return the new count. In a full list, a longer match replaces the shortest."""
    at = count
    if count == MOST_MATCHES:
        at = 0
        for other in range(count):
            if matches[other, LENGTH] <= matches[at, LENGTH]:
                at = other
        if matches[at, LENGTH] >= length:
            return count
    matches[at, FOLLOWER] = follower
    matches[at, LENGTH] = length
    return min(count + 1, MOST_MATCHES)


@hot
def extend_matches(matches: np.ndarray, count: int, token: int) -> int:
    """Keep the matches that go on with `token`, each one longer, and return how many are left."""
    kept = 0
    for at in range(count):
        follower = matches[at, FOLLOWER]
        if word_at(follower) == token and word_at(follower + TOKEN) >= 0:
            matches[kept, FOLLOWER] = follower + TOKEN
            matches[kept, LENGTH] = min(matches[at, LENGTH] + 1, LONGEST_MATCH)
            kept += 1
    return kept


@hot
def find_in_context(tokens: np.ndarray, matches: np.ndarray) -> int:
    """Find earlier occurrences of the end of `tokens`, and return how many are kept."""
    last = len(tokens) - 1
    count = 0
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
