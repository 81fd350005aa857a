"""Where a text's markup is. markdown-it's own parse says what must be found."""

import re
from pathlib import Path
from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from pipeline.config.sections import Block
from pipeline.documents.markup import blanked, protected_spans, structure
from pipeline.documents.splitting import split

SHARED = Path(__file__).parents[3] / "shared"
REFERENCE = MarkdownIt("commonmark").enable("table")

MARKS = ["\n", "\n\n", "\r\n", "\r", " ", "    ", "\t", "\xa0", "\0", "\ufeff", "> ", "- ", "1. ", "# ", "---", "\\"]
MARKS += ["```", "~~~", "`", "*", "[", "](", ")", "![", "]: ", "[^a]: ", "|", "\n|-|-|\n", ": ", "<", ">", "&amp;"]
MARKS += ["<div>", "<Tab>", "</Tab>", "<!--", "-->", "$", "$$", "{", "}", "!!! note", ":::", "import 'a'", "word"]
UNTIDY = st.lists(st.sampled_from(MARKS), max_size=30).map("".join)

# Blocks in which every `secret` is code and every `word` is prose, and containers to nest them in.
LEAVES = [
    "A word, and a word.",
    "## A word",
    "```\nsecret\n\nsecret\n```",
    "~~~ sh\nsecret\n~~~",
    "word:\n\n    secret",
]
LEAVES += ["| word | word |\n|-|-|\n| word | word |", "$$\nsecret\n$$", "[secret]: secret.md", "<!-- secret -->"]
CONTAINERS = [("> ", "> "), ("- ", "  "), ("1. ", "   "), ("!!! note\n    ", "    "), (":::tip\n", "")]


def nested(container, blocks):
    first, later = container
    return first + "\n\n".join(blocks).replace("\n", f"\n{later}")


BLOCKS = st.recursive(
    st.sampled_from(LEAVES),
    lambda blocks: st.builds(nested, st.sampled_from(CONTAINERS), st.lists(blocks, min_size=1, max_size=3)),
    max_leaves=8,
)


def checked_split(text, characters):
    document = split(text, lambda piece: min(len(piece), characters), get_args(Block))
    assert document.join(document.pieces) == text
    return document


def assert_holds(parts, tokens, types):
    """That the words of all tokens of these types are in `parts`, in order."""
    words = iter(re.findall(r"\w+", " ".join(parts)))
    code = " ".join(token.content for token in tokens if token.type in types)
    assert all(word in words for word in re.findall(r"\w+", code)), code


def assert_code_is_safe(text):
    tokens = [own for token in REFERENCE.parse(text) for own in (token, *(token.children or ()))]
    assert_holds(checked_split(text, 80).separators, tokens, ("fence", "code_block"))
    assert_holds([text[slice(*span)] for span in protected_spans(text)], tokens, ("fence", "code_block", "code_inline"))


@pytest.mark.parametrize(
    ("kind", "text", "expected"),
    [
        ("code", "---\na: b\n---\nUse `a` or ``b ` c``, not \\`d\\`.", ["---\na: b\n---", "`a`", "``b ` c``"]),
        ("code", "> - Use `a\n>   b` here.", ["`a\n>   b`"]),
        ("code", "| a \\| `b` | `b` |\n|-|-|", ["`b`", "`b`"]),
        ("code", "![A `b`](c.png)", ["`b`"]),
        ("links", "[One](a.md 'b'), [two][c], [c] and [d].\n\n[c]: c.md", ["](a.md 'b')", "][c]", "[c]", "[c]: c.md"]),
        (
            "links",
            "See https://example.com/a_(b), or <me@example.com>.",
            ["https://example.com/a_(b)", "<me@example.com>"],
        ),
        (
            "html",
            'A <b class="c">bold</b> &amp; <Tip n={1 > 2} /> if a < b.',
            ['<b class="c">', "</b>", "&amp;", "<Tip n={1 > 2} />"],
        ),
        ("html", '!!! note "A title"\n    Press <kbd>Esc</kbd>.', ["!!! note ", "<kbd>Esc</kbd>"]),
        ("math", "From $5 to $6, $a_b$ or \\(c\\), not `$d$`.", ["$a_b$", "\\(c\\)"]),
        ("placeholders", "Hi {name}, {{ a.b }} has %d of 5% in $HOME.", ["{name}", "{{ a.b }}", "%d", "$HOME"]),
    ],
)
@pytest.mark.parametrize(("start", "line_end"), [("", "\n"), ("\ufeff", "\r\n")])
def test_protected_spans(kind, text, expected, start, line_end):
    text = start + text.replace("\n", line_end)
    assert [text[slice(*span)].replace(line_end, "\n") for span in protected_spans(text, [kind])] == expected


