"""Which words and paragraphs of a rewrite stand for which of its source."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...documents.alignment import matches
from ...documents.passage import Passage

# Blank lines, the line break before a list item, or the one after a line that is too long to have been wrapped.
_PARAGRAPH_BREAK = re.compile(r"\n(?:(?:[ \t]*\n)+|(?=[ \t]*(?:[-*+]|\d+[.)]) )|(?<=[^\n]{160}\n))")
_SHARED_WORDS = 1 / 3  # of the shorter of two paragraphs, for them to correspond


class Block(NamedTuple):
    """Items of two sequences that stand in the same place. One side may be empty."""

    old: range
    new: range
    is_match: bool


class Pair(NamedTuple):
    line: int  # of the source, from 1
    source: str
    rewrite: str


def align(old: Sequence[str], new: Sequence[str]) -> Iterator[Block]:
    """Both sequences whole, as runs that are equal and the stretches between them."""
    runs = [run for run in matches(old, new) if run.size]
    equal = [Block(range(run.old, run.old + run.size), range(run.new, run.new + run.size), True) for run in runs]
    return _with_stretches_between(equal, range(len(old)), range(len(new)))


def pair_paragraphs(source: str, rewrite: str) -> Iterator[Pair]:
    """Each paragraph beside its rewrite. Paragraphs that were joined or split share a pair."""
    old, new = _Paragraphs(source), _Paragraphs(rewrite)
    line, counted_to = 1, 0
    for left, right in _corresponding(old.texts, new.texts):
        line += source.count("\n", counted_to, old.starts[left.start])
        counted_to = old.starts[left.start]
        yield Pair(line, old.text(left), new.text(right))


class _Paragraphs:
    def __init__(self, text: str) -> None:
        self._text = text
        breaks = [match.span() for match in _PARAGRAPH_BREAK.finditer(text)]
        starts = [len(text) - len(text.lstrip("\n")), *(end for _, end in breaks)]
        ends = [*(start for start, _ in breaks), len(text.rstrip("\n"))]
        bounds = [(start, end) for start, end in zip(starts, ends, strict=True) if start < end]
        self.texts = [text[start:end] for start, end in bounds]
        self.starts = [*(start for start, _ in bounds), len(text)]

    def text(self, some: range) -> str:
        if not some:
            return ""
        return self._text[self.starts[some[0]] : self.starts[some[-1]]] + self.texts[some[-1]]


def _corresponding(old: list[str], new: list[str]) -> Iterator[tuple[range, range]]:
    """Equal paragraphs are paired first, then similar ones, and the rest by their order."""
    for block in align(old, new):
        if block.is_match:
            yield from _one_to_one(block)
            continue
        for part in _similar(old, new, block):
            if part.is_match:
                yield part.old, part.new
            else:
                yield from _in_order(old, new, part)


def _similar(old: list[str], new: list[str], stretch: Block) -> Iterator[Block]:
    """The stretch as groups of paragraphs that share many words, and what lies between them."""
    old_words, old_places = _words(old, stretch.old)
    new_words, new_places = _words(new, stretch.new)
    shared = Counter(
        (old_places[left], new_places[right])
        for run in align(old_words, new_words)
        if run.is_match
        for left, right in zip(run.old, run.new, strict=True)
    )
    old_sizes, new_sizes = Counter(old_places), Counter(new_places)
    groups: list[Block] = []
    for (left, right), count in shared.items():  # in the order of both texts
        if count < _SHARED_WORDS * min(old_sizes[left], new_sizes[right]):
            continue
        group = Block(range(left, left + 1), range(right, right + 1), True)
        if groups and (left in groups[-1].old or right in groups[-1].new):
            last = groups.pop()
            group = Block(range(last.old.start, left + 1), range(last.new.start, right + 1), True)
        groups.append(group)
    return _with_stretches_between(groups, stretch.old, stretch.new)


def _words(paragraphs: list[str], some: range) -> tuple[list[str], list[int]]:
    """Their words, and each word's paragraph."""
    words: list[str] = []
    places: list[int] = []
    for place in some:
        words += Passage(paragraphs[place].lower()).texts()
        places += [place] * (len(words) - len(places))
    return words, places


def _in_order(old: list[str], new: list[str], block: Block) -> Iterator[tuple[range, range]]:
    """Paragraphs one to one. Those left over come first or last, whichever gives pairs of closer lengths."""
    count = min(len(block.old), len(block.new))

    def pairs_from(left: int, right: int) -> Block:
        return Block(range(left, left + count), range(right, right + count), True)

    def misfit(pairs: Block) -> int:
        return sum(abs(len(old[left]) - len(new[right])) for left, right in zip(pairs.old, pairs.new, strict=True))

    first = pairs_from(block.old.start, block.new.start)
    last = pairs_from(block.old.stop - count, block.new.stop - count)
    for part in _with_stretches_between([min(first, last, key=misfit)], block.old, block.new):
        yield from _one_to_one(part) if part.is_match else [(part.old, part.new)]


def _one_to_one(block: Block) -> Iterator[tuple[range, range]]:
    for left, right in zip(block.old, block.new, strict=True):
        yield range(left, left + 1), range(right, right + 1)


def _with_stretches_between(matched: list[Block], old: range, new: range) -> Iterator[Block]:
    left, right = old.start, new.start
    for match in matched:
        if (left, right) != (match.old.start, match.new.start):
            yield Block(range(left, match.old.start), range(right, match.new.start), False)
        yield match
        left, right = match.old.stop, match.new.stop
    if (left, right) != (old.stop, new.stop):
        yield Block(range(left, old.stop), range(right, new.stop), False)
