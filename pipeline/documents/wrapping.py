"""What a chat model does to a text's two ends: it wraps the text in a fence, and drops the white space there."""

import re

from .splitting import SplitDocument

_FENCE_LINE = re.compile(r"^[ \t]*+(?:```|~~~)", re.MULTILINE)
_OPENING = re.compile(r"(`{3,}+|~{3,}+)[^`\n]*+\n")


def has_fence(text: str) -> bool:
    return bool(_FENCE_LINE.search(text))


def unwrapped(reply: str, source: str) -> str:
    """Without a fence around all of it, unless that is the source's own."""
    text = reply.strip()
    opening = _OPENING.match(text)
    if not opening or not text.endswith(opening[1]):
        return reply
    inside = text[opening.end() :].rstrip(opening[1][0]).rstrip()
    # Further fence lines that the source lacks show several blocks, with prose between them.
    fences, own = len(_FENCE_LINE.findall(inside)), len(_FENCE_LINE.findall(source))
    is_wrapped = fences == own or (fences < own and not _FENCE_LINE.match(source.lstrip()))
    return inside if is_wrapped else reply


def with_edges_of(source: str, reply: str) -> str:
    """With the source's white space at both ends, and its kind of line ends."""
    before, text, after = source.partition(source.strip())
    return SplitDocument((text,), (before, after)).join([reply]) if reply.strip() else reply
