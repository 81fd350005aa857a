"""The blocks of a Markdown text with their offsets: markdown-it's parser, with rules for the common dialects."""

import re
from bisect import bisect_left
from functools import cache
from typing import Any, Literal, NamedTuple

from markdown_it import MarkdownIt, rules_block
from markdown_it.rules_block import StateBlock
from markdown_it.token import Token
from mdit_py_plugins.deflist import deflist_plugin
from mdit_py_plugins.footnote import footnote_plugin

from .. import heartbeat
from .fences import FRONT_MATTER
from .plain import indents_prose, is_program
from .syntax import TAG

_MOST_LINES = 2_000_000  # the parser keeps about 100 bytes for each
_MOST_LEVELS = 60
_STEPS_PER_LINE = 50  # a step is a look at one line; some hostile texts would take quadratic time
_SPARE_STEPS = 20_000
_LONGEST_MATCH = 20_000  # characters of a block that is found by a pattern

# By type of block: how it starts, and the rest, up to the end of a line.
_DELIMITED = [
    (name, re.compile(start), re.compile(rf"{start}{rest}[ \t]*+(?=\n|\Z)", re.DOTALL))
    for name, start, rest in (
        ("math_block", r"\$\$", r"(?:[^$`\n]|\$(?!\$)|\n(?![ \t]*\n))++\$\$(?: *\([^()\n]*\))?"),
        ("math_block", r"\\\[ *\n", r".*?\\\]"),
        ("math_block", r"\\begin\{((?:equation|align|gather|multline|eqnarray)\*?)\}", r".*?\\end\{\1\}"),
        ("shortcode_block", r"\{(?:%-?|\{<) *highlight\b", r".*?(?:endhighlight *-?%|/ *highlight *>\})\}"),
        # MDX's statements end at a blank line, unless an indented line or a closing bracket follows.
        (
            "esm",
            r"""(?:import (?:["'{]|[^\n]{1,200} from ["'])|export (?:const|let|var|default|function|async|[{*]) ?)""",
            r"(?:[^\n]|\n(?![ \t]*(?:\n|\Z))|\n\s*\n(?=[ \t]+\S|[)}\]]))*+",
        ),
    )
]
_COMPONENT = re.compile(r"</?(?:[A-Z][a-z]|>)")
_TAGS = re.compile(rf"(?:{TAG.pattern}[ \t]*+)++(?=\n|\Z)")
_WEB_PAGE = re.compile(r"\s*+<(?:!doctype html|html|\?xml)", re.IGNORECASE)
_FENCE = re.compile(r"`{3,}+(?!.*`)|~{3,}+")
_RAW_HTML = re.compile(r"<(?:[!?]|(?:script|pre|style|textarea)\b)", re.IGNORECASE)
# What opens an admonition, a tab or a container. The rest of the line is its title.
_MARKER = re.compile(
    r"""(?P<indents>(?:!!!|\?\?\?\+?) *[a-zA-Z][\w-]*+(?:[\w -]*+(?="))?|===[+!]? +(?="))"""
    r"|:{3,}+ *(?:[\w.-]++|\{[^{}]*+\})?|/{3,}+(?: *[\w-]++(?= *\||$)|$)"
)


class Block(NamedTuple):
    """One of the parser's tokens. Of those that open or close something, only an outermost heading has offsets."""

    type: str
    tag: str = ""
    start: int = 0
    stop: int = 0
    content: str = ""  # of `inline` and `html_block`: text[start:stop], with spaces for the containers' marks


_bare = cache(Block)  # a long text has millions of these, of a few kinds


class _TooComplex(Exception):
    """Parsing on would take too much time or memory."""


class Source:
    """A text as the parser needs it, without a byte order mark, carriage returns or NUL, and its blocks."""

    def __init__(self, original: str) -> None:
        self._skipped = int(original.startswith("\ufeff"))
        text = original[self._skipped :]
        self._joined = [match.start() - count for count, match in enumerate(re.finditer("\r\n", text))]
        self.text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\0", "\ufffd")
        self.is_program = is_program(self.text)
        self.env: dict[str, Any] = {}  # the parser keeps the links' definitions here
        self.blocks: list[Block] = []
        try:
            self._parse()
        except _TooComplex:
            done = max((block.stop for block in self.blocks), default=0)
            self.blocks.append(Block("unparsed", "", done, len(self.text)))

    def original_span(self, start: int, stop: int) -> tuple[int, int]:
        """Where this span of `text` is in the text as it was given."""
        return (
            self._skipped + start + bisect_left(self._joined, start),
            self._skipped + stop + bisect_left(self._joined, stop),
        )

    def _parse(self) -> None:
        first_line = 0
        if front_matter := FRONT_MATTER.match(self.text):
            self.blocks.append(Block("front_matter", "", 0, front_matter.end()))
            first_line = front_matter[0].count("\n") + 1
        if self.text.count("\n") > _MOST_LINES:
            raise _TooComplex
        state = _State(self)
        _PARSER.block.tokenize(state, first_line, state.lineMax)
        state.take_tokens()


