"""Turns a difference between a piece's words and a reply's into edits, or leaves it out.

An edit holds only words, commas and the spaces between them. So whatever else a reply does to white space or markup has
no way into the output.
"""

from collections.abc import Iterator
from typing import NamedTuple

import regex

from ..config.sections import Editing
from . import corrections, lexicon
from .alignment import Match
from .edits import Edit
from .original import Original
from .passage import Passage, is_unspaced

_SPACES = regex.compile(r"[ \t]++")
_PUNCTUATION = regex.compile(r"[,;:]|\p{STerm}")
_DOUBLED_SIGN = regex.compile(r"([,;.])\1\s++")
# How many old words may become how many new ones. "alot" is like "lot" too, so splits and joins come first.
_SHAPES = ((2, 2), (3, 1), (1, 3), (2, 1), (1, 2), (1, 1))
_LONGEST_UNIT = 3  # letters, as in "5 kg"


class Change(NamedTuple):
    """Some words of the piece, and those that the reply has in their place."""

    old: range
    new: range
    edit: Edit | None = None  # None if it is left out
    is_spelling: bool = False  # then it is right on its own, while grammar depends on the words around it


class ChangeFinder:
    def __init__(self, original: Original, piece: Passage, reply: Passage, settings: Editing) -> None:
        self._original = original
        self._old = piece
        self._new = reply
        self._most_words = settings.max_edit_words
        self._rewords = settings.rewords

    def between_runs(self, old: range, new: range) -> list[Change]:
        """The changes that make the `new` words of the `old` ones, which lie between two runs of equal words."""
        whole = Change(old, new)
        is_small = max(len(old), len(new)) <= self._most_words
        found = []
        for at_end in False, True:
            while change := self._correction_at_edge(old, new, at_end=at_end):
                found.append(change)
                old = old[: -len(change.old)] if at_end else old[len(change.old) :]
                new = new[: -len(change.new)] if at_end else new[len(change.new) :]
        if sum(max(len(change.old), len(change.new)) for change in found) > self._most_words:
            return [whole]
        if not old and not new:
            return found
        if is_small and (rest := self._added_or_removed(old, new)):
            return [*found, rest]
        if is_small and self._rewords and (reworded := self._reworded(whole.old, whole.new)):
            return [reworded]
        # A typo may border on a preamble or on a dropped sentence. Beside other words, a likeness may be chance.
        if is_small or not old or not new or all(map(self._is_slip, found)):
            return [*found, Change(old, new)]
        return [whole]

    def within_run(self, run: Match) -> Iterator[Change]:
        """Between two equal words, a doubled sign may go, and a comma may be added."""
        for step in range(1, run.size):
            at = run.old + step
            before, after = self._old.before(at), self._new.before(run.new + step).strip()
            start = self._old[at - 1].stop
            if (doubled := _DOUBLED_SIGN.fullmatch(before)) and after == doubled[1]:
                edit = self._edit(start + 1, start + 2, "")
            elif before.isspace() and after == "," and self._is_within_sentence(at):
                edit = self._edit(start, start, ",")
            elif self._rewords and before.rstrip() == "," != before and not after:
                edit = self._edit(start, start + 1, "")
            else:
                continue
            pair = range(at - 1, at + 1)
            if all(map(self._is_prose, pair)) and not any(map(corrections.is_number, self._old.texts(pair))):
                yield Change(range(at, at), range(0), edit)

    # Which changes are taken

    def _correction_at_edge(self, old: range, new: range, *, at_end: bool) -> Change | None:
        for old_size, new_size in _SHAPES:
            if old_size <= len(old) and new_size <= len(new):
                own = (old[-old_size:], new[-new_size:]) if at_end else (old[:old_size], new[:new_size])
                if change := self._correction(*own):
                    return change
        return None

    def _correction(self, old: range, new: range) -> Change | None:
        before, after = self._old.texts(old), self._new.texts(new)
        if len(old) == len(new) == 1 and before[0].lower() == after[0].lower():
            return self._capitalized(old, new)
        kind = corrections.correction([word.lower() for word in before], [word.lower() for word in after])
        if not kind or any(map(_has_capital, before[1:] + after[1:])):
            return None
        if self._may_be_unit(old[0], after[0]) or self._original.may_be_name(self._old, old[0], after[0]):
            return None
        if kind == "variant" and not self._rewords and not self._original.word_counts[after[0].lower()]:
            return None
        return self._replaced(old, new, is_spelling=kind != "grammar")

    def _capitalized(self, old: range, new: range) -> Change | None:
        """At a sentence's start, and for "I". Other capitals are a matter of style, or make a name of a word."""
        word, after = self._old[old[0]], self._new[new[0]].text
        opens_paragraph = word.start == 0 or self._old.text.endswith(("\n\n", "\n\r\n"), 0, word.start)
        follows_full_stop = self._old.before(old[0]).strip() in (".", "!", "?")
        is_first = word.text in lexicon.COMMON if opens_paragraph else follows_full_stop
        if not (_is_i(after) or (is_first and self._original.starts_sentence(word))):
            return None
        if after != _with_capital(word.text) or not self._is_prose(old[0]):
            return None
        written = self._old.text[word.start : word.stop]
        return Change(old, new, self._edit(word.start, word.stop, _with_capital(written)))

    def _added_or_removed(self, old: range, new: range) -> Change | None:
        if not old:
            is_small_word = len(new) == 1 and corrections.is_small_word(self._new[new[0]].text)
            return self._inserted(old, new) if is_small_word else None
        if new:
            return None
        # The alignment may have kept either of two equal phrases, and the first has the sentence's capital.
        for second in old, range(old.stop, old.stop + len(old)):
            if self._is_repeated(second):
                return self._removed(second, new)
        is_small_word = len(old) == 1 and corrections.is_small_word(self._old[old[0]].text)
        return self._removed(old, new) if is_small_word else None

    def _reworded(self, old: range, new: range) -> Change | None:
        before, after = self._old.texts(old), self._new.texts(new)
        if any(corrections.is_weighty(word.lower()) for word in before + after):
            return None
        if old and new and self._original.is_ordinary(before[0]) and self._original.starts_sentence(self._old[old[0]]):
            before, after = before[1:], after[1:]  # their capitals are the sentence's
        if any(map(_has_capital, before + after)):
            return None
        if old and new:
            return None if self._may_be_unit(old[0], self._new[new[0]].text) else self._replaced(old, new)
        return self._inserted(old, new) if new else self._removed(old, new)

    def _is_repeated(self, second: range) -> bool:
        """Whether these words repeat those just before them."""
        if second.start < len(second) or second.stop > len(self._old) or not self._is_within_sentence(second.start):
            return False
        words = self._old.texts(second)
        earlier = self._old.texts(range(second.start - len(second), second.start))
        is_adjacent = not self._old.before(second.start).strip(" \t\r\n>")
        return (
            is_adjacent and words == [word.lower() for word in earlier] and not any(map(corrections.is_weighty, words))
        )

    def _is_slip(self, change: Change) -> bool:
        old, new = "".join(self._old.texts(change.old)), "".join(self._new.texts(change.new))
        return change.is_spelling and corrections.is_slip(old.lower(), new.lower())

    def _may_be_unit(self, at: int, new: str) -> bool:
        follows_number = at > 0 and self._old[at - 1].text[-1].isdigit()
        is_short = min(len(self._old[at].text), len(new)) <= _LONGEST_UNIT
        return follows_number and is_short and new.lower() not in lexicon.COMMON

    # The edit for a change, if one can be made without touching markup or a line break

    def _replaced(self, old: range, new: range, *, is_spelling: bool = False) -> Change | None:
        written = self._new.phrase(new)
        if written is None or not self._is_phrase(old):
            return None
        first = self._old[old[0]]
        if _has_capital(first.text) and not _is_i(first.text):
            written = _with_capital(written)
        elif not _is_i(written) and not _is_i(first.text):
            written = written[0].lower() + written[1:]
        edit = self._edit(first.start, self._old[old[-1]].stop, written.replace("'", self._original.apostrophe))
        return Change(old, new, edit, is_spelling) if edit.old != edit.new else None

    def _inserted(self, old: range, new: range) -> Change | None:
        """Only within a sentence: before it, new words are a preamble."""
        at, written = old.start, self._new.phrase(new)
        if written is None or not 0 < at < len(self._old):
            return None
        start, between = self._old[at - 1].stop, self._old.before(at)
        space = "" if is_unspaced(written) else " "
        if _PUNCTUATION.match(self._new.before(new.stop)):  # the new words end a clause
            fits = _PUNCTUATION.match(between) and not _PUNCTUATION.match(self._new.before(new.start))
            edit = self._edit(start, start, space + written)
            return Change(range(at - 1, at - 1), new, edit) if fits and self._is_prose(at - 1) else None
        last_space = max(between.rfind(" "), between.rfind("\n"))  # markup after it opens the next word
        if not self._is_within_sentence(at) or (last_space < 0 if space else between):
            return None
        place = start + last_space + 1
        return Change(old, new, self._edit(place, place, written + space))

    def _removed(self, old: range, new: range) -> Change | None:
        """With the space on one side."""
        if not self._is_phrase(old) or self._original.starts_sentence(self._old[old[0]]):
            return None
        start, stop = self._old[old[0]].start, self._old[old[-1]].stop
        if old.start and _SPACES.fullmatch(self._old.before(old.start)):
            start = self._old[old.start - 1].stop
        elif spaces := _SPACES.match(self._old.before(old.stop)):
            stop += spaces.end()
        elif not is_unspaced(self._old[old[0]].text):
            return None
        return Change(old, new, self._edit(start, stop, ""))

    def _is_phrase(self, old: range) -> bool:
        return all(map(self._is_prose, old)) and all(self._old.before(at) in ("", " ", "-") for at in old[1:])

    def _is_prose(self, at: int) -> bool:
        return self._old.is_plain(at) and not self._original.is_protected(self._old[at].start, self._old[at].stop)

    def _is_within_sentence(self, at: int) -> bool:
        """Whether this word belongs to the same sentence as the one before."""
        return self._original.sentence_of(self._old[at - 1]) == self._original.sentence_of(self._old[at])

    def _edit(self, start: int, stop: int, new: str) -> Edit:
        return Edit(start, stop, self._old.text[start:stop], new)


def _has_capital(word: str) -> bool:
    return word[0].isupper()


def _with_capital(word: str) -> str:
    return word[0].upper() + word[1:]


def _is_i(word: str) -> bool:
    return word.partition("'")[0] == "I"
