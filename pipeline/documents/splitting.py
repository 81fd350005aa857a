"""A document as pieces that a model can take, and the text between them."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

from ..config.documents import Block
from .blocks import prose_spans
from .borders import best_border

Fit = Callable[[str], int]  # how many of a text's first characters fit one piece

_FIRST_WINDOW = 256
_NOT_SPACE = re.compile(r"\S")
_BARE_LINE_FEED = re.compile(r"(?<!\r)\n")
_LETTER_OR_DIGIT = re.compile(r"[^\W_]")


@dataclass(frozen=True)
class SplitDocument:
    pieces: tuple[str, ...]  # none starts or ends with white space
    separators: tuple[str, ...]  # around and between the pieces: white space, and all that passes through

    def join(self, rewrites: Sequence[str]) -> str:
        """The document with `rewrites` in its pieces' places. White space at their ends gives way to the source's."""
        pairs = zip(rewrites, self.separators[1:], strict=True)
        joined = self.separators[0] + "".join(rewrite.strip() + separator for rewrite, separator in pairs)
        # A model ends lines its own way, which would leave a Windows document with both kinds.
        source = (*self.pieces, *self.separators)
        is_windows = any("\r\n" in text for text in source) and not any(map(_BARE_LINE_FEED.search, source))
        return _BARE_LINE_FEED.sub("\r\n", joined) if is_windows else joined


def split(text: str, fit: Fit, pass_through: Collection[Block] = ()) -> SplitDocument:
    pieces, separators, done = [], [], 0
    for prose in prose_spans(text, pass_through):
        for start, stop in _piece_spans(text, *prose, fit):
            if _LETTER_OR_DIGIT.search(text, start, stop):  # a rule or a lone bracket has nothing to rewrite
                separators.append(text[done:start])
                pieces.append(text[start:stop])
                done = stop
    return SplitDocument(tuple(pieces), (*separators, text[done:]))


def _piece_spans(text: str, start: int, stop: int, fit: Fit) -> Iterator[tuple[int, int]]:
    """Only a window a little longer than a piece is ever measured, so the time is linear."""
    stop, window = _trimmed(text, start, stop), _FIRST_WINDOW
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
            end = _trimmed(text, start, best_border(text, start, max(limit, start + 1)))
            limit = start + fit(text[start:end])
        yield start, end
        start = end


def _trimmed(text: str, start: int, stop: int) -> int:
    return start + len(text[start:stop].rstrip())
