"""Compares a piece with the reply to it, and finds the small corrections that minimal edits take.

Only words are compared, so whatever else a reply does to white space or markup has no way into the output.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import regex

from .. import heartbeat
from ..config.sections import Editing
from . import corrections, lexicon
from .alignment import LETTER, UNSPACED, Match, Word, matches, words_of
from .corrections import Kind
from .edits import Edit
from .markup import Span
from .original import Original

_LETTERS = regex.compile(r"\p{L}[\p{Ll}\p{Lo}\p{Lm}\p{M}'\u200c\u200d]*+")  # no digit, and no capital inside
# What makes a word part of a path, an address, an option or a name in code.
_CODE_BEFORE = regex.compile(rf"(?<=[\\/@$%#=&<^+]|{LETTER}[.:_]++|(?<!\S)[-.]++|\d-)", regex.V1)
_CODE_AFTER = regex.compile(rf"[\\/@=(]|[.:_]++{LETTER}|-\d", regex.V1)
_WITHIN_A_WORD = regex.compile(rf"(?<={LETTER}['\u2019]?)(?=['\u2019]?{LETTER})", regex.V1)
_SPACES = regex.compile(r"[ \t]++")
_JOINT = regex.compile(rf" |-|(?<={UNSPACED})|(?={UNSPACED})", regex.V1)  # between the words of one edit
_DOUBLED_SIGN = regex.compile(r"([,;.])\1(\s++)")

_SHAPES = ((1, 1), (1, 2), (2, 1), (1, 3), (3, 1), (2, 2))  # how many old words may become how many new ones
_KEPT_SHARE = 0.6  # of a sentence's words, for the reply to count as a copy of it
_KEPT_AROUND = 8  # or so many equal words next to the edit
_NEAR = 2  # words; grammar so near to a change that is left out may depend on it
_LONGEST_UNIT = 3  # letters, as in "5 kg"


class _Change(NamedTuple):
    """Some words of the piece, and those that the reply has in their place."""

    old: range
    new: range
    kind: Kind | None = None  # None if it is left out
    edit: Edit | None = None


class Comparison:
    """One piece of a document, and the reply to it."""

    def __init__(self, document: Original, piece: Span, reply: str, settings: Editing, *, is_cut: bool) -> None:
        start, stop = piece
        self._document = document
        self._text = document.text
        self._reply = reply
        self._most = settings.max_edit_words
        self._rewords = settings.rewords
        self._old = words_of(document.text, start, stop)
        self._new = words_of(reply)
        # A reply that breaks off may do so within a word.
        ends_early = is_cut or not self._old or bool(self._text[self._old[-1].stop : stop].strip())
        if ends_early and self._new and self._new[-1].stop == len(reply):
            self._new.pop()
        self._runs = matches([word.text for word in self._old], [word.text for word in self._new])

    @property
    def reaches_end(self) -> bool:
        """Whether the reply has copied the piece's last words, whatever follows them."""
        ending = min(_NEAR, len(self._old))
        return any(run.size >= ending and run.old + run.size == len(self._old) for run in self._runs)

    def edits(self) -> list[Edit]:
        """In order. Pass a document's edits through `Original.harmless`."""
        runs = self._runs
        changes = []
        support = []  # for each change, the equal words on its two sides
        for before, after in pairwise(runs):
            heartbeat.beat()
            old, new = range(before.old + before.size, after.old), range(before.new + before.size, after.new)
            found = self._changes_in(old, new)
            changes += found
            support += [before.size + after.size] * len(found)
        signs = [change for run in runs for change in self._punctuation(run)]
        left_out = [change for change in changes if not change.edit]
        copied = self._copied_sentences(left_out)
        unsettled = {at for change in left_out for at in self._words_near(change)}
        return sorted(
            change.edit
            for change, equal in zip(changes + signs, support + [0] * len(signs), strict=True)
            if change.edit
            and not self._document.is_protected(change.edit.start, change.edit.end)
            and (equal >= _KEPT_AROUND or self._sentence_of(change.old.start) in copied)
            and (change.kind == "spelling" or change.old.start not in unsettled)
        )

    # Whether the reply follows the source where it makes a change

    def _sentence_of(self, at: int) -> int:
        return self._document.sentence_at(self._old[min(at, len(self._old) - 1)].start)

    def _copied_sentences(self, left_out: Sequence[_Change]) -> set[int]:
        """In any other sentence, a likeness between two words is chance."""
        is_prose = [not self._document.is_protected(word.start, word.stop) for word in self._old]
        words = Counter(self._sentence_of(at) for at in range(len(self._old)) if is_prose[at])
        lost = Counter(self._sentence_of(at) for change in left_out for at in change.old if is_prose[at])
        return {sentence for sentence, count in words.items() if count - lost[sentence] >= _KEPT_SHARE * count}

    def _words_near(self, change: _Change) -> Iterator[int]:
        """Those of the same sentence. A preamble, or a whole sentence that is dropped or added, has none."""
        start, stop = change.old.start, change.old.stop
        if start < len(self._old) and not self._document.starts_sentence(self._old[start]):
            yield from range(start - _NEAR, start + 1)
        is_first_changed = bool(change.old) and self._sentence_of(stop - 1) == self._sentence_of(stop)
        if stop < len(self._old) and (is_first_changed or not self._document.starts_sentence(self._old[stop])):
            yield from range(stop, stop + _NEAR + 1)

    # What the reply has changed between two runs of equal words

    def _changes_in(self, old: range, new: range) -> list[_Change]:
        whole = _Change(old, new)
        is_small = max(len(old), len(new)) <= self._most
        found = []
        for from_end in False, True:
            while change := self._correction_at_edge(old, new, from_end=from_end):
                found.append(change)
                old = old[: -len(change.old)] if from_end else old[len(change.old) :]
                new = new[: -len(change.new)] if from_end else new[len(change.new) :]
        if not old and not new:
            return found if is_small else [whole]
        if is_small and (rest := self._added_or_removed(old, new)):
            return [*found, rest]
        if is_small and self._rewords and (reworded := self._reworded(whole.old, whole.new)):
            return [reworded]
        # A typo may border on a preamble or on a dropped sentence, but any other large change is left out whole.
        if (is_small or not old or not new) and sum(len(change.old) for change in found) <= self._most:
            return [*found, _Change(old, new)]
        return [whole]

    def _correction_at_edge(self, old: range, new: range, *, from_end: bool) -> _Change | None:
        fitting = [(a, b) for a, b in _SHAPES if a <= len(old) and b <= len(new) and max(a, b) <= self._most]
        # "alot" is like "lot" too, so words that are only split or joined come first.
        for old_size, new_size in reversed(fitting):
            own = (old[-old_size:], new[-new_size:]) if from_end else (old[:old_size], new[:new_size])
            if change := self._correction(*own):
                return change
        return None

    def _correction(self, old: range, new: range) -> _Change | None:
        before = [self._old[at].text for at in old]
        after = [self._new[at].text for at in new]
        if len(old) == len(new) == 1 and before[0].lower() == after[0].lower():
            return self._capitalized(old, new)
        kind = corrections.correction([word.lower() for word in before], [word.lower() for word in after])
        if not kind or not self._may_respell(old[0], after[0]) or any(map(_is_capitalized, before[1:] + after[1:])):
            return None
        return self._replaced(old, new, kind)

    def _capitalized(self, old: range, new: range) -> _Change | None:
        """Other capitals are a matter of style, or make a name of a word."""
        word, after = self._old[old[0]], self._new[new[0]].text
        follows_full_stop = old[0] > 0 and self._between(old[0]).strip() in (".", "!", "?")
        is_first = self._document.starts_sentence(word) and (follows_full_stop or self._opens_paragraph(word))
        if not _is_capitalized(after) or not (is_first or after.partition("'")[0] == "I"):
            return None
        if not self._is_prose(old[0]) or not _LETTERS.fullmatch(after):
            return None
        written = self._text[word.start : word.stop]
        return _Change(old, new, "grammar", self._edit(word.start, word.stop, _with_capital(written)))

    def _opens_paragraph(self, word: Word) -> bool:
        before = self._text[max(0, word.start - 4) : word.start].replace("\r", "")
        return (not before or before.endswith("\n\n")) and word.text in lexicon.COMMON

    def _may_respell(self, at: int, new: str) -> bool:
        """Not a unit, and not what may be a name."""
        word, document = self._old[at], self._document
        previous = self._old[at - 1].text.lower() if at else ""
        old, lower = word.text.lower(), new.lower()
        is_common = lower in lexicon.COMMON
        if previous[-1:].isdigit() and not is_common and min(len(old), len(new)) <= _LONGEST_UNIT:
            return False
        if not _is_capitalized(word.text):
            return True
        counts = document.word_counts
        if document.starts_sentence(word) or document.is_in_heading(word) or previous in lexicon.GERMAN_DETERMINERS:
            is_ordinary = is_common or counts[lower] or counts[old] or "'" in lower + old
            return bool(is_ordinary) or (counts[word.text] == 1 and corrections.is_slip(old, lower))
        return counts[word.text] == 1 and bool(counts[new] or counts[lower]) and corrections.is_slip(old, lower)

    def _reworded(self, old: range, new: range) -> _Change | None:
        words = [self._old[at].text for at in old] + [self._new[at].text for at in new]
        is_first = bool(old and new) and self._document.starts_sentence(self._old[old[0]])
        is_ordinary = is_first and {words[0].lower()} & (lexicon.COMMON | self._document.word_counts.keys())
        names = words[1 : len(old)] + words[len(old) + 1 :] if is_ordinary else words
        if any(map(_is_capitalized, names)) or any(corrections.is_weighty(word.lower()) for word in words):
            return None
        if old and new:
            return self._replaced(old, new, "grammar")
        return self._inserted(old, new) if new else self._removed(old, new)

    def _added_or_removed(self, old: range, new: range) -> _Change | None:
        if not old:
            is_omitted = len(new) == 1 and corrections.may_be_omitted(self._new[new[0]].text)
            return self._inserted(old, new) if is_omitted else None
        if new:
            return None
        # The alignment may have kept either of two equal words, and the first has the sentence's capital.
        for first in old.start - len(old), old.start:
            second = first + len(old)
            if first >= 0 and second + len(old) <= len(self._old) and self._is_doubled(first, second):
                is_equal = self._old[first].text.lower() == self._old[second].text.lower()
                return self._removed(range(second, second + len(old)) if is_equal else old, new)
        return None

    def _is_doubled(self, first: int, second: int) -> bool:
        words = [word.text for word in self._old[first : 2 * second - first]]
        size = second - first
        if self._between(second).strip(" \t\r\n>") or self._sentence_of(first) != self._sentence_of(second):
            return False
        if any(map(_is_capitalized, words[1:])) or any(corrections.is_number(word.lower()) for word in words):
            return False
        lower = [word.lower() for word in words]
        return lower[:size] == lower[size:] or (size == 1 and corrections.are_alternatives(*lower))

    def _punctuation(self, run: Match) -> Iterator[_Change]:
        """Between two equal words, a comma or a hyphen may be added, and a doubled sign may go."""
        for step in range(1, run.size):
            at = run.old + step
            before, after = self._between(at), _between(self._reply, self._new, run.new + step)
            if before == after:
                continue
            start = self._old[at - 1].stop
            edit = None
            if (doubled := _DOUBLED_SIGN.fullmatch(before)) and after.strip() == doubled[1]:
                edit = self._edit(start + 1, start + 2, "")
            elif before.isspace() and after.rstrip() == "," and self._sentence_of(at - 1) == self._sentence_of(at):
                edit = self._edit(start, start, ",")
            words = (self._old[at - 1].text.lower(), self._old[at].text.lower())
            if edit and self._is_prose(at - 1) and self._is_prose(at) and not any(map(corrections.is_number, words)):
                yield _Change(range(at, at), range(0), "grammar", edit)

    # The edit for a change. It holds only words and the spaces between them.

    def _replaced(self, old: range, new: range, kind: Kind) -> _Change | None:
        written = self._written(new)
        if written is None or not self._is_phrase(old):
            return None
        first = self._old[old[0]]
        if _is_capitalized(first.text) and first.text != "I":
            written = _with_capital(written)
        elif written.partition("'")[0] != "I" and not self._document.starts_sentence(first):
            written = written[0].lower() + written[1:]
        written = written.replace("'", self._document.apostrophe)
        return _Change(old, new, kind, self._edit(first.start, self._old[old[-1]].stop, written))

    def _inserted(self, old: range, new: range) -> _Change | None:
        """Only within a sentence: before it, new words are a preamble."""
        at, written = old.start, self._written(new)
        if written is None or not 0 < at < len(self._old):
            return None
        start, between = self._old[at - 1].stop, self._between(at)
        if _has_punctuation(_between(self._reply, self._new, new.stop)):
            if not _has_punctuation(between) or _has_punctuation(_between(self._reply, self._new, new.start)):
                return None
            is_spaced = not corrections.is_unspaced(written)
            edit = self._edit(start, start, " " + written if is_spaced else written)
            return _Change(range(at - 1, at - 1), new, "grammar", edit) if self._is_prose(at - 1) else None
        if self._sentence_of(at - 1) != self._sentence_of(at):
            return None
        if corrections.is_unspaced(written):
            return None if between else _Change(old, new, "grammar", self._edit(start, start, written))
        # Before any markup that opens the next word.
        last_space = max(between.rfind(" "), between.rfind("\n"))
        if last_space < 0:
            return None
        place = start + last_space + 1
        return _Change(old, new, "grammar", self._edit(place, place, written + " "))

    def _removed(self, old: range, new: range) -> _Change | None:
        """With the space on one side, but never a line break."""
        if not self._is_phrase(old) or self._document.starts_sentence(self._old[old[0]]):
            return None
        start, stop = self._old[old[0]].start, self._old[old[-1]].stop
        if old.start and _SPACES.fullmatch(self._between(old.start)):
            start = self._old[old.start - 1].stop
        elif spaces := _SPACES.match(self._text, stop):
            stop = spaces.end()
        elif not corrections.is_unspaced(self._old[old[0]].text):
            return None
        return _Change(old, new, "grammar", self._edit(start, stop, ""))

    def _written(self, new: range) -> str | None:
        """These words of the reply, unless they are more than plain words."""
        if not all(_is_plain(self._reply, self._new[at]) for at in new):
            return None
        parts = [self._new[new[0]].text]
        for at in new[1:]:
            joint = _between(self._reply, self._new, at)
            if joint not in ("", "-") and not joint.isspace():
                return None
            parts += [" " if joint.isspace() else joint, self._new[at].text]
        return "".join(parts)

    def _is_phrase(self, old: range) -> bool:
        return all(map(self._is_prose, old)) and all(self._between(at) in ("", " ", "-") for at in old[1:])

    def _is_prose(self, at: int) -> bool:
        word = self._old[at]
        return _is_plain(self._text, word) and not self._document.is_protected(word.start, word.stop)

    def _between(self, at: int) -> str:
        return _between(self._text, self._old, at)

    def _edit(self, start: int, stop: int, new: str) -> Edit:
        return Edit(start, stop, self._text[start:stop], new)


def _between(text: str, words: Sequence[Word], at: int) -> str:
    """What stands before this word, and after the one before."""
    return text[words[at - 1].stop if at else 0 : words[at].start if at < len(words) else len(text)]


def _is_plain(text: str, word: Word) -> bool:
    """Whether this is a whole word of prose, and no number, acronym or part of an identifier."""
    if corrections.is_unspaced(word.text):
        return True
    is_code = _CODE_BEFORE.match(text, word.start) or _CODE_AFTER.match(text, word.stop)
    is_fragment = _WITHIN_A_WORD.match(text, word.start) or _WITHIN_A_WORD.match(text, word.stop)
    return bool(_LETTERS.fullmatch(word.text)) and not is_code and not is_fragment


def _has_punctuation(between: str) -> bool:
    return bool(regex.match(r"[,;:]|\p{STerm}", between))


def _is_capitalized(word: str) -> bool:
    return word[0].isupper()


def _with_capital(word: str) -> str:
    return word[0].upper() + word[1:]