def test_structure_ignores_words_and_wrapping_but_no_markup():
    assert structure("# Teh end\n\nA *b*\nc.") == structure("# The end\n\nA *b* c d.")
    texts = [
        "a",
        "# a",
        "## a",
        "- a",
        "> a",
        "*a*",
        "`a`",
        "[a](b)",
        "<b>a",
        "<i>a",
        "a\n\nb",
        "a  \nb",
        "```\na\n```",
    ]
    assert len(set(map(structure, texts))) == len(texts)


@settings(max_examples=300)
@given(UNTIDY, st.integers(1, 40))
def test_any_text_has_orderly_spans_and_joins_again(text, characters):
    edges = [0, *(edge for span in protected_spans(text) for edge in span), len(text)]
    assert edges == sorted(edges)
    checked_split(text, characters)


@given(st.lists(BLOCKS, min_size=1, max_size=4), st.sampled_from(["\n", "\r\n"]))
def test_all_prose_and_no_code_goes_to_the_model(blocks, line_end):
    text = "\n\n## Next\n\n".join(["# Title", *blocks]).replace("\n", line_end)
    for prose in " ".join(checked_split(text, 60).pieces), blanked(text, protected_spans(text)):
        assert "secret" not in prose and prose.count("word") == text.count("word")


@pytest.mark.skipif(not (SHARED / "commonmark").exists(), reason="needs ../shared/commonmark")
def test_the_examples_of_commonmark():
    spec = (SHARED / "commonmark" / "spec.txt").read_text()
    examples = re.findall(r"^`{32} example\n(.*?)^\.$", spec.replace("→", "\t"), re.DOTALL | re.MULTILINE)
    assert len(examples) == 655
    for example in examples:
        assert_code_is_safe(example)


@pytest.mark.skipif(not (SHARED / "docs-tree").exists(), reason="needs ../shared/docs-tree")
def test_a_real_documentation_tree():
    for path in sorted((SHARED / "docs-tree").rglob("*.md")):
        # To plain CommonMark, an admonition's later paragraphs are code.
        assert_code_is_safe(re.sub(r"(?m)^!!! .*", "-   Note", path.read_text()))
        assert "```" not in "".join(checked_split(path.read_text(), 400).pieces)


@pytest.mark.parametrize("unit", ["> ", "- ", "[", "![", "*a ", "<Tab>\n    ", "!!! a\n", "{", "[^a]: ", "a\n: "])
def test_deep_nesting_overflows_no_stack(unit):
    text = unit * 1200 + "`code`"
    checked_split(text, 1000)
    assert "code" not in blanked(text, protected_spans(text))


def test_what_is_too_deep_to_parse_is_protected_and_still_rewritten():
    text = "One.\n\n" + "> " * 100 + "Two.\n\nThree."
    assert protected_spans(text) == [(4, len(text))] and checked_split(text, 1000).pieces == (text,)


def test_a_huge_paragraph_keeps_its_offsets():
    text = "Call `it` now.\n" * 2000
    assert [text[start:stop] for start, stop in protected_spans(text)] == ["`it`"] * 2000
