"""The dynamic level: this job's outputs so far, in a ring where the newest overwrite the oldest.

For each of a few lengths, a hash chain links the places that follow the same tokens, newest first. Links go stale as
the ring turns, so each place is compared before it is used.
"""

from typing import NamedTuple

import numpy as np

from ..compiling import hot
from .matches import TOKEN, add_match, address_of, match_length, word_at
from .passages import BORDER, DEPTH, Passages, passage_size, write_passage

_LENGTHS = (4, 2, 1)
_MOST_LINKS = 8
_BYTES_A_TOKEN = TOKEN * (1 + 2 * len(_LENGTHS))


class Dynamic(NamedTuple):
    tokens: np.ndarray
    links: np.ndarray  # [tokens, lengths] the place before, or 0
    heads: np.ndarray  # [hashes, lengths] the newest place
    end: np.ndarray  # [1]


def new_dynamic(most_bytes: float) -> Dynamic:
    """It takes memory only as it fills."""
    size = max(DEPTH + 1, min(int(most_bytes / _BYTES_A_TOKEN), 2**30))
    tokens, links = np.zeros(size, np.int32), np.zeros((size, len(_LENGTHS)), np.int32)
    tokens[: DEPTH + 1] = tokens[-1] = BORDER
    return Dynamic(tokens, links, np.zeros(links.shape, np.int32), np.array([DEPTH]))


def add_passages(dynamic: Dynamic, passages: Passages) -> None:
    _add_passages(dynamic, passages.tokens, passages.starts, passages.leads)


@hot
def _add_passages(dynamic: Dynamic, tokens: np.ndarray, starts: np.ndarray, leads: np.ndarray) -> None:
    for passage in range(len(leads)):
        size = starts[passage + 1] - starts[passage]
        start = _make_room(dynamic, size)
        if start:
            for at in range(size):
                dynamic.tokens[start + at] = tokens[starts[passage] + at]
            _link(dynamic, start + leads[passage], start + size)


@hot
def add_row(dynamic: Dynamic, tokens: np.ndarray, source_start: int, prompt_length: int) -> None:
    size = passage_size(len(tokens), source_start, prompt_length)
    start = _make_room(dynamic, size)
    if start:
        _link(dynamic, start + write_passage(dynamic.tokens[start:], tokens, source_start, prompt_length), start + size)


@hot
def find_in_dynamic(dynamic: Dynamic, pattern: np.ndarray, matches: np.ndarray) -> int:
    count, base = 0, address_of(dynamic.tokens)
    for chain, least in enumerate(_LENGTHS):
        place = dynamic.heads[_head(dynamic, address_of(pattern), TOKEN, least), chain]
        for _ in range(_MOST_LINKS):
            if not place:
                break
            length = match_length(base + place * TOKEN, pattern)
            if length >= least and dynamic.tokens[place] >= 0:
                count = add_match(matches, count, base + place * TOKEN, length)
            place = dynamic.links[place, chain]
        if count:
            break
    return count


@hot
def recent_followers(dynamic: Dynamic, pattern: np.ndarray, followers: np.ndarray) -> int:
    """Fill `followers` with the newest places after `pattern`, and return how many."""
    chain = count = 0
    while _LENGTHS[chain] > len(pattern):
        chain += 1
    base = address_of(dynamic.tokens)
    place = dynamic.heads[_head(dynamic, address_of(pattern), TOKEN, _LENGTHS[chain]), chain]
    for _ in range(len(followers)):
        if not place:
            break
        if match_length(base + place * TOKEN, pattern) == len(pattern) and dynamic.tokens[place] >= 0:
            followers[count] = base + place * TOKEN
            count += 1
        place = dynamic.links[place, chain]
    return count


@hot
def _make_room(dynamic: Dynamic, size: int) -> int:
    """Where a passage goes, or 0 if it is larger than the ring."""
    if DEPTH + size >= len(dynamic.tokens):
        return 0
    start = dynamic.end[0] if dynamic.end[0] + size < len(dynamic.tokens) else DEPTH
    dynamic.end[0], dynamic.tokens[start + size] = start + size, BORDER
    return start


@hot
def _link(dynamic: Dynamic, first: int, end: int) -> None:
    for place in range(first, end):
        for chain, length in enumerate(_LENGTHS):
            head = _head(dynamic, address_of(dynamic.tokens) + (place - 1) * TOKEN, -TOKEN, length)
            dynamic.links[place, chain], dynamic.heads[head, chain] = dynamic.heads[head, chain], place


@hot
def _head(dynamic: Dynamic, newest: int, step: int, length: int) -> int:
    mixed = length
    for at in range(length):
        mixed = (mixed + word_at(newest + at * step)) * 0x2545F4914F6CDD1D
    return (mixed >> 32 & 0xFFFFFFFF) * len(dynamic.heads) >> 32