class _State(StateBlock):
    """Turns each token into a Block while the parser still knows where the containers' marks end."""

    def __init__(self, source: Source) -> None:
        super().__init__(source.text, _PARSER, source.env, [])
        self.blocks = source.blocks
        self.indents_code = not (source.is_program or _WEB_PAGE.match(self.src) or indents_prose(self.src))
        self.open_components = 0
        self.open_fence_end = -1  # the line before which a fence last ended for want of its container
        self._steps_left = _SPARE_STEPS + _STEPS_PER_LINE * self.lineMax
        self._cell_start: int | None = None

    def spend(self, steps: int) -> None:
        heartbeat.beat()
        self._steps_left -= steps
        if self._steps_left < 0 or self.level >= _MOST_LEVELS:
            raise _TooComplex

    def line_start(self, line: int) -> int:
        return self.eMarks[line - 1] + 1 if line else 0

    def text_start(self, line: int) -> int:
        """Past the line's indentation and its containers' marks."""
        return self.bMarks[line] + self.tShift[line]

    def line_text(self, line: int) -> str:
        return self.src[self.text_start(line) : self.eMarks[line]]

    def push(self, ttype: str, tag: str, nesting: Literal[-1, 0, 1]) -> Token:
        self.take_tokens()  # a rule fills in a token before it pushes the next
        return super().push(ttype, tag, nesting)

    def push_lines(self, ttype: str, line: int, stop: int) -> Token:
        """A block from `line` to the end of the line that holds the offset `stop`."""
        self.line = bisect_left(self.eMarks, stop, line) + 1
        token = self.push(ttype, "", 0)
        token.map = [line, self.line]
        return token

    def take_tokens(self) -> None:
        self.blocks.extend(map(self._block, self.tokens))
        self.tokens.clear()

    def tokenize_indented(self, line: int, end: int, indent: int) -> None:
        """Parse the lines that have this indentation as if they had none."""
        outer = self.blkIndent
        self.blkIndent = indent
        self.level += 1
        self.md.block.tokenize(self, line, end)
        self.level -= 1
        self.blkIndent = outer

    def _block(self, token: Token) -> Block:
        if token.type == "tr_open" and token.map:
            self._cell_start = self.text_start(token.map[0])
        elif token.type == "tr_close":
            self._cell_start = None
            self.spend(0)
        if token.type == "heading_open" and token.map and not token.level:
            start, stop = self.line_start(token.map[0]), self.eMarks[token.map[1] - 1]
            return Block(token.type, token.tag, start, stop)
        if token.nesting or not token.map:
            return _bare(token.type, token.tag)
        first, end = token.map
        if token.type == "inline":
            start, content = self._located(token.content, first)
            return Block("inline", "", start, start + len(content), content)
        if token.type == "html_block":
            start = self.text_start(first)
            content = self.line_text(first) + "".join(map(self._continuation, range(first + 1, end)))
            return Block("html_block", "", start, start + len(content), content)
        if token.type == "marker":
            return Block("marker", token.markup, self.text_start(first), self.text_start(first) + len(token.markup))
        return Block(token.type, token.info.strip(), self.line_start(first), self.eMarks[end - 1], token.content)

    def _located(self, content: str, line: int) -> tuple[int, str]:
        """Where the content starts, and the content at its length in the source."""
        if self._cell_start is not None:
            content = content.replace("|", "\\|")  # the parser has taken these escapes off
            start = self.src.index(content, self._cell_start)
            self._cell_start = start + len(content)
            self._steps_left -= not content  # the parser fills short rows up, however wide the header is
            return start, content
        first = content.partition("\n")[0]
        start = self.src.rindex(first, self.line_start(line), self.eMarks[line])
        later = range(line + 1, line + 1 + content.count("\n"))
        return start, (first + "".join(map(self._continuation, later))).rstrip(" \t")

    def _continuation(self, line: int) -> str:
        return "\n" + self.line_text(line).rjust(self.eMarks[line] - self.line_start(line))


def _count_step(state: _State, line: int, end: int, silent: bool) -> bool:
    state.spend(1)
    return False


