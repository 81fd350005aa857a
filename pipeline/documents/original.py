"""The text that minimal edits are made in: what no edit may touch, where its sentences start, and its names."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from functools import cached_property

import regex

from .. import heartbeat
from ..config.sections import Editing
from . import corrections, lexicon
from .edits import Edit, apply_edits
from .markup import Span, protected_spans, structure
from .passage import Passage, Word

_SENTENCE_END = regex.compile(
    r"""(?:[!?:]|(?<!\b\p{Lu}\p{Ll}{1,3}(?=\. \p{Lu})|\b\p{L}|\betc|\bvs)\.)[\p{Pe}\p{Pf}"'*_]*+(?=\s)"""
    r"|(?![.!?])\p{STerm}|\n[^\S\n]*+(?=\n)|\||^[ \t>]*+(?:[-*+]|\d++[.)]|#++)(?=\s)|^#.*+\K",
    regex.MULTILINE,
)
_LONGEST_OPENING = 80  # characters of markup and indentation before a sentence's first word
_MOST_PARSES = 32
_PATTERN_SECONDS = 2.0


class Original:
    """What is protected, and what is a name, is judged on the whole document, however it was split."""

    def __init__(self, text: str, settings: Editing) -> None:
        self.text = text
        self._settings = settings
        self.has_unchecked_pattern = False  # then all of the text is protected

    def is_protected(self, start: int, stop: int) -> bool:
        """An insertion at a protected span's edge doesn't touch it."""
        for spans in self._protected, *self._matches:
            at = bisect_right(spans, start, key=lambda span: span[1])
            if at < len(spans) and spans[at][0] < stop:
                return True
        return False

    def harmless(self, edits: Sequence[Edit]) -> list[Edit]:
        """Without those that change how the text parses, as when a corrected word makes a link of `[word]`."""
        if not edits:
            return []
        before = self._markup_of(self.text, self._protected)
        taken: list[Edit] = []
        waiting = [list(edits)]
        for _ in range(_MOST_PARSES):
            if not waiting:
                break
            tried = waiting.pop()
            edited = apply_edits(self.text, taken + tried)
            if self._markup_of(edited, protected_spans(edited, self._settings.protect)) == before:
                taken += tried
            elif middle := len(tried) // 2:
                waiting += [tried[middle:], tried[:middle]]
        return taken

    def sentence_of(self, word: Word) -> int:
        return bisect_right(self._sentence_starts, word.start) - 1

    def starts_sentence(self, word: Word) -> bool:
        start = self._sentence_starts[self.sentence_of(word)]
        return word.start - start < _LONGEST_OPENING and not any(map(str.isalnum, self.text[start : word.start]))

    def is_ordinary(self, word: str) -> bool:
        """Whether it is known to be a word without its capital too."""
        return word.lower() in lexicon.COMMON or word.lower() in self.word_counts

    def may_be_name(self, piece: Passage, at: int, new: str) -> bool:
        """Whether this word of a piece may be a name, which the spelling `new` would make another one."""
        word = piece[at]
        if not word.text[0].isupper():
            return False
        is_lone_slip = self.word_counts[word.text] == 1 and corrections.is_slip(word.text.lower(), new.lower())
        is_in_heading = self.text.endswith("#", 0, self._sentence_starts[self.sentence_of(word)])
        is_noun = at > 0 and piece[at - 1].text.lower() in lexicon.GERMAN_DETERMINERS
        if self.starts_sentence(word) or is_in_heading or is_noun:  # then any word has a capital
            is_contraction = word.text.replace("'", "") == new.replace("'", "")
            return not (is_lone_slip or is_contraction or self.is_ordinary(word.text) or self.is_ordinary(new))
        return not (is_lone_slip and (new in self.word_counts or new.lower() in self.word_counts))

    @cached_property
    def word_counts(self) -> Counter[str]:
        return Counter(Passage(self.text).texts())

    @cached_property
    def apostrophe(self) -> str:
        return "\u2019" if self.text.count("\u2019") > self.text.count("'") else "'"

    @cached_property
    def _sentence_starts(self) -> list[int]:
        """Headings, list items and table cells count as sentences."""
        return [0, *(end.end() for end in _SENTENCE_END.finditer(self.text))]

    @cached_property
    def _protected(self) -> list[Span]:
        return protected_spans(self.text, self._settings.protect)

    @cached_property
    def _matches(self) -> list[list[Span]]:
        """Of each of the `protect_patterns`."""
        try:
            return [_spans_of(pattern, self.text) for pattern in self._settings.protect_patterns]
        except (TimeoutError, MemoryError, regex.error):
            self.has_unchecked_pattern = True
            return [[(0, len(self.text))]]

    @staticmethod
    def _markup_of(text: str, protected: Sequence[Span]) -> object:
        return structure(text), [text[start:stop] for start, stop in protected]


def _spans_of(pattern: str, text: str) -> list[Span]:
    heartbeat.beat()
    return sorted(match.span() for match in regex.finditer(pattern, text, timeout=_PATTERN_SECONDS) if match[0])
