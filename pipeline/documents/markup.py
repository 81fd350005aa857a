"""What in a text is markup and not prose: where it is, and the structure that it gives the text."""

import re
from collections.abc import Callable, Collection, Iterable
from typing import Any, get_args

from markdown_it import MarkdownIt, rules_inline
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

from .. import heartbeat
from ..config.sections import Protected
from .block_state import Block
from .blocks import Source
from .syntax import PATTERNS

Span = tuple[int, int]
InlineRule = Callable[[StateInline, bool], bool]

KINDS: tuple[Protected, ...] = get_args(Protected)

_KIND_OF_BLOCK = {
    **dict.fromkeys(("front_matter", "fence", "code_block", "shortcode_block", "esm"), "code"),
    "definition": "links",
    "marker": "html",
    "math_block": "math",
}
# The parser's time can be quadratic in a paragraph's length. So a huge one is read in parts, of whole lines or words.
_PART = re.compile(r".{1,10000}\Z|.{5000,10000}\n|.{5000,10000} |.{10000}", re.DOTALL)
_INLINE_SIGN = re.compile(r"[\\`*_~\[\]!<&]|\n(?<=  \n)")
_TAG_NAME = re.compile(r"</?[\w!?]*")
# A block of HTML with no prose in it, though the patterns for tags and comments won't say so.
_NEVER_CLOSED = re.compile(
    r"<(?:!--(?!.*-->)|\?|!\[CDATA|(script|pre|style|textarea)\b(?!.*</\1)|[^>]*+\Z)", re.IGNORECASE | re.DOTALL
)


class Markup:
    """One parse of a text. Its spans are offsets into `source.text`, and those of different kinds may overlap."""

    def __init__(self, text: str) -> None:
        self.source = Source(text)
        self.spans: dict[str, list[Span]] = {kind: [] for kind in KINDS}
        self.structure: list[str] = []
        self.inline_code: list[str] = []  # as it reads, without backticks
        self._unparsed: list[Span] = []
        for block in self.source.blocks:
            self._read(block)
        self._search()

    def spans_of(self, kinds: Collection[str]) -> list[Span]:
        """With what couldn't be parsed, which may be anything."""
        return merged([*self._unparsed, *(span for kind in kinds for span in self.spans[kind])])

    def _read(self, block: Block) -> None:
        heartbeat.beat()
        self.structure.append(f"{block.type} {block.tag}".rstrip())
        if kind := _KIND_OF_BLOCK.get(block.type):
            self.spans[kind].append((block.start, block.stop))
        elif block.type == "unparsed":
            self._unparsed.append((block.start, block.stop))
        elif block.type == "html_block" and _NEVER_CLOSED.match(block.content):
            self.spans["html"].append((block.start, block.stop))
        elif block.type in ("inline", "html_block") and _INLINE_SIGN.search(block.content):
            for part in _PART.finditer(block.content):
                heartbeat.beat()
                env = self.source.env | {"spans": self.spans, "offset": block.start + part.start()}
                self._outline(_PARSER.inline.parse(part[0], _PARSER, env, []))

    def _outline(self, tokens: list[Token]) -> None:
        for token in tokens:
            if token.type == "code_inline":
                self.inline_code.append(token.content)
            if token.type == "html_inline":
                self.structure += _TAG_NAME.findall(token.content)[:1]
            elif token.type not in ("text", "text_special", "softbreak"):
                self.structure.append(token.type)
                self._outline(token.children or [])

    def _search(self) -> None:
        """Find what the parser takes for text. A sign within code or math opens nothing."""
        text = blanked(self.source.text, self.spans_of(["code"]))
        for kind, patterns in PATTERNS.items():
            for sign, pattern in patterns:
                if sign in text:
                    heartbeat.beat()
                    self.spans[kind] += (match.span() for match in pattern.finditer(text))
            if kind == "math":
                text = blanked(text, self.spans_of(["math"]))


def protected_spans(text: str, kinds: Collection[str] = KINDS) -> list[Span]:
    """The start and stop of all markup of these kinds, in order. Spans that overlap are joined."""
    if not kinds:
        return []
    markup = Markup(text)
    return [markup.source.original_span(*span) for span in markup.spans_of(kinds)]


def structure(text: str) -> tuple[str, ...]:
    """Equal for two texts that parse to the same blocks and inline markup, whatever their words."""
    return tuple(Markup(text).structure)


def blanked(text: str, spans: Iterable[Span]) -> str:
    """The text with NUL in place of each character of these spans, which are in order and apart."""
    parts = []
    done = 0
    for start, stop in spans:
        parts += [text[done:start], "\0" * (stop - start)]
        done = stop
    return "".join([*parts, text[done:]])


def merged(spans: Iterable[Span]) -> list[Span]:
    """In order, with those that overlap joined."""
    joined: list[Span] = []
    for start, stop in sorted(spans):
        if joined and start < joined[-1][1]:
            joined[-1] = (joined[-1][0], max(stop, joined[-1][1]))
        elif start < stop:
            joined.append((start, stop))
    return joined


def _record(state: StateInline, kind: Protected, start: int) -> None:
    offset = state.env["offset"]
    state.env["spans"][kind].append((offset + start, offset + state.pos))


def _recording(rule: InlineRule, kind: Protected, token_type: str) -> InlineRule:
    """The parser's tokens have no offsets, so its rules are watched."""

    def recorded(state: StateInline, silent: bool) -> bool:
        start, count = state.pos, len(state.tokens)
        if not rule(state, silent):
            return False
        if len(state.tokens) > count and state.tokens[-1].type == token_type:
            _record(state, kind, start)
        return True

    return recorded


def _recording_target(rule: InlineRule, opening: str) -> InlineRule:
    def recorded(state: StateInline, silent: bool) -> bool:
        start = state.pos
        if not state.src.startswith(opening, start):
            return False
        shift = start + len(opening) if opening == "![" else 0  # an image's text is parsed as a text of its own
        state.env["offset"] += shift
        is_found = rule(state, silent)
        state.env["offset"] -= shift
        if is_found and not silent:
            text_end = state.md.helpers.parseLinkLabel(state, start + len(opening) - 1)
            text_is_label = state.src[text_end : state.pos] in ("]", "][]")
            _record(state, "links", start if text_is_label else text_end)
        return is_found

    return recorded


def _make_parser() -> MarkdownIt:
    parser = MarkdownIt("commonmark").enable("strikethrough")
    parser.validateLink = lambda url: True  # type: ignore[method-assign]  # nothing is rendered
    parser.inline.terminator_re = _INLINE_SIGN  # fewer than its own, so that prose is skipped in long strides
    ruler: Any = parser.inline.ruler
    ruler.at("backticks", _recording(rules_inline.backtick, "code", "code_inline"))
    ruler.at("autolink", _recording(rules_inline.autolink, "links", "link_close"))
    ruler.at("html_inline", _recording(rules_inline.html_inline, "html", "html_inline"))
    ruler.at("entity", _recording(rules_inline.entity, "html", "text_special"))
    ruler.at("link", _recording_target(rules_inline.link, "["))
    ruler.at("image", _recording_target(rules_inline.image, "!["))
    return parser


_PARSER = _make_parser()
