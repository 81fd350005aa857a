"""markdown-it's state while it parses blocks, extended to record their offsets and to limit its own work."""

from bisect import bisect_left
from functools import cache
from typing import Any, Literal, NamedTuple

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.token import Token

from .. import heartbeat

MOST_LEVELS = 60
_STEPS_PER_LINE = 50  # a step is a look at one line; some hostile texts would take quadratic time
_SPARE_STEPS = 20_000


class Block(NamedTuple):
    """One of the parser's tokens. Of those that open or close something, only an outermost heading has offsets."""

    type: str
    tag: str = ""
    start: int = 0
    stop: int = 0
    content: str = ""  # of `inline` and `html_block`: text[start:stop], with spaces for the containers' marks


_bare = cache(Block)  # a long text has millions of these, of a few kinds


class TooComplex(Exception):
    """Parsing on would take too much time or memory."""


class State(StateBlock):
    """Turns each token into a Block while the parser still knows where the containers' marks end."""

    def __init__(self, text: str, parser: MarkdownIt, env: dict[str, Any], *, indents_code: bool) -> None:
        super().__init__(text, parser, env, [])
        self.blocks: list[Block] = []
        self.indents_code = indents_code
        self.open_components = 0  # of MDX
        self.open_fence_end = -1  # the line before which a fence last ended for want of its container
        self._steps_left = _SPARE_STEPS + _STEPS_PER_LINE * self.lineMax
        self._cell_start: int | None = None

    def spend(self, steps: int) -> None:
        heartbeat.beat()
        self._steps_left -= steps
        if self._steps_left < 0 or self.level >= MOST_LEVELS:
            raise TooComplex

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
