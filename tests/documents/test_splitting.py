"""Splitting a document into pieces, and joining them again."""

from datetime import date
from functools import partial
from random import Random
from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.config.fields import PromptTemplates
from pipeline.config.sections import Block, Prompt
from pipeline.documents.splitting import split
from pipeline.rewrite.prompts import PromptEncoder

from ..tiny import TEXTS, make_tokenizer

ALL = get_args(Block)
TABLE = "| Item | Price |\n| --- | --- |\n| Tea. Hot | 2 |\n| Cake | 3 |"
MARKUP = [
    "\n",
    "\n\n",
    "\r\n",
    " ",
    "\t",
    "\xa0",
    "\x1c",
    "\ufeff",
    "```",
    "~~~",
    "---\n",
    "# ",
    "- ",
    ". ",
    "。",
    "<|end|>",
]
DOCUMENTS = st.lists(st.sampled_from([*MARKUP, TABLE, *TEXTS]) | st.text(max_size=8), max_size=25).map("".join)


def pieces(text, characters, pass_through=ALL, **options):
    return list(split(text, lambda piece: min(len(piece), characters), pass_through, **options).pieces)


@pytest.mark.parametrize("kind", ["bytes", "spaces"])
def test_pieces_fit_and_join_to_the_document_byte_for_byte(kind):
    templates = PromptTemplates.parse(None, "{text}", ["text"], "text")
    encoder = PromptEncoder(make_tokenizer(pieces=kind), Prompt(user="{text}"), templates, date.today())

    @given(
        DOCUMENTS,
        st.integers(1, 60),
        st.sets(st.sampled_from(ALL)),
        st.booleans(),
        st.sampled_from(["size", "paragraph"]),
    )
    def check(text, most, pass_through, markdown, by):
        document = split(text, partial(encoder.fitting, tokens=most), pass_through, markdown=markdown, by=by)
        assert document.join(document.pieces) == text
        assert document.join([f"\n {piece}\n\n" for piece in document.pieces]) == text
        for piece, tokens in zip(document.pieces, encoder.encode_text(document.pieces), strict=True):
            assert len(tokens) <= most or len(piece) == 1
        assert pass_through or not any(map(str.isalnum, "".join(document.separators)))

    check()


