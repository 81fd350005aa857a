"""What a rewrite changed, word by word."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Literal, NamedTuple

from rapidfuzz.distance import Indel

# Scripts that are written without spaces. Each of their characters counts as a word.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"(^(?=\s)|[^\W{_UNSPACED}]+|\S)(\s*)")  # a word, and the space after it
_MAX_COMPARED = 40_000  # characters; the alignment's memory grows with their square
_CONTEXT = 200  # characters that stay on each side of a fold


class DiffSpan(NamedTuple):
    kind: Literal["same", "changed", "gap"]
    before: str  # for a gap, a note on what was left out
    after: str


def word_diff(source: str, rewrite: str) -> list[DiffSpan]:
    """The `before`s join to `source`, and the `after`s to `rewrite`."""
    spans = []
    space = ""  # carried over from the end of a change to the span after it
    for is_same, group in groupby(_align_words(source, rewrite), lambda pair: pair[0] == pair[1]):
        old_words, new_words = zip(*group, strict=True)
        before = space + "".join(old_words)
        after = space + "".join(new_words)
        # The space after a replaced word is no part of the change.
        space = ""
        if not is_same and _trailing_space(before) == _trailing_space(after):
            space = _trailing_space(before)
        kind: Literal["same", "changed"] = "same" if is_same else "changed"
        spans.append(DiffSpan(kind, before.removesuffix(space), after.removesuffix(space)))
    if space:
        spans.append(DiffSpan("same", space, space))
    return spans


def short_diff(source: str, rewrite: str, max_characters: int) -> list[DiffSpan]:
    """A diff for display: long unchanged spans are folded, and each side ends after about `max_characters`."""
    # With Windows line endings on one side, every line would differ.
    source = source.replace("\r\n", "\n")
    rewrite = rewrite.replace("\r\n", "\n")
    shown = []
    remaining = max_characters
    for span in _fold_unchanged(word_diff(source[:_MAX_COMPARED], rewrite[:_MAX_COMPARED])):
        if remaining > 0 and span.kind == "gap":
            shown.append(span)
        elif remaining > 0:
            shown.append(DiffSpan(span.kind, span.before[:remaining], span.after[:remaining]))
        remaining -= max(len(span.before), len(span.after))
    if remaining < 0 or max(len(source), len(rewrite)) > _MAX_COMPARED:
        shown.append(_gap("the rest is not shown"))
    return shown


def show_line_breaks(change: str) -> str:
    """Mark the line breaks in a change of white space alone, which would otherwise be invisible."""
    return change.replace("\n", "↵\n") if change.isspace() else change


def _align_words(source: str, rewrite: str) -> Iterator[tuple[str, str]]:
    """Pairs of old and new text. Words are matched without their spaces, which would otherwise match anywhere."""
    old = _WORD.findall(source)
    new = _WORD.findall(rewrite)
    for block in Indel.opcodes([word for word, _ in old], [word for word, _ in new]):
        left = old[block.src_start : block.src_end]
        right = new[block.dest_start : block.dest_end]
        if block.tag == "equal":
            pairs = []
            for (old_word, old_space), (new_word, new_space) in zip(left, right, strict=True):
                pairs += [(old_word, new_word), (old_space, new_space)]
        else:
            pairs = [("".join(word + space for word, space in left), "".join(word + space for word, space in right))]
        yield from (pair for pair in pairs if any(pair))


def _trailing_space(text: str) -> str:
    return text[len(text.rstrip()) :]


def _fold_unchanged(spans: list[DiffSpan]) -> Iterator[DiffSpan]:
    for span in spans:
        kind, text, _ = span
        if kind == "same" and len(text) > 4 * _CONTEXT:
            yield DiffSpan(kind, text[:_CONTEXT], text[:_CONTEXT])
            yield _gap(f"{len(text) - 2 * _CONTEXT:,} unchanged characters")
            yield DiffSpan(kind, text[-_CONTEXT:], text[-_CONTEXT:])
        else:
            yield span


def _gap(note: str) -> DiffSpan:
    return DiffSpan("gap", note, note)
