"""What a rewrite changed, word by word."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Literal, NamedTuple

from rapidfuzz.distance import Indel

_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"  # each character counts as a word
_WORD = re.compile(rf"(^(?=\s)|[^\W{_UNSPACED}]+|\S)(\s*)")
_MOST_COMPARED = 40_000  # characters; the alignment's memory grows with their square
_CONTEXT = 200  # characters that stay on each side of a fold


class Stretch(NamedTuple):
    kind: Literal["same", "changed", "gap"]
    before: str  # for a gap, what was left out, in words
    after: str


def word_diff(source: str, rewrite: str) -> list[Stretch]:
    """The `before`s join to `source`, and the `after`s to `rewrite`."""
    stretches, space = [], ""
    for is_same, group in groupby(_aligned(source, rewrite), lambda pair: pair[0] == pair[1]):
        before, after = (space + "".join(side) for side in zip(*group, strict=True))
        # The space after a replaced word is no part of the change.
        space = "" if is_same or _last_space(before) != _last_space(after) else _last_space(before)
        stretches.append(
            Stretch("same" if is_same else "changed", before.removesuffix(space), after.removesuffix(space))
        )
    return [*stretches, Stretch("same", space, space)] if space else stretches


def short_diff(source: str, rewrite: str, most: int) -> list[Stretch]:
    """A diff for the eye: long unchanged stretches are folded, and each side ends after about `most` characters."""
    source, rewrite = (text.replace("\r\n", "\n") for text in (source, rewrite))  # or each line would differ
    shown, is_cut = [], max(len(source), len(rewrite)) > _MOST_COMPARED
    for kind, before, after in _folded(word_diff(source[:_MOST_COMPARED], rewrite[:_MOST_COMPARED])):
        if most > 0:
            shown.append(Stretch(kind, before, after) if kind == "gap" else Stretch(kind, before[:most], after[:most]))
        most -= max(len(before), len(after))
    return [*shown, _gap("the rest is not shown")] if is_cut or most < 0 else shown


def marked(change: str) -> str:
    """A change of line breaks alone would be invisible."""
    return change.replace("\n", "↵\n") if change.isspace() else change


def _aligned(source: str, rewrite: str) -> Iterator[tuple[str, str]]:
    """Words are matched without their spaces, which would otherwise match anywhere."""
    old, new = _WORD.findall(source), _WORD.findall(rewrite)
    for block in Indel.opcodes([word for word, _ in old], [word for word, _ in new]):
        left, right = old[block.src_start : block.src_end], new[block.dest_start : block.dest_end]
        if block.tag == "equal":
            pairs = [pair for words in zip(left, right, strict=True) for pair in zip(*words, strict=True)]
        else:
            pairs = [("".join(map("".join, left)), "".join(map("".join, right)))]
        yield from filter(any, pairs)


def _last_space(text: str) -> str:
    return text[len(text.rstrip()) :]


def _folded(stretches: list[Stretch]) -> Iterator[Stretch]:
    for stretch in stretches:
        kind, text, _ = stretch
        if kind == "same" and len(text) > 4 * _CONTEXT:
            yield Stretch(kind, text[:_CONTEXT], text[:_CONTEXT])
            yield _gap(f"{len(text) - 2 * _CONTEXT:,} unchanged characters")
            yield Stretch(kind, text[-_CONTEXT:], text[-_CONTEXT:])
        else:
            yield stretch


def _gap(words: str) -> Stretch:
    return Stretch("gap", words, words)
