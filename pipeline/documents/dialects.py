"""The parser of blocks: CommonMark's, with rules for MDX, MkDocs, math and what people really write.

Each rule says whether its block starts at `line`. Unless it is `silent`, it also takes that block.
"""

import re
from typing import Any

from markdown_it import MarkdownIt, rules_block
from mdit_py_plugins.deflist import deflist_plugin
from mdit_py_plugins.footnote import footnote_plugin

from .block_state import MOST_LEVELS, State
from .fences import tildes_underline
from .syntax import TAG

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
_FENCE = re.compile(r"`{3,}+(?!.*`)|~{3,}+")
_RAW_HTML = re.compile(r"<(?:[!?]|(?:script|pre|style|textarea)\b)", re.IGNORECASE)
# What opens an admonition, a tab or a container. The rest of the line is its title.
_MARKER = re.compile(
    r"""(?P<indents>(?:!!!|\?\?\?\+?) *[a-zA-Z][\w-]*+(?:[\w -]*+(?="))?|===[+!]? +(?="))"""
    r"|:{3,}+ *(?:[\w.-]++|\{[^{}]*+\})?|/{3,}+(?: *[\w-]++(?= *\||$)|$)"
)


def _count_step(state: State, line: int, end: int, silent: bool) -> bool:
    state.spend(1)
    return False


def _indented_prose(state: State, line: int, end: int, silent: bool) -> bool:
    """Indentation makes no code in plain text or in an MDX component, and an indented fence is still a fence."""
    if not state.is_code_block(line):
        return False
    if state.indents_code and not state.open_components and not _FENCE.match(state.line_text(line)):
        return False
    state.tokenize_indented(line, end, state.sCount[line])
    return True


def _fence(state: State, line: int, end: int, silent: bool) -> bool:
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


def _is_ornament(state: State, line: int, width: int) -> bool:
    """Tildes may underline a title, or stand alone as a horizontal rule."""
    if line and tildes_underline(state.src[state.line_start(line - 1) : state.eMarks[line - 1]], width):
        return True
    return state.isEmpty(line + 1) and state.src.find("~~~", state.eMarks[line]) < 0


def _delimited(state: State, line: int, end: int, silent: bool) -> bool:
    start = state.text_start(line)
    for name, opening, whole in _DELIMITED:
        if opening.match(state.src, start):
            limit = min(state.eMarks[end - 1], start + _LONGEST_MATCH)
            if match := whole.match(state.src, start, limit):
                state.push_lines(name, line, match.end())
                return True
            state.spend((limit - start) // 20)
    return False


def _components(state: State, line: int, end: int, silent: bool) -> bool:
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


def _html(state: State, line: int, end: int, silent: bool) -> bool:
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


def _marker(state: State, line: int, end: int, silent: bool) -> bool:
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
    parser = MarkdownIt("commonmark", {"inline_definitions": True, "maxNesting": 2 * MOST_LEVELS}).enable("table")
    parser.use(footnote_plugin, inline=False, move_to_end=False).use(deflist_plugin)
    parser.validateLink = lambda url: True  # type: ignore[method-assign]  # nothing is rendered
    ruler: Any = parser.block.ruler  # its types don't know that each rule is given a State
    interrupts = {"alt": ["paragraph", "reference", "blockquote", "list"]}
    ruler.before("table", "count_step", _count_step, interrupts)
    ruler.before("code", "indented_prose", _indented_prose)
    ruler.at("fence", _fence, interrupts)
    ruler.after("fence", "delimited", _delimited)
    ruler.after("fence", "marker", _marker, interrupts)
    ruler.before("html_block", "components", _components, interrupts)
    ruler.at("html_block", _html, {"alt": ["paragraph", "reference", "blockquote"]})
    return parser


PARSER = _make_parser()
