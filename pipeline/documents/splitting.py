"""Splits a document into pieces that fit a model's context, and joins their rewrites again."""

import re
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise, takewhile

import numpy as np
import regex

from .. import heartbeat
from ..config.sections import Block
from .fences import prose_spans
from .headings import mended
from .markdown import LETTER_OR_DIGIT, Prose, prose_of
from .plain import indents_prose

Fit = Callable[[str], int]  # how many of a text's first characters fit one piece

_FIRST_WINDOW = 256
_LOOKAHEAD = 200  # characters past the limit, which tell what kind of line comes next

_LINE_END = r"\S(?=[^\S\n]*+\n)"
_PARAGRAPH_END = r"\S(?=[^\S\n]*+\n[^\S\n]*+\n|[^\S\f\u2029]*+[\f\u2029])"
_NOT_A_HEADING = r"(?<!^#.*|\S\r?\n(?:=++|-++))"
_AFTER_ROW = r"(?<=\|.*)"  # of a table
_BEFORE_ROW = r"(?=\s*+[^\n|]*+\|)"
_CLOSERS = r"""[\p{Pe}\p{Pf}"'*_]*+"""
_ABBREVIATION = r"(?<!(?:\b(?:\p{L}|Mrs?|Ms|Dr|Prof|St|No|Art|Sec|Fig|vs|cf)|^\s?\d{1,3})\.)"

# Where a piece may end, from the best kind to the worst. A match ends where the piece does.
_BOUNDARIES = [
    regex.compile(pattern, regex.MULTILINE)
    for pattern in (
        # A paragraph, but a heading stays with what follows, and indented text with what it belongs to.
        rf"{_PARAGRAPH_END}{_NOT_A_HEADING}(?=\s*+(?<![ \t]))",
        _PARAGRAPH_END,
        rf"{_LINE_END}(?:{_AFTER_ROW}(?!{_BEFORE_ROW})|(?!{_AFTER_ROW}){_BEFORE_ROW})",  # a table's edge
        rf"{_LINE_END}(?:{_AFTER_ROW}|(?=\s*+(?:[-*+•]|#++|\d++[.)])\s))",  # a row, a list item or a heading
        # A sentence. Scripts with full stops of their own need no space after them.
        rf"[.!?…]{_ABBREVIATION}{_CLOSERS}(?=\s++\P{{Ll}})|(?![.!?])\p{{STerm}}{_CLOSERS}(?!\p{{STerm}})",
        _LINE_END,
        rf"[.!?]{_ABBREVIATION}{_CLOSERS}(?=[\s\p{{Han}}\p{{Hiragana}}\p{{Katakana}}])",  # a sentence, carelessly typed
        r"[,;:](?=\s)|[\u3001\uff0c\uff1b\uff1a\u060c\u061b]",  # a clause
        r"\S(?=[^\S\xa0\u202f]|\u200b)",  # a word
        r"\X",  # a character with its accents
    )
]
_DOWN_TO_SENTENCES = _BOUNDARIES[1:7]
_INDENTED_PARAGRAPH = regex.compile(_PARAGRAPH_END + _NOT_A_HEADING, regex.MULTILINE)
_SPACE = regex.compile(r"\s*")
_NOT_SPACE = re.compile(r"\S")
_BARE_LINE_FEED = re.compile(r"(?<!\r)\n")


@dataclass(frozen=True)
class SplitDocument:
    pieces: tuple[str, ...]  # none starts or ends with white space
    separators: tuple[str, ...]  # around and between the pieces: white space, and all that passes through
    is_markdown: bool = False

    def mended(self, piece: str, rewrite: str) -> str | None:
        """A piece's rewrite with the headings that it dropped, or None if the piece is better left as it was."""
        if not self.is_markdown:
            return rewrite
        is_whole = len(self.pieces) == 1 and not any(map(str.strip, self.separators))
        return mended(piece, rewrite.strip(), lacks_context=not is_whole)

    def join(self, rewrites: Sequence[str]) -> str:
        """The document with `rewrites` in its pieces' places. White space around each comes from the source."""
        pairs = zip(rewrites, self.separators[1:], strict=True)
        joined = self.separators[0] + "".join(rewrite.strip() + separator for rewrite, separator in pairs)
        # A model ends lines its own way, which would leave a Windows document with both kinds.
        source = (*self.pieces, *self.separators)
        is_windows = any("\r\n" in text for text in source) and not any(map(_BARE_LINE_FEED.search, source))
        return _BARE_LINE_FEED.sub("\r\n", joined) if is_windows else joined


