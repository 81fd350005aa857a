"""Where a piece of text is best ended."""

from itertools import takewhile

import regex

_LINE_END = r"\S(?=[^\S\n]*+\n)"
_PARAGRAPH_END = r"\S(?=[^\S\n]*+\n[^\S\n]*+\n|[^\S\f\u2029]*+[\f\u2029])"
_AFTER_ROW, _BEFORE_ROW = r"(?<=\|.*)", r"(?=\s*+[^\n|]*+\|)"  # of a table
_CLOSERS = r"""[\p{Pe}\p{Pf}"'*_]*+"""
_ABBREVIATION = r"(?<!(?:\b(?:\p{L}|Mrs?|Ms|Dr|Prof|St|No|Art|Sec|Fig|vs|cf)|^\s?\d{1,3})\.)"

# The best first. A match ends where the piece does.
_BORDERS = [
    regex.compile(pattern, regex.MULTILINE)
    for pattern in (
        # A paragraph, but a heading stays with what follows, and indented text with what it belongs to.
        rf"{_PARAGRAPH_END}(?<!^#.*|\S\r?\n(?:=++|-++))(?=\s*+(?<![ \t]))",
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
_SPACE = regex.compile(r"\s*")
_NEXT_LINE = 200  # characters of it that tell what kind of line it is


def best_border(text: str, start: int, limit: int) -> int:
    """The last border of the best kind after `start`, and at most at `limit`."""
    spaces = _SPACE.match(text, limit)
    window = text[start : (spaces.end() if spaces else limit) + _NEXT_LINE]
    for border in _BORDERS:
        ends = (start + match.end() for match in border.finditer(window))
        if last := max(takewhile(lambda end: end <= limit, ends), default=0):
            return last
    return limit
