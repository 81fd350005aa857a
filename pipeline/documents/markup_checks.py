"""Whether a rewrite has kept its source's markup. The rewrite is free to reword, rewrap and make lists."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .markup import Markup
from .plain import is_program

# Two texts without any of these have no markup to compare, and need no parse.
_SIGN = re.compile(r"[`\[<{|*_#~\\]|%[^\s.,;:)]|%\.\d|\$(?![\d.,]++(?:\s|\Z))")
_LINE_SIGN = re.compile(r"\n[ \t]*+(?:[-+=:!?>]|\d++[.)]\s)|\n(?: {4}|\t)")

_ADDRESS = re.compile(r"://|\Awww\.|\A<?[\w.%+-]++@")  # these have checks of their own
_TITLE = re.compile(r"""\s(?:"[^"]*+"|'[^']*+')\s*+(?=\)?\Z)""")
_POSITIONAL = re.compile(r"%[^($]*+|\{(?:[:!].*)?\}")
# By how the entries of `Markup.structure` start.
_FIXED = ("heading_open", "fence", "table_open", "th_open", "front_matter")  # neither lost nor added
_KEPT = (  # not lost
    *("tr_open", "blockquote_open", "code_block", "marker", "math_block", "esm"),
    *("image", "strong_open", "em_open", "s_open", "<"),
)


class MarkupCheck(NamedTuple):
    key: str  # in the job's `checks`
    flag: str
    differs: Callable[[Markup, Markup], bool]


def markup_flags(source: str, rewrite: str, checks: Sequence[MarkupCheck], document: str) -> list[str]:
    """`source` is a piece of `document`. If that is a program, its braces, backticks and `#` are no markup."""
    both = f"\n{source}\n{rewrite}"
    if not _SIGN.search(both) and not _LINE_SIGN.search(both):
        return []
    before, after = Markup(source), Markup(rewrite)
    flags = [check.flag for check in checks if check.differs(before, after)]
    return [] if flags and is_program(document) else flags


def _code_differs(source: Markup, rewrite: Markup) -> bool:
    """Marking more words as code is harmless, and so is naming one less often."""
    before, after = _code(source), _code(rewrite)
    return bool(before.keys() - after.keys() or (before - after and after - before))


def _links_differ(source: Markup, rewrite: Markup) -> bool:
    return _targets(source) != _targets(rewrite)


def _placeholders_differ(source: Markup, rewrite: Markup) -> bool:
    return _placeholders(source) != _placeholders(rewrite)


def _structure_differs(source: Markup, rewrite: Markup) -> bool:
    """A source without any structure may be given some."""
    fixed, kept = _parts(source, _FIXED), _parts(source, _KEPT)
    is_reshaped = bool(fixed or kept) and fixed != _parts(rewrite, _FIXED)
    items, items_now = (len(_parts(markup, ("list_item_open",))) for markup in (source, rewrite))
    is_list_cut = items > 1 and items_now < items  # a single item is more often a numbered clause
    return is_reshaped or is_list_cut or bool(Counter(kept) - Counter(_parts(rewrite, _KEPT)))


def _parts(markup: Markup, starts: tuple[str, ...]) -> list[str]:
    return [part for part in markup.structure if part.startswith(starts)]


def _texts(markup: Markup, kind: str) -> list[str]:
    return [markup.source.text[start:stop] for start, stop in sorted(set(markup.spans[kind]))]


def _code(markup: Markup) -> Counter[str]:
    """Not indented code: in a piece that starts within a list, the list's own paragraphs look like it."""
    fenced = [block.content.rstrip() for block in markup.source.blocks if block.type == "fence"]
    return Counter([*fenced, *(" ".join(text.split()) for text in [*markup.inline_code, *_texts(markup, "math")])])


def _targets(markup: Markup) -> Counter[str]:
    """A link's title is prose, which may be corrected."""
    targets = (_TITLE.sub("", text) for text in _texts(markup, "links") if not _ADDRESS.search(text))
    return Counter("".join(target.split()) for target in targets)


def _placeholders(markup: Markup) -> list[str]:
    """Those with names may change places, but `%s` and `%d` are filled in order."""
    found = ("".join(text.split()) for text in _texts(markup, "placeholders"))
    return sorted(found, key=lambda text: "" if _POSITIONAL.fullmatch(text) else text)


MARKUP_CHECKS = (
    MarkupCheck("code", "code_changed", _code_differs),
    MarkupCheck("links", "link_changed", _links_differ),
    MarkupCheck("placeholders", "placeholder_changed", _placeholders_differ),
    MarkupCheck("structure", "structure_changed", _structure_differs),
)
