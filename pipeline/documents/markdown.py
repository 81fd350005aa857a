"""Which parts of a Markdown document are prose. The others needn't go to the model."""

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from ..config.sections import Block
from .blocks import Source
from .markup import Markup, Span, blanked, merged

LETTER_OR_DIGIT = re.compile(r"[^\W_]")

_CODE: dict[str, Block] = {"front_matter": "front_matter", "fence": "code_fences", "code_block": "indented_code"}
_MARKUP = ("definition", "esm", "math_block", "shortcode_block")
_IMAGE_TEXT = re.compile(r"!\[[^\[\]\0]++(?=\0)")


class Prose(NamedTuple):
    spans: list[Span]  # the stretches between the blocks that pass through
    words: str  # the document, with NUL in place of markup that is no reason to send a piece
    is_markdown: bool = False


def prose_of(text: str, pass_through: Collection[Block]) -> Prose:
    markup = Markup(text)
    source = markup.source
    kinds = set(pass_through) - ({"markup"} if source.is_program else set())
    words = _without_markup(text, markup) if "markup" in kinds else text
    spans = []
    done = int(text.startswith("\ufeff"))
    for kind, (start, stop) in _other_blocks(source, words):
        if kind in kinds:
            spans.append((done, max(done, start)))
            done = stop
    return Prose([*spans, (done, len(text))], words, is_markdown=not source.is_program)


def _without_markup(text: str, markup: Markup) -> str:
    """Blocks of code stay: a job that doesn't pass them through wants them rewritten."""
    code = {(block.start, block.stop) for block in markup.source.blocks if block.type in _CODE}
    spans = merged(span for spans in markup.spans.values() for span in spans if span not in code)
    words = blanked(text, (markup.source.original_span(*span) for span in spans))
    return _IMAGE_TEXT.sub(lambda image: "\0" * len(image[0]), words)


def _other_blocks(source: Source, words: str) -> Iterator[tuple[Block, Span]]:
    """The blocks that may pass through, as whole lines."""
    lists = 0  # how many are open: an item of markup alone stays, or its list would fall into lone lines
    previous = ""
    for block in source.blocks:
        lists += (block.type == "list_item_open") - (block.type == "list_item_close")
        is_paragraph = previous == "paragraph_open" and not lists
        if block.type in _CODE or block.type in _MARKUP:
            yield _CODE.get(block.type, "markup"), source.original_span(block.start, block.stop)
        elif block.type == "html_block" or is_paragraph or previous == "marker":  # the last is a container's title
            line_start, stop = source.original_span(source.text.rfind("\n", 0, block.start) + 1, block.stop)
            start, _ = source.original_span(block.start, block.stop)  # past the marks of a list
            if "\0" in words[line_start:stop] and not LETTER_OR_DIGIT.search(words, start, stop):
                yield "markup", (line_start, stop)
        previous = block.type