@pytest.mark.parametrize(
    ("most", "joint", "expected"),
    [
        (30, "\n\n", ["One.\n\nTwo.", "Three is long. Four too."]),
        (30, "\r\n\r\n", ["One. Two.", "Three is long. Four too."]),
        (30, "\n\n", ["The first part.", "# Next\n\nIts own text."]),
        (30, "\n\n", ["x = 1", "def f():\n    a = 1\n\n    b = 2"]),
        (30, "\n\n", ["The first part.", "Next\n----\n\nIts own text."]),
        (30, " ", ["it ends here.", "then more follows and more"]),
        (30, " ", ["It ends.", "Ask Dr. Who, e.g. on 3.5 days."]),
        (30, " ", ['He said "stop."', "Then a wrapped\nline went on."]),
        (25, "\n", ["1. First. Item", "2. Second. Item again"]),
        (len(TABLE) + 3, "\n", ["Prices. See", TABLE, "That is. All"]),
        (35, "\n", ["| Item | Price |\n| --- | --- |", "| Tea. Hot | 2 |\n| Cake | 3 |"]),
        (12, "", ["今日は晴れ。", "「明日は雨です。」", "あさっては雪、", "そのあとは晴れます。"]),
        (20, " ", ["यह एक वाक्य है।", "यह दूसरा वाक्य है।"]),
        (16, " ", ["วันนี้อากาศดี", "พรุ่งนี้ฝนตก"]),
        (5, "", ["e\u0301e\u0301", "e\u0301e\u0301"]),
    ],
)
def test_a_piece_ends_at_the_best_boundary(most, joint, expected):
    assert pieces(joint.join(expected), most) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("---\ntitle: A\n---\nOne.\n```py\nx\n\ny\n```\nTwo.", ["One.", "Two."]),
        ("\ufeff+++\r\na = 1\r\n+++\r\nOne.\r\n~~~\r\nx\r\n~~~\r\n", ["One."]),
        ("One.\n````\n```\nx\n```\n````\nTwo.", ["One.", "Two."]),
        ("- One\n  ```\n  x\n  ```\n> ```\n> y\n> ```\n- Two", ["- One", "- Two"]),
        ("One.\n```\nnever closed", ["One."]),
        ("Title\n~~~~~\nOne.", ["Title\n~~~~~\nOne."]),
        ("```x``` is inline.\nOne.", ["```x``` is inline.\nOne."]),
        ("---\n\nOne.\n\n---\n\nTwo.", ["---\n\nOne.\n\n---\n\nTwo."]),
        ("---\nOne.\n\n---\nTwo.", ["---\nOne.\n\n---\nTwo."]),
        ("\n---\n# A comment\ntitle: A\n---\nOne.", ["One."]),
        ("One.\n```md\n- ```\n> ```\nx\n```\nTwo.", ["One.", "Two."]),
        ("Title\n~~~~~\nOne.\n\nNext\n~~~~\nTwo.", ["Title\n~~~~~\nOne.\n\nNext\n~~~~\nTwo."]),
        ("Run:\n~~~~\nx\n~~~~\nOne.\n\nThen\n~~~~~~~~\ny\n~~~~~~~~\nTwo.", ["Run:", "One.\n\nThen", "Two."]),
        ("---\nAuthor(s): Jo\n---\nOne.", ["One."]),
        ("> ```\n> x\n```\n\nOne.", ["One."]),
        ("One.\n\n~~~\n\n```\nx\n```\nTwo.", ["One.\n\n~~~", "Two."]),
        ("```\nx\n```\n\n***\n\n```\ny\n```", []),
    ],
)
def test_code_and_front_matter_pass_through(text, expected):
    assert pieces(text, 1000) == pieces(text, 1000, markdown=False) == expected
    assert pieces(text, 1000, ()) == [text.removeprefix("\ufeff").strip()]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("- 1. > ```\n     > x\n     > ```\n\nOne.", ["One."]),
        ("One.\n\n> ```\n> left open\n\nTwo.\n\nThree.", ["One.", "Two.\n\nThree."]),
        ("- One\n  ```\n  left open\n- Two", ["- One", "- Two"]),
        ("Type this:\n\n    git stash\n\n\tgit pull\nTwo.", ["Type this:", "Two."]),
        ("usage:\n\n    tidy FILE", ["usage:"]),
        ("1. One\n\n   more\n\n       x = 1\n2. Two", ["1. One\n\n   more", "2. Two"]),
        ("<Steps>\n<Step n={1}>\n\n```\nx\n```\n\n</Step>\n</Steps>", []),
        ("<Note>\n    Mind `x`.\n</Note>", ["Mind `x`."]),
        ("import A from './a'\nexport const b = {\n  c: 1,\n\n  d: 2\n}\n\n# One\n\n<Ad />", ["# One"]),
        ("<details>\n<summary>One</summary>\n```\nx\n```\n</details>", ["<details>\n<summary>One</summary>"]),
        ("One.\n\n<!-- a note\n\nto self -->\n\n<script>\nlet a\n</script>\n\nTwo.", ["One.", "Two."]),
        ("[![Build](b.svg)](ci.html)\n\nSee [it][1].\n\n[1]: a.md\n", ["See [it][1]."]),
        ("One.\n\n$$\na = b\n$$\n\nTwo for $5 or $6.", ["One.", "Two for $5 or $6."]),
        ("!!! note\n    One.\n\n        x = 1\n\n    Then `y`.\n\nTwo.", ["One.", "Then `y`.\n\nTwo."]),
        ('=== "On a laptop"\n\n    ```\n    x\n    ```', ['=== "On a laptop"']),
        (":::tip\nOne.\n:::\n\n::: shop.Cart\n    :members:", ["One."]),
        ("{% include foot.html %}\n\nDear {{ name }},", ["Dear {{ name }},"]),
        ("## `MAX_SIZE`\n\n- `a`\n- <https://example.com>", []),
        ("- One\n- `a`\n- Two\n\n| `b` | Three |\n|-|-|", ["- One\n- `a`\n- Two\n\n| `b` | Three |\n|-|-|"]),
    ],
)
@pytest.mark.parametrize(("start", "line_end"), [("", "\n"), ("\ufeff", "\r\n")])
def test_only_the_prose_of_markdown_goes_to_the_model(text, expected, start, line_end):
    assert pieces(start + text.replace("\n", line_end), 1000) == [piece.replace("\n", line_end) for piece in expected]


@pytest.mark.parametrize(
    "text",
    [
        "TERMS\n\n    The tenant pays the rent each month.\n\n    (a) late fees apply",
        "Dear Sam,\n\n\tThank you for the parcel.",
        "def f(a):\n    b = a\n\n    return {b}\n\n{c}",
        "<html>\n<body>\n\n    <p>One.</p>",
    ],
)
def test_the_indentation_of_plain_text_or_a_program_makes_no_code(text):
    assert text.endswith(pieces(text, 1000)[-1]) and len(pieces(text, 1000)) == 1


def test_each_kind_of_block_passes_through_on_its_own():
    blocks = {
        "front_matter": "---\na: b\n---",
        "code_fences": "```\nc\n```",
        "indented_code": "    d",
        "markup": "<hr>",
    }
    text = "\n\n".join(blocks.values())
    for kind, block in blocks.items():
        assert pieces(text, 1000, blocks.keys() - {kind}) == [block.strip()]


def test_without_markdown_the_pieces_are_those_of_the_first_release():
    text = "One:\n\n    x\n\n<hr>\n\n> ```\n> left open\n\nTwo."
    assert pieces(text, 1000, markdown=False) == ["One:\n\n    x\n\n<hr>"]
    assert split(text, len, ALL, markdown=False).mended("# One", "") == ""


