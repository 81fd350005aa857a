"""Splitting a document into pieces, and joining them again."""

from datetime import date
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.config.fields import PromptTemplates
from pipeline.config.sections import Chunking, Prompt
from pipeline.documents.splitting import split
from pipeline.rewrite.prompts import PromptEncoder

from ..tiny import TEXTS, make_tokenizer

BOTH = Chunking().pass_through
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


def pieces(text, characters, pass_through=BOTH):
    return list(split(text, lambda piece: min(len(piece), characters), pass_through).pieces)


@pytest.mark.parametrize("kind", ["bytes", "spaces"])
def test_pieces_fit_and_join_to_the_document_byte_for_byte(kind):
    templates = PromptTemplates.parse(None, "{text}", ["text"], "text")
    encoder = PromptEncoder(make_tokenizer(pieces=kind), Prompt(user="{text}"), templates, date.today())

    @given(DOCUMENTS, st.integers(1, 60), st.sets(st.sampled_from(BOTH)))
    def check(text, most, pass_through):
        document = split(text, partial(encoder.fitting, tokens=most), pass_through)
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
    assert pieces(text, 1000) == expected
    assert pieces(text, 1000, ()) == [text.removeprefix("\ufeff").strip()]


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
