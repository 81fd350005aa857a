"""Compares a piece with the reply to it, and takes a change only where the reply follows the piece."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise

import regex

from .. import heartbeat
from ..config.sections import Editing
from .alignment import matches
from .changes import Change, ChangeFinder
from .edits import Edit
from .markup import Span
from .original import Original
from .passage import Passage

_KEPT_SHARE = 0.6  # of a sentence's words, for the reply to count as a copy of it
_KEPT_AROUND = 8  # or so many equal words next to the edit
_NEAR = 2  # words; grammar so near to a change that is left out may depend on it
_BREAK = regex.compile(r"[\n:|\p{STerm}]")


class Comparison:
    def __init__(self, original: Original, piece: Span, reply: str, settings: Editing, *, is_cut: bool) -> None:
        self._original = original
        self._old = old = Passage(original.text, *piece)
        self._new = new = Passage(reply)
        # A reply that breaks off may do so within a word.
        if (is_cut or old.before(len(old)).strip()) and new.words and not new.before(len(new)):
            new.words.pop()
        self._runs = matches(old.texts(), new.texts())
        self._finder = ChangeFinder(original, old, new, settings)

    @property
    def reaches_end(self) -> bool:
        """Whether the reply has copied the piece's last words, whatever follows them."""
        ending = min(_NEAR, len(self._old))
        return any(run.size >= ending and run.old + run.size == len(self._old) for run in self._runs)

    def edits(self) -> list[Edit]:
        """In order. Pass a document's edits through `Original.harmless`."""
        changes = list(self._changes())
        left_out = [change for change, _ in changes if not change.edit]
        copied = self._copied_sentences(left_out)
        unsettled = {at for change in left_out for at in self._words_near(change)}
        return sorted(
            change.edit
            for change, equal_words in changes
            if change.edit
            and not self._original.is_protected(change.edit.start, change.edit.end)
            and (equal_words >= _KEPT_AROUND or self._sentence_of(change.old.start) in copied)
            and (change.is_spelling or change.old.start not in unsettled)
        )

    def _changes(self) -> Iterator[tuple[Change, int]]:
        """Each with the number of equal words on its two sides."""
        for before, after in pairwise(self._runs):
            heartbeat.beat()
            old, new = range(before.old + before.size, after.old), range(before.new + before.size, after.new)
            yield from ((change, before.size + after.size) for change in self._finder.between_runs(old, new))
        for run in self._runs:
            yield from ((change, run.size) for change in self._finder.within_run(run))

    def _copied_sentences(self, left_out: Sequence[Change]) -> set[int]:
        """In any other sentence, a likeness between two words is chance."""
        is_prose = [not self._original.is_protected(word.start, word.stop) for word in self._old.words]
        words = Counter(self._sentence_of(at) for at in range(len(self._old)) if is_prose[at])
        lost = Counter(self._sentence_of(at) for change in left_out for at in change.old if is_prose[at])
        return {sentence for sentence, count in words.items() if count - lost[sentence] >= _KEPT_SHARE * count}

    def _words_near(self, change: Change) -> Iterator[int]:
        """Those of the same sentence. A preamble, or a whole sentence that is dropped or added, has none."""
        old, new = change.old, change.new
        if not self._is_border(old.start) or (new and not _BREAK.search(self._new.before(new.start))):
            yield from range(old.start - _NEAR, old.start + (not self._is_border(old.start)))
        if not self._is_border(old.stop) or (new and not _BREAK.search(self._new.before(new.stop))):
            yield from range(old.stop, old.stop + _NEAR + 1)

    def _is_border(self, at: int) -> bool:
        """Whether a sentence of the piece starts or ends before this word."""
        return at in (0, len(self._old)) or self._sentence_of(at - 1) != self._sentence_of(at)

    def _sentence_of(self, at: int) -> int:
        return self._original.sentence_of(self._old[min(at, len(self._old) - 1)])
