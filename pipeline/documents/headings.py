"""Keeps the headings and lone lines that a model loses when it sees a piece without the rest of its document."""

import re

from rapidfuzz import fuzz, utils

from .blocks import Source
from .markdown import LETTER_OR_DIGIT
from .markup import Span
from .preamble import has_preamble, has_refusal

_SHORT_PIECE = 120  # characters
_OPENING = 200  # the characters by which a paragraph is known again
_MOST_HEADINGS = 100  # in a piece; each is compared with every line of the rewrite
_SAME_LINE = 75  # percent of likeness, for a line with its typos mended
_SAME_TEXT = 50  # and for a text in other words

_HEADING_SIGN = re.compile(r"^ {0,3}(?:#|[=-]++\s*?$)", re.MULTILINE)
_HEADING = re.compile(r"(#++[ \t]++|)(.*?)((?<!\s)\s++(?:#++|=++|-++)|)", re.DOTALL)  # marks, words, marks
_LINE = re.compile(r"^\S[^\r\n]*+", re.MULTILINE)
_BLANK_LINE = re.compile(r"\n\s*\n")
_PARAGRAPH_START = re.compile(r"\A(?=.)|\n[^\S\n]*+\n(?=\S)")
_LEAD_IN = re.compile(r"\r?\n\r?\n\w[^\n]{0,120}:\Z")  # such as "For example:", whose code the model doesn't see


def mended(piece: str, rewrite: str, *, lacks_context: bool) -> str | None:
    """The rewrite with what it dropped, or None if it is no rewrite of a short piece at all."""
    if rewrite == piece:
        return rewrite
    headings = _headings(piece)
    is_short = lacks_context and (len(piece) <= _SHORT_PIECE or headings == [(0, len(piece))])
    if is_short and not _may_stand_for(piece, rewrite):
        return None
    if headings and len(_headings(rewrite)) < len(headings):
        restored = _with_headings(piece, headings, rewrite)
        # With headings in other words, as in a translation, there is no telling which one is missing.
        if len(_headings(restored)) == len(headings):
            rewrite = restored
        elif is_short:
            return None
    return _with_lead_in(piece, rewrite) if lacks_context else rewrite


def _may_stand_for(piece: str, rewrite: str) -> bool:
    """Given a few words alone, a model may ask for the text, write nothing, or make up what follows them."""
    has_more_paragraphs = len(_BLANK_LINE.findall(rewrite)) > piece.count("\n")
    if has_more_paragraphs or len(rewrite) > 2 * len(piece) + 40 or not LETTER_OR_DIGIT.search(rewrite):
        return False
    return not has_refusal(piece, rewrite) and not has_preamble(piece, rewrite)


def _headings(text: str) -> list[Span]:
    """With their marks. Those in a list or a quotation don't count."""
    if not _HEADING_SIGN.search(text):
        return []
    source = Source(text)
    headings = (block for block in source.blocks if block.type == "heading_open" and block.stop)
    return [source.original_span(block.start, block.stop) for block in headings]


def _with_headings(piece: str, headings: list[Span], rewrite: str) -> str:
    """A heading that has only lost its marks keeps its new words."""
    if headings == [(0, len(piece))]:
        return _marked_like(piece, rewrite) if "\n" not in rewrite else rewrite
    if len(headings) > _MOST_HEADINGS or not _is_rewording(piece, headings, rewrite):
        return rewrite
    kept = dict(_headings(rewrite))
    parts = []
    done = 0
    for start, stop in headings:
        heading = piece[start:stop].strip()
        line = next((line for line in _LINE.finditer(rewrite, done) if _likeness(line[0], heading) >= _SAME_LINE), None)
        if line and line.start() in kept:
            end = kept[line.start()]
            parts.append(rewrite[done:end])
        elif line:
            end = line.end()
            parts += [rewrite[done : line.start()], _marked_like(heading, line[0])]
        else:
            end = _place_of(piece[stop:], rewrite, done) if start else 0
            parts += [rewrite[done:end], "\n\n" if end == len(rewrite) else "", heading, "\n\n"]
        done = end
    return "".join([*parts, rewrite[done:]]).strip()


def _is_rewording(piece: str, headings: list[Span], rewrite: str) -> bool:
    """A summary, or facts that were extracted, have no place for the headings."""
    return max(_likeness(piece, rewrite), _likeness(piece[headings[0][1] :], rewrite)) >= _SAME_TEXT


def _marked_like(heading: str, line: str) -> str:
    match = _HEADING.fullmatch(heading)
    assert match
    before, words, after = match.groups()
    line = line.rstrip()
    if line[:2] == line[-2:] == "**" != words[:2]:  # models like to turn a heading into bold text
        line = line[2:-2]
    return before + line + after


def _place_of(following: str, rewrite: str, earliest: int) -> int:
    """The start of the paragraph that is most like the start of `following`, or else the end."""
    opening = following.strip()[:_OPENING]
    starts = [match.end() for match in _PARAGRAPH_START.finditer(rewrite) if match.end() >= earliest]
    if not opening or not starts:
        return len(rewrite)
    return max(starts, key=lambda start: _likeness(opening, rewrite[start : start + len(opening)]))


def _with_lead_in(piece: str, rewrite: str) -> str:
    lead_in = _LEAD_IN.search(piece)
    if not lead_in or rewrite.endswith(":"):
        return rewrite
    # It was dropped if the rewrite ends more like the text before it.
    before = piece[: lead_in.start()]
    likeness, whole_likeness = (_likeness(text[-_OPENING:], rewrite[-_OPENING:]) for text in (before, piece))
    return rewrite + lead_in[0] if likeness > max(whole_likeness, _SAME_LINE) else rewrite


def _likeness(first: str, second: str) -> float:
    """In percent, without regard to case or signs."""
    return fuzz.ratio(first, second, processor=utils.default_process)