def split(
    text: str, fit: Fit, pass_through: Collection[Block] = (), *, markdown: bool = True, by: str = "size"
) -> SplitDocument:
    """Blocks of the kinds in `pass_through` go into the separators, so the model never sees them."""
    prose = prose_of(text, pass_through) if markdown else Prose(list(prose_spans(text, pass_through)), text)
    if by == "paragraph":
        candidates = _paragraph_spans(text, prose.spans, fit)
    else:
        candidates = (span for stretch in prose.spans for span in _piece_spans(text, *stretch, fit))
    # A rule, a lone bracket or a tag has nothing to rewrite.
    spans = [span for span in candidates if LETTER_OR_DIGIT.search(prose.words, *span)]
    edges = [0, *chain.from_iterable(spans), len(text)]
    parts = [text[start:stop] for start, stop in pairwise(edges)]
    return SplitDocument(pieces=tuple(parts[1::2]), separators=tuple(parts[::2]), is_markdown=prose.is_markdown)


def _paragraph_spans(text: str, stretches: Sequence[tuple[int, int]], fit: Fit) -> Iterator[tuple[int, int]]:
    """A piece for each paragraph. No border depends on where an earlier one fell, so an edit stays local."""
    border = _INDENTED_PARAGRAPH if indents_prose(text) else _BOUNDARIES[0]
    for start, stop in stretches:
        ends = [match.end() for match in border.finditer(text, start, stop)]
        for paragraph in pairwise([start, *ends, stop]):
            yield from _spans_by_content(text, *paragraph, fit, _DOWN_TO_SENTENCES)


def _spans_by_content(
    text: str, start: int, stop: int, fit: Fit, boundaries: Sequence[regex.Pattern[str]]
) -> Iterator[tuple[int, int]]:
    """Until it fits, a text is cut at that boundary of the best kind whose sentence or line has the lowest hash."""
    if not boundaries or _fits(text, start, stop, fit):
        yield from _piece_spans(text, start, stop, fit)
        return
    edges = [start, *(match.end() for match in boundaries[0].finditer(text, start, stop) if match.end() < stop), stop]
    hashes = np.array([zlib.crc32(text[before:edge].strip().encode()) for before, edge in pairwise([start, *edges])])
    waiting = [(0, len(edges) - 1)]
    while waiting:
        first, last = waiting.pop()
        if last == first + 1 or _fits(text, edges[first], edges[last], fit):
            yield from _spans_by_content(text, edges[first], edges[last], fit, boundaries[1:])
        else:
            inner = hashes[first + 1 : last]
            lowest = np.flatnonzero(inner == inner.min())  # several, where the text repeats itself
            cut = first + 1 + int(lowest[len(lowest) // 2])
            waiting += [(cut, last), (first, cut)]


def _fits(text: str, start: int, stop: int, fit: Fit) -> bool:
    """Whether `_piece_spans` makes at most one piece of it."""
    first = next(_piece_spans(text, start, stop, fit), None)
    return first is None or not _NOT_SPACE.search(text, first[1], stop)


def _piece_spans(text: str, start: int, stop: int, fit: Fit) -> Iterator[tuple[int, int]]:
    """Only a window a little longer than a piece is ever measured, so the time is linear."""
    stop = _trimmed_end(text, start, stop)
    window = _FIRST_WINDOW
    while first := _NOT_SPACE.search(text, start, stop):
        start = first.start()
        while True:
            end = min(stop, start + window)
            limit = start + fit(text[start:end])
            if limit < end or end == stop:
                break
            window *= 2
        window = max(16, (limit - start) * 5 // 4)
        # A text's start may take more tokens alone than it did within the text, so each cut is measured again.
        while limit < end and end > start + 1:
            end = _trimmed_end(text, start, _best_boundary(text, start, max(limit, start + 1)))
            limit = start + fit(text[start:end])
        heartbeat.beat()
        yield start, end
        start = end


def _best_boundary(text: str, start: int, limit: int) -> int:
    """The last boundary of the best kind after `start`, and at most at `limit`."""
    spaces = _SPACE.match(text, limit)
    window = text[start : (spaces.end() if spaces else limit) + _LOOKAHEAD]
    for boundary in _BOUNDARIES:
        ends = (start + match.end() for match in boundary.finditer(window))
        if last := max(takewhile(lambda end: end <= limit, ends), default=0):
            return last
    return limit


def _trimmed_end(text: str, start: int, stop: int) -> int:
    return start + len(text[start:stop].rstrip())
