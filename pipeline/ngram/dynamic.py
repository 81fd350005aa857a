"""The dynamic level: this job's outputs so far, in a ring buffer where the newest overwrite the oldest.

For each of a few n-gram lengths, a hash chain links the positions that follow the same tokens, newest first. Links go
stale when the buffer wraps around, so the tokens at each position are compared before it is used.
"""

from typing import NamedTuple

import numpy as np

from ..compiling import hot
from .matches import TOKEN, add_match, address_of, match_length, word_at
from .passages import BORDER, DEPTH, Passages, passage_size, write_passage

_LENGTHS = (4, 2, 1)  # of the n-grams that have hash chains
_MOST_LINKS = 8  # that a lookup follows in one chain
_BYTES_PER_TOKEN = TOKEN * (1 + 2 * len(_LENGTHS))


class Dynamic(NamedTuple):
    """The ring buffer and its hash chains, as a tuple of arrays that compiled code can take."""

    tokens: np.ndarray
    links: np.ndarray  # [tokens, lengths] the previous position in each chain, or 0
    heads: np.ndarray  # [hashes, lengths] the newest position
    end: np.ndarray  # [1] where the next passage goes


def new_dynamic(most_bytes: float) -> Dynamic:
    """An empty level. It takes memory only as it fills."""
    size = max(DEPTH + 1, min(int(most_bytes / _BYTES_PER_TOKEN), 2**30))
    tokens = np.zeros(size, np.int32)
    links = np.zeros((size, len(_LENGTHS)), np.int32)
    tokens[: DEPTH + 1] = tokens[-1] = BORDER
    return Dynamic(tokens, links, np.zeros(links.shape, np.int32), np.array([DEPTH]))


def add_passages(dynamic: Dynamic, passages: Passages) -> None:
    _add_passages(dynamic, passages.tokens, passages.starts, passages.leads)


@hot
def _add_passages(dynamic: Dynamic, tokens: np.ndarray, starts: np.ndarray, leads: np.ndarray) -> None:
    for passage in range(len(leads)):
        size = starts[passage + 1] - starts[passage]
        start = _allocate(dynamic, size)
        if start:
            for at in range(size):
                dynamic.tokens[start + at] = tokens[starts[passage] + at]
            _link(dynamic, start + leads[passage], start + size)


@hot
def add_row(dynamic: Dynamic, tokens: np.ndarray, source_start: int, prompt_length: int) -> None:
    """Add the output of a row that has just finished. `tokens` holds its prompt and output."""
    size = passage_size(len(tokens), source_start, prompt_length)
    start = _allocate(dynamic, size)
    if start:
        lead = write_passage(dynamic.tokens[start:], tokens, source_start, prompt_length)
        _link(dynamic, start + lead, start + size)


@hot
def find_in_dynamic(dynamic: Dynamic, pattern: np.ndarray, matches: np.ndarray) -> int:
    """Fill `matches` from the chain of the longest n-gram that has any, and return their count."""
    count = 0
    base = address_of(dynamic.tokens)
    for chain, least in enumerate(_LENGTHS):
        position = dynamic.heads[_bucket(dynamic, address_of(pattern), TOKEN, least), chain]
        for _ in range(_MOST_LINKS):
            if not position:
                break
            length = match_length(base + position * TOKEN, pattern)
            if length >= least and dynamic.tokens[position] >= 0:
                count = add_match(matches, count, base + position * TOKEN, length)
            position = dynamic.links[position, chain]
        if count:
            break
    return count


@hot
def recent_followers(dynamic: Dynamic, pattern: np.ndarray, followers: np.ndarray) -> int:
    """Fill `followers` with the addresses of the newest tokens that follow `pattern`, and return their count."""
    chain = count = 0
    while _LENGTHS[chain] > len(pattern):
        chain += 1
    base = address_of(dynamic.tokens)
    position = dynamic.heads[_bucket(dynamic, address_of(pattern), TOKEN, _LENGTHS[chain]), chain]
    for _ in range(len(followers)):
        if not position:
            break
        if match_length(base + position * TOKEN, pattern) == len(pattern) and dynamic.tokens[position] >= 0:
            followers[count] = base + position * TOKEN
            count += 1
        position = dynamic.links[position, chain]
    return count


@hot
def _allocate(dynamic: Dynamic, size: int) -> int:
    """Where a passage of `size` tokens goes, or 0 if it is larger than the buffer."""
    if DEPTH + size >= len(dynamic.tokens):
        return 0
    start = dynamic.end[0] if dynamic.end[0] + size < len(dynamic.tokens) else DEPTH
    dynamic.end[0] = start + size
    dynamic.tokens[start + size] = BORDER
    return start


@hot
def _link(dynamic: Dynamic, first: int, end: int) -> None:
    for position in range(first, end):
        for chain, length in enumerate(_LENGTHS):
            bucket = _bucket(dynamic, address_of(dynamic.tokens) + (position - 1) * TOKEN, -TOKEN, length)
            dynamic.links[position, chain] = dynamic.heads[bucket, chain]
            dynamic.heads[bucket, chain] = position


@hot
def _bucket(dynamic: Dynamic, newest: int, step: int, length: int) -> int:
    """The hash bucket of `length` tokens, read from the address `newest` onwards, `step` bytes apart."""
    mixed = length
    for at in range(length):
        mixed = (mixed + word_at(newest + at * step)) * 0x2545F4914F6CDD1D
    return (mixed >> 32 & 0xFFFFFFFF) * len(dynamic.heads) >> 32