def _indented_prose(state: _State, line: int, end: int, silent: bool) -> bool:
    """Indentation makes no code in plain text or in an MDX component, and an indented fence is still a fence."""
    if not state.is_code_block(line):
        return False
    if state.indents_code and not state.open_components and not _FENCE.match(state.line_text(line)):
        return False
    state.tokenize_indented(line, end, state.sCount[line])
    return True


def _fence(state: _State, line: int, end: int, silent: bool) -> bool:
    marks = _FENCE.match(state.src, state.text_start(line), state.eMarks[line])
    if not marks or state.is_code_block(line):
        return False
    is_bare = marks[0] == state.line_text(line).rstrip()
    if is_bare and marks[0][0] == "~" and _is_ornament(state, line, len(marks[0])):
        return False
    if silent:
        return True
    if is_bare and line == state.open_fence_end:  # the writer left the container's mark off the closing line
        state.push_lines("fence", line, marks.end())
        return True
    rules_block.fence(state, line, end, False)
    if state.tokens[-1].content.count("\n") == state.line - line - 1:
        state.open_fence_end = state.line
    return True


def _is_ornament(state: _State, line: int, width: int) -> bool:
    """Tildes may underline a title, as in reStructuredText, or stand alone as a horizontal rule."""
    title = state.src[state.line_start(line - 1) : state.eMarks[line - 1]].strip() if line else ""
    if len(title) > 3 and title[0] != "~" and title[-1] not in ":." and 0 <= width - len(title) <= 2:
        return True
    return state.isEmpty(line + 1) and state.src.find("~~~", state.eMarks[line]) < 0


def _delimited(state: _State, line: int, end: int, silent: bool) -> bool:
    start = state.text_start(line)
    for name, opening, whole in _DELIMITED:
        if opening.match(state.src, start):
            limit = min(state.eMarks[end - 1], start + _LONGEST_MATCH)
            if match := whole.match(state.src, start, limit):
                state.push_lines(name, line, match.end())
                return True
            state.spend((limit - start) // 20)
    return False


def _components(state: _State, line: int, end: int, silent: bool) -> bool:
    """A line of MDX tags. Unlike after HTML, Markdown goes on in the very next line."""
    start = state.text_start(line)
    if not _COMPONENT.match(state.src, start):
        return False
    tags = _TAGS.match(state.src, start, min(state.eMarks[end - 1], start + _LONGEST_MATCH))
    if tags and not silent:
        for tag in TAG.findall(tags[0]):
            change = -1 if tag.startswith("</") else 0 if tag.endswith("/>") else 1
            state.open_components = max(0, state.open_components + change)
        state.push_lines("html_block", line, tags.end())
        state.take_tokens()
    return bool(tags)


def _html(state: _State, line: int, end: int, silent: bool) -> bool:
    """A fence ends a block of HTML: people leave out the blank line after `<details>`."""
    if not rules_block.html_block(state, line, end, silent):
        return False
    if not silent:
        if not _RAW_HTML.match(state.src, state.text_start(line)):
            last = state.line
            state.line = next((at for at in range(line + 1, last) if _FENCE.match(state.line_text(at))), last)
            state.spend(last - state.line)
            state.tokens[-1].map = [line, state.line]
        state.take_tokens()
    return True


def _marker(state: _State, line: int, end: int, silent: bool) -> bool:
    marker = _MARKER.match(state.src, state.text_start(line), state.eMarks[line])
    if not marker or state.is_code_block(line):
        return False
    if silent:
        return True
    state.push_lines("marker", line, marker.end()).markup = marker[0]
    state.push_lines("inline", line, marker.end()).content = state.src[marker.end() : state.eMarks[line]].strip()
    state.take_tokens()
    if marker["indents"]:
        state.tokenize_indented(line + 1, end, state.blkIndent + 4)
    return True


def _make_parser() -> MarkdownIt:
    parser = MarkdownIt("commonmark", {"inline_definitions": True, "maxNesting": 2 * _MOST_LEVELS}).enable("table")
    parser.use(footnote_plugin, inline=False, move_to_end=False).use(deflist_plugin)
    parser.validateLink = lambda url: True  # type: ignore[method-assign]  # nothing is rendered
    ruler: Any = parser.block.ruler  # its types don't know that each rule is given a _State
    interrupts = {"alt": ["paragraph", "reference", "blockquote", "list"]}
    ruler.before("table", "count_step", _count_step, interrupts)
    ruler.before("code", "indented_prose", _indented_prose)
    ruler.at("fence", _fence, interrupts)
    ruler.after("fence", "delimited", _delimited)
    ruler.after("fence", "marker", _marker, interrupts)
    ruler.before("html_block", "components", _components, interrupts)
    ruler.at("html_block", _html, {"alt": ["paragraph", "reference", "blockquote"]})
    return parser


_PARSER = _make_parser()
