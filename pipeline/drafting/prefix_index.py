"""For prefix caching: finds the page of the KV cache that holds given tokens after a given page.

It is a hash table with an entry for each start of a page's tokens, so a prompt that parts from another in mid-page
still finds what they share. A lookup compares the tokens themselves, so a collision of hashes can't change any text.
"""

from typing import NamedTuple

import numpy as np

from ..compiling import hot
from ..model.step import PAGE

NO_PAGE = -1
_NONE = -1
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class PrefixIndex(NamedTuple):
    """The entry `page * PAGE + at` stands for that page's tokens up to and including the one at `at`."""

    tokens: np.ndarray  # [pages, PAGE]
    serials: np.ndarray  # [pages] changes with a page's content, so that pages which followed the old one aren't found
    parents: np.ndarray  # [pages] the serial of the page before it
    heads: np.ndarray  # [buckets] the first entry of each
    links: np.ndarray  # [entries] the next in the same bucket
    buckets: np.ndarray  # [entries] where each is, if it is in the table


def new_prefix_index(pages: int) -> PrefixIndex:
    entries = pages * PAGE
    return PrefixIndex(
        tokens=np.zeros((pages, PAGE), np.int32),
        serials=np.arange(pages, dtype=np.int64),
        parents=np.zeros(pages, np.int64),
        heads=np.full(1 << entries.bit_length(), _NONE, np.int32),
        links=np.zeros(entries, np.int32),
        buckets=np.full(entries, _NONE, np.int32),
    )


@hot
def find_page(index: PrefixIndex, previous: int, tokens: np.ndarray) -> int:
    """A page that follows the page `previous` and starts with `tokens`, or NO_PAGE."""
    parent = _serial(index, previous)
    state = np.uint64(parent) * _MULTIPLIER
    for token in tokens:
        state = _mix(state, token)
    entry = index.heads[_bucket(index, state)]
    while entry != _NONE:
        page = entry // PAGE
        if entry % PAGE == len(tokens) - 1 and index.parents[page] == parent:
            same = 0
            while same < len(tokens) and index.tokens[page, same] == tokens[same]:
                same += 1
            if same == len(tokens):
                return page
        entry = index.links[entry]
    return NO_PAGE


@hot
def add_page(index: PrefixIndex, page: int, previous: int, tokens: np.ndarray, shortest: int) -> None:
    """Let `page` be found by each start of its `tokens` that is at least `shortest` long."""
    index.serials[page] += len(index.serials)
    index.parents[page] = _serial(index, previous)
    state = np.uint64(index.parents[page]) * _MULTIPLIER
    for at in range(len(tokens)):
        index.tokens[page, at] = tokens[at]
        state = _mix(state, tokens[at])
        if at + 1 >= shortest:
            entry = page * PAGE + at
            bucket = index.buckets[entry] = _bucket(index, state)
            index.links[entry] = index.heads[bucket]
            index.heads[bucket] = entry


@hot
def remove_page(index: PrefixIndex, page: int) -> None:
    for entry in range(page * PAGE, (page + 1) * PAGE):
        bucket = index.buckets[entry]
        if bucket == _NONE:
            continue
        index.buckets[entry] = _NONE
        before = index.heads[bucket]
        if before == entry:
            index.heads[bucket] = index.links[entry]
        else:
            while index.links[before] != entry:
                before = index.links[before]
            index.links[before] = index.links[entry]


@hot
def _serial(index: PrefixIndex, page: int) -> int:
    return _NONE if page == NO_PAGE else index.serials[page]


@hot
def _mix(state: np.uint64, token: int) -> np.uint64:
    return (state + np.uint64(token) + np.uint64(1)) * _MULTIPLIER


@hot
def _bucket(index: PrefixIndex, state: np.uint64) -> int:
    return int(np.int64(state >> np.uint64(32))) & (len(index.heads) - 1)
