"""The blocks of a Markdown text, with their offsets."""

import re
from bisect import bisect_left
from typing import Any

from .block_state import Block, State, TooComplex
from .dialects import PARSER
from .fences import FRONT_MATTER
from .plain import indents_prose, is_program

_MOST_LINES = 2_000_000  # the parser keeps about 100 bytes for each
_WEB_PAGE = re.compile(r"\s*+<(?:!doctype html|html|\?xml)", re.IGNORECASE)


class Source:
    """A text as the parser needs it, without a byte order mark, carriage returns or NUL, and its blocks."""

    def __init__(self, original: str) -> None:
        self._skipped = int(original.startswith("\ufeff"))
        text = original[self._skipped :]
        self._joined = [match.start() - count for count, match in enumerate(re.finditer("\r\n", text))]
        self.text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\0", "\ufffd")
        self.is_program = is_program(self.text)
        self.env: dict[str, Any] = {}  # the parser keeps the links' definitions here
        self.blocks = self._parse()

    def original_span(self, start: int, stop: int) -> tuple[int, int]:
        """Where this span of `text` is in the text as it was given."""
        return (
            self._skipped + start + bisect_left(self._joined, start),
            self._skipped + stop + bisect_left(self._joined, stop),
        )

    def _parse(self) -> list[Block]:
        text = self.text
        if text.count("\n") > _MOST_LINES:
            return [Block("unparsed", "", 0, len(text))]
        indents_code = not (self.is_program or _WEB_PAGE.match(text) or indents_prose(text))
        state = State(text, PARSER, self.env, indents_code=indents_code)
        if front_matter := FRONT_MATTER.match(text):
            state.push_lines("front_matter", 0, front_matter.end())
        try:
            PARSER.block.tokenize(state, state.line, state.lineMax)
            state.take_tokens()
        except TooComplex:
            state.blocks.append(
                Block("unparsed", "", max((block.stop for block in state.blocks), default=0), len(text))
            )
        return state.blocks
