"""Where two lists of words differ."""

from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

from rapidfuzz.distance import Indel

from .. import heartbeat

_WINDOW = 8192  # words of each side that are compared at once
_ANCHOR = 8  # so many equal words in a row are no coincidence
_MOST_PAIRS = 40_000  # of words that difflib is given, since its time grows faster than their number


class Match(NamedTuple):
    """So many words are equal from these places on."""

    old: int
    new: int
    size: int


def matches(old: Sequence[str], new: Sequence[str]) -> list[Match]:
    """The runs of equal words, in order. The first and the last mark the two ends, and may be empty.

    A longest common subsequence is fast, but it picks single words out of an invented sentence. So only its long runs
    are trusted, and between them difflib takes the longest run first.
    """
    runs = [Match(0, 0, 0)]

    def add(match: Match) -> None:
        last = runs[-1]
        if (last.old + last.size, last.new + last.size) == (match.old, match.new):
            runs[-1] = last._replace(size=last.size + match.size)
        else:
            runs.append(match)

    for anchor in (*_anchors(old, new), Match(len(old), len(new), 0)):
        old_start, new_start = runs[-1].old + runs[-1].size, runs[-1].new + runs[-1].size
        for match in _short_runs(old[old_start : anchor.old], new[new_start : anchor.new]):
            add(Match(old_start + match.old, new_start + match.new, match.size))
        add(anchor)
    return runs


def _anchors(old: Sequence[str], new: Sequence[str]) -> Iterator[Match]:
    """The long runs. A window moves along both sides, so the time is linear."""
    old_at = new_at = 0
    while old_at < len(old) and new_at < len(new):
        runs = _common_subsequence(old[old_at : old_at + _WINDOW], new[new_at : new_at + _WINDOW])
        found = [Match(old_at + run.old, new_at + run.new, run.size) for run in runs if run.size >= _ANCHOR]
        if max(len(old) - old_at, len(new) - new_at) <= _WINDOW:
            yield from found
            return
        # A window's end cuts the two sides at different words, so its second half is compared again.
        found = [run for run in found if run.old < old_at + _WINDOW // 2] or found[:1]
        yield from found
        last = found[-1] if found else Match(old_at, new_at, _WINDOW // 2)
        old_at, new_at = last.old + last.size, last.new + last.size


def _short_runs(old: Sequence[str], new: Sequence[str]) -> list[Match]:
    if len(old) * len(new) <= _MOST_PAIRS:
        blocks = SequenceMatcher(None, old, new, autojunk=False).get_matching_blocks()
        return [Match(*block) for block in blocks if block.size]
    return _common_subsequence(old[:_WINDOW], new[:_WINDOW])


def _common_subsequence(old: Sequence[str], new: Sequence[str]) -> list[Match]:
    heartbeat.beat()
    return [Match(run.a, run.b, run.size) for run in Indel.editops(old, new).as_matching_blocks() if run.size]
