"""What a rewrite changed: word by word, and in passages that are short enough to read."""

from collections.abc import Iterator
from itertools import groupby
from typing import Literal, NamedTuple

import regex

from ...documents.passage import LETTER
from ...errors import counted
from .alignment import align, pair_paragraphs

_WORD = regex.compile(rf"(^(?=\s)|{LETTER}+|\S\p{{M}}*)(\s*)", regex.V1)  # a word, and the space after it
_NUMBER = regex.compile(r"\d+")

# In characters:
_CONTEXT = 120  # what stays beside a change where a paragraph is folded
_SHORTEST_FOLD = 80  # less takes no more room than the fold's note
_PASSAGE = 1500  # a longer paragraph is cut into several passages, and a longer change loses its middle
_BEGINNING = 400  # shown of a text without changes


class DiffSpan(NamedTuple):
    kind: Literal["same", "changed"]
    before: str
    after: str


class Passage(NamedTuple):
    """A paragraph beside its rewrite, or a part of a long one."""

    line: int  # of the source, from 1
    spans: list[DiffSpan]

    @property
    def changes(self) -> list[DiffSpan]:
        return [span for span in self.spans if span.kind == "changed"]


class Fold(NamedTuple):
    """Passages that are left out."""

    characters: int
    changes: int = 0

    @property
    def note(self) -> str:
        if self.changes:
            return f"{counted(self.changes, 'more change')} not shown, in {counted(self.characters, 'character')}"
        return counted(self.characters, "unchanged character")


Diff = list[Passage | Fold]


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
        spans.append(_same(space))
    return spans


def short_diff(source: str, rewrite: str, max_characters: int) -> Diff:
    """The changed passages of the whole text, as far as they fit about `max_characters`. The rest is folded."""
    # With Windows line endings on one side, every line would differ.
    source = source.replace("\r\n", "\n")
    rewrite = rewrite.replace("\r\n", "\n")
    passages = []
    for line, before, after in pair_paragraphs(source, rewrite):
        for spans in [[_same(before)]] if before == after else _cut(word_diff(before, after)):
            passages.append(Passage(line, spans))
            line += sum(span.before.count("\n") for span in spans)
    chosen = _choose(passages, max_characters)
    if not chosen:
        return beginning(source)

    diff: Diff = []
    for is_chosen, group in groupby(range(len(passages)), chosen.__contains__):
        run = [passages[at] for at in group]
        fold = Fold(sum(_size(passage.spans) for passage in run), sum(len(passage.changes) for passage in run))
        diff += map(_shortened, run) if is_chosen or fold.characters < _SHORTEST_FOLD else [fold]
    return diff


def beginning(text: str) -> Diff:
    """For a text in which there is no change to show."""
    text = text.replace("\r\n", "\n").rstrip("\n")
    if len(text) < _BEGINNING + _SHORTEST_FOLD:
        return [Passage(1, [_same(text)])]
    shown = first_words(text, _BEGINNING)
    return [Passage(1, [_same(shown)]), Fold(len(text) - len(shown))]


def describe_changes(source: str, rewrite: str, diff: Diff) -> str:
    count = sum(part.changes if isinstance(part, Fold) else len(part.changes) for part in diff)
    if count:
        return counted(count, "change")
    return "no change" if source == rewrite else "only blank lines or line ends differ"


def first_words(text: str, characters: int) -> str:
    """At most so many characters, up to a space if there is one."""
    head = text[:characters]
    return head if len(text) <= characters else head.rpartition(" ")[0] or head


def last_words(text: str, characters: int) -> str:
    tail = text[-characters:]
    return tail if len(text) <= characters else tail.partition(" ")[2] or tail


def show_line_breaks(change: str) -> str:
    """Mark the line breaks in a change of white space alone, which would otherwise be invisible."""
    return change.replace("\n", "↵\n") if change.isspace() else change


def _align_words(source: str, rewrite: str) -> Iterator[tuple[str, str]]:
    """Pairs of old and new text. Words are matched without their spaces, which would otherwise match anywhere."""
    old = _WORD.findall(source)
    new = _WORD.findall(rewrite)
    for block in align([word for word, _ in old], [word for word, _ in new]):
        left = old[block.old.start : block.old.stop]
        right = new[block.new.start : block.new.stop]
        if block.is_match:
            pairs = []
            for (old_word, old_space), (new_word, new_space) in zip(left, right, strict=True):
                pairs += [(old_word, new_word), (old_space, new_space)]
        else:
            pairs = [("".join(word + space for word, space in left), "".join(word + space for word, space in right))]
        yield from (pair for pair in pairs if any(pair))


def _trailing_space(text: str) -> str:
    return text[len(text.rstrip()) :]


def _cut(spans: list[DiffSpan]) -> Iterator[list[DiffSpan]]:
    """A paragraph in parts. A long unchanged stretch is a part of its own, so that it can be folded."""
    part: list[DiffSpan] = []
    size = 0
    for at, span in enumerate(spans):
        if span.kind == "same" and len(span.before) > 4 * _CONTEXT:
            head = first_words(span.before, _CONTEXT) if at > 0 else ""
            tail = last_words(span.before, _CONTEXT) if at < len(spans) - 1 else ""
            if head:
                yield [*part, _same(head)]
            yield [_same(span.before.removeprefix(head).removesuffix(tail))]
            part, size = [_same(tail)] if tail else [], len(tail)
            continue
        part.append(span)
        size += _size([span])
        if span.kind == "same" and size > _PASSAGE:
            yield part
            part, size = [], 0
    if part:
        yield part


def _choose(passages: list[Passage], max_characters: int) -> set[int]:
    """The first and the last changed passage, then those that change a number, then those that change most."""
    changed = [at for at, passage in enumerate(passages) if passage.changes]

    def importance(at: int) -> tuple[bool, int]:
        changes = passages[at].changes
        changes_a_number = any(_NUMBER.findall(span.before) != _NUMBER.findall(span.after) for span in changes)
        return changes_a_number, _size(changes)

    chosen = {*changed[:1], *changed[-1:]}
    room = max_characters
    for at in sorted(changed, key=importance, reverse=True):
        if room <= 0:
            break
        chosen.add(at)
        room -= max(_SHORTEST_FOLD, _size(_shortened(passages[at]).spans))
    return chosen


def _shortened(passage: Passage) -> Passage:
    spans = [DiffSpan(kind, _without_middle(before), _without_middle(after)) for kind, before, after in passage.spans]
    return Passage(passage.line, spans)


def _without_middle(text: str) -> str:
    if len(text) <= _PASSAGE:
        return text
    head, tail = first_words(text, _BEGINNING), last_words(text, _BEGINNING)
    return f"{head}\n[… {counted(len(text) - len(head) - len(tail), 'more character')} …]\n{tail}"


def _size(spans: list[DiffSpan]) -> int:
    return sum(max(len(span.before), len(span.after)) for span in spans)


def _same(text: str) -> DiffSpan:
    return DiffSpan("same", text, text)