RENT = "The rent is due on the first day of each month, and is paid to the landlord's account."
KEYS = "Keys are handed back when the lease ends. A lost one costs what the locksmith asks."


@pytest.mark.parametrize(
    ("piece", "rewrite", "expected"),
    [
        ("## Instalation", "Installation", "## Installation"),
        ("## Instalation ##", "**Installation**", "## Installation ##"),
        ("Usage\n=====", "Utilisation", "Utilisation\n====="),
        ("## Usage", "", None),
        ("## Usage", "Please provide the text.", None),
        ("## Usage", "## Usage\n\nCall it.", None),
        ("## Usage\n\nLike so:", "Nothing to mend.", None),
        ("Or:", "Here is the corrected text: Or:", None),
        ("Or:", RENT, None),
        ("Or else teh long way:", "Or else the long way:", "Or else the long way:"),
        (f"# Rent\n\n{RENT}\n\n## Keys\n\n{KEYS}", f"{RENT}\n\n{KEYS}", f"# Rent\n\n{RENT}\n\n## Keys\n\n{KEYS}"),
        (f"{RENT}\n\n## Teh keys\n\n{KEYS}", f"{RENT}\n\nThe keys\n\n{KEYS}", f"{RENT}\n\n## The keys\n\n{KEYS}"),
        (f"# Rent\n\n{RENT} {KEYS}\n\n## Next", f"# Rent\n\n{RENT}", f"# Rent\n\n{RENT}\n\n## Next"),
        (f"# Rent\n\n{RENT} {KEYS}", '{"due": 1}', '{"due": 1}'),
        (f"{RENT} {KEYS}\n\nFor example:", f"{RENT} {KEYS}", f"{RENT} {KEYS}\n\nFor example:"),
        (f"{RENT} {KEYS}\n\nFor example:", f"{RENT} {KEYS} For example.", f"{RENT} {KEYS} For example."),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_heading_or_a_lone_line_is_not_lost(piece, rewrite, expected):
    document = split(f"{piece}\n\n```\nx\n```", len, ALL)
    assert document.pieces == (piece,) and document.mended(piece, rewrite) == expected


def test_a_short_document_and_a_program_take_any_rewrite():
    assert split("Explain rent.", len, ALL).mended("Explain rent.", f"{RENT}\n\n{KEYS}") == f"{RENT}\n\n{KEYS}"
    assert split("# Set a\na = 1", len, ALL).mended("# Set a\na = 1", "a = 1") == "a = 1"


def test_rewrites_take_a_windows_documents_line_endings():
    windows, mixed = (split(text, lambda piece: min(len(piece), 4)) for text in ("a\r\nb\r\n\r\nc", "a\nb\r\n\r\nc"))
    assert windows.join(["A\nB", "C\r\nD"]) == "A\r\nB\r\n\r\nC\r\nD"
    assert mixed.join(["A\nB", "C"]) == "A\nB\r\n\r\nC"


@pytest.mark.parametrize("unit", ["a", "word ", "A line.\n", "| a |\n", "語", "a\n\n" + "b" * 400, "a" + " " * 5000])
def test_each_character_is_measured_only_a_few_times(unit):
    text = unit * (50_000 // len(unit))
    measured = []

    def fit(piece):
        measured.append(len(piece))
        return min(len(piece), 300)

    split(text, fit)
    assert sum(measured) < 5 * len(text)


def test_by_paragraph_a_heading_stays_with_its_text_and_boilerplate_is_one_piece_anywhere():
    notice = "All rights reserved. Ask us first."
    assert pieces(f"# Title\n\nOne.\n\n{notice}\n\n- a\n\n  b", 99, by="paragraph") == [
        "# Title\n\nOne.",
        notice,
        "- a\n\n  b",
    ]
    indented = "    The tenant shall pay the rent each month.\r\n\r\n    " + notice
    assert pieces(indented, 99, by="paragraph")[-1] == notice


@pytest.mark.parametrize("joint", ["\n\n", " "], ids=["paragraphs", "one long paragraph"])
def test_by_paragraph_an_edit_changes_only_the_pieces_near_it(joint):
    random = Random(0)
    parts = [f"Party {at} shall pay {'very ' * random.randrange(9)}soon." for at in range(300)]
    before = set(pieces(joint.join(parts), 400, by="paragraph"))
    counts = []
    for at in range(0, 300, 3):
        change = [[f"{parts[at]} And a good deal more than that."], ["This is new.", parts[at]], []][at // 3 % 3]
        after = pieces(joint.join([*parts[:at], *change, *parts[at + 1 :]]), 400, by="paragraph")
        counts.append(len(set(after) - before))
    assert max(counts) <= (1 if joint == "\n\n" else 3) and sum(counts) < 1.5 * len(counts)
