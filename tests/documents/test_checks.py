"""The flags that the checks raise for a rewrite."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline import JobError
from pipeline.config.fields import PromptTemplates
from pipeline.config.job import EngineSettings
from pipeline.config.sections import Checks
from pipeline.documents import checks, markup_checks
from pipeline.documents.checks import FLAGS, Checker

from ..tiny import TEXTS

COLUMNS = ["text", "old"]
NO_LENGTH = {"min_length_ratio": None, "max_length_ratio": None}
RENAMED = {"forbidden": r"\b{old}\b", "required": r"^def \p{Ll}{3,}"}


def flags(source, rewrite, settings=None, prompt="{text}", **fields):
    section = EngineSettings(model={"name": "unused"}, prompt={"user": prompt}, checks=settings).checks
    templates = replace(PromptTemplates.parse(None, prompt, COLUMNS, "text"), checked=section.fields(COLUMNS))
    checker = Checker(section, templates)
    fields = {"text": source, **fields}
    return " ".join([*checker.piece_flags(source, rewrite, fields), *checker.document_flags(rewrite, fields)])


@pytest.mark.parametrize(
    ("source", "rewrite", "expected"),
    [
        ("Pay $1,500.00 in thirty (30) days.", "Pay 1500 dollars in 30 days.", ""),
        ("Wait 21 days or three weeks.", "Wait twenty-one days or 3 weeks.", ""),
        ("Pay, then leave.", "1. Pay.\n2. Leave.", ""),
        ("٣ أيام", "3 days", ""),
        ("Pay 1.5% of it.", "Pay 15% of it.", "number_lost number_invented"),
        ("Pay 40 of 50.", "Pay 40.", "number_lost"),
        ("From the 3rd day of March, 2025.", "From 2025-03-03.", ""),
        ("By Sept. 30, 2025 or 25/12/2025.", "By 30 September 2025 or December 25th, 2025.", ""),
        ("By March 3, 2025.", "By May 3, 2025.", "date_lost date_invented"),
        ("By 03/04/2025.", "By 04/03/2025.", "date_lost date_invented"),
        ("Until June 2030.", "Until then.", "date_lost"),
        ("See [this](https://example.com/a1).", "See https://example.com/a1.", ""),
        ("See https://example.com/a1", "See https://example.com/a2", "url_lost url_invented"),
        ("请看https://example.com/a。", "见https://example.com/a吧", ""),
        ("Write to Help@example.com.", "Mail help@example.com", ""),
        ("Write to us.", "Write to a1@example.com.", "email_invented"),
        ("Teh end.", "Sure! The end.", "preamble"),
        ("Teh end.", "Here's the corrected text:\n\nThe end.", "preamble"),
        ("Here are teh rules: none.", "Here are the rules: none.", ""),
        ("Teh end.", "I'm sorry, but I can't help with that.", "refusal"),
        ("Teh end.", "I'm sorry for that, but I can't.", "refusal"),
        ("At 09:00, pay 1.50 or .5% of 1 000 000.", "At 9, pay 1,5 or 0.5% of 1 million.", ""),
        ("Two thousand and five, on the twenty-first.", "2,005, on the 21st.", ""),
        ("Items 1,2,3: (1) ½ m2, (2) CO2.", "**1.** Items 1, 2, 3: 1/2 m², CO₂.", ""),
        ("Pay 5 million.", "Pay 5 billion.", "number_lost number_invented"),
        ("Wait 100 days.", "Wait one hundred twenty days.", "number_lost"),
        ("It is -5 now.", "It is 5 now.", "number_lost number_invented"),
        ("-5 is low.", "5 is low.", "number_lost number_invented"),
        ("Let x = -5, y (-6), 10 -20.", "Let x=-5, y\n-6, 10-20.", ""),
        ("The figure 1,500 is 5m high.", "The amount 1500 is 5 metres high.", ""),
        ("A figure 5 million.", "A figure 5 billion.", "number_lost number_invented"),
        ("Pay $5m.", "Pay $5b.", "number_lost number_invented"),
        ("For one (1) year and two (2) days.", "For one year and some days.", "number_lost"),
        ("See section 1.10.", "See section 1.1.", "number_lost number_invented"),
        ("On march 3,2024 or 4 Febuary 2025.", "On March 3, 2024 or 4 February 2025.", ""),
        ("On 03/04/2025 or 5/6/25.", "On March 4, 2025 or 5-Jun-2025.", ""),
        ("From 1 March 2024 to 5 March 2024.", "From 1 to 5 March 2024.", ""),
        ("Pay 3 by March 3, 2025.", "Pay 3 by May 3, 2025.", "date_lost date_invented"),
        ("Rule 5 may apply.", "Rule 5 can apply.", ""),
        ("See [a](HTTP://Example.com/a),or www.example.org", "See [a](http://example.com/a), or example.org", ""),
        ("See example.com/terms", "See example.org/terms", "url_lost url_invented"),
        ("Ask josé@example.com", "Ask andré@example.com", "email_lost email_invented"),
        ("ok, lets go", "Okay, let's go.", ""),
        ("The revised budget shall be big.", "The revised budget is big.", ""),
        ("These rules apply: none.", "Here are the rules: none.", ""),
        ("Im sorry but i cant come", "I'm sorry, but I can't come.", ""),
        ("Sure, we pay teh rent.", "Here is the corrected text:\nSure, we pay the rent.", "preamble"),
        ("Rules: none.", "Here are the shorter rules:\nRules: none.", "preamble"),
        ("Teh end.", "Plain English version:\nThe end.", "preamble"),
        ("Teh end.", "The end.\n\nLet me know if you need more!", "preamble"),
        ("Teh end.", "Unfortunately, I am unable to complete this.", "refusal"),
        ("I cannot help it, she siad.", "I cannot help it, she said.", ""),
        ("We open on 9. June 2032.", "We open on June 9, 2032.", ""),
        ("We open on 9. 6. 2032.", "We open on 9 June 2032.", ""),
        ("We open on 9. June 2032.", "We open on 9. July 2032.", "date_lost date_invented"),
        ("See step 9. June 3 is next.", "See step 9, and June 3 is next.", ""),
        ("It cost 7 lakh.", "It cost 7 crore.", "number_lost number_invented"),
        ("It cost 7 lakhs, then 1.2 crore.", "It cost 7,00,000, then 12 million.", ""),
        ("It cost two lakh.", "It cost 200,000.", ""),
        ("We sold 48.250 or 1.200.000 tins.", "We sold 48,250 or 1,200,000 tins.", ""),
        ("Add 0.250 litres.", "Add 250 litres.", "number_lost number_invented"),
        ("Use `colour_mpa` here.", "Use `colour_map` here.", "code_changed"),
        ("Use `tidy` here.", "Use tidy here.", "code_changed"),
        ("Use `tidy`, as `tidy` sorts.", "Use `tidy`, as it sorts.", ""),
        ("Use `tidy`, as `tidy` sorts.", "Use `tidy`, as `tiny` sorts.", "code_changed"),
        ("Use `git\nadd` on teh list.", "Use ``git add`` on the `list`.", ""),
        ("Run:\n```\nmkdri a\n```", "Run:\n```\nmkdir a\n```", "code_changed"),
        ("So $a+b$ holds.", "So $a-b$ holds.", "code_changed"),
        ("See [this](../setpu.md).", "See [this](../setup.md).", "link_changed"),
        ("See ![a map](img/mpa.png).", "See ![a map](img/map.png).", "link_changed"),
        ("See [this](#teh-end).", "See [this](#the-end).", "link_changed"),
        ("See [this][teh end].", "See [this][the end].", "link_changed"),
        ('See <a href="teh.html">this</a>.', 'See <a href="the.html">this</a>.', "link_changed"),
        ("See the end.", "See [the end](end.md).", "link_changed"),
        ('See [teh end](a.md "Teh end") or [b](b.md).', 'See [b](b.md) or [the end](a.md "The end").', ""),
        ("Hello {frist_name}.", "Hello {first_name}.", "placeholder_changed"),
        ("Hello {{ user.nmae }}.", "Hello {{ user.name }}.", "placeholder_changed"),
        ("Saved %s.", "Saved it.", "placeholder_changed"),
        ("Saved %d files to %s.", "In %s are %d files.", "placeholder_changed"),
        ("Saved %(n)d to ${HOME}.", "Saved %(n)d to ${home}.", "placeholder_changed"),
        ("From {{a}} to {b}.", "To {b} from {{ a }}.", ""),
        ("A 5% share, 10%s of it, costs $5 or $6.", "A share of 5%, or 10% of it, costs $6 or $5.", ""),
        ("## Rent\n\nPay it.", "Rent\n\nPay it.", "structure_changed"),
        ("## Rent\n\nPay it.", "# Rent\n\nPay it.", "structure_changed"),
        ("Type:\n\n    ls -a", "Type:\n\nls -a", "structure_changed"),
        ("- Pay\n- Leave", "Pay and leave.", "structure_changed"),
        ("| a | b |\n|-|-|\n| c | d |\n| e | f |", "| a | b |\n|-|-|\n| c | d |", "structure_changed"),
        ("<Tip>Pay **now**.</Tip>", "Pay **now**.", "structure_changed"),
        ("Rent\n----\n* Pay _it_\n* Leave", "## Rent\n\n- Pay *it*.\n- Leave.", ""),
        ("Pay and\nleave.", "## Steps\n\n- **Pay**\n- Leave", ""),
        ("# Greet\ndef f(a):\n    print(f'{a}')", "def f(b):\n    print(f'{b}')", ""),
        ("The sign \U00041234 waves.", "The sign \ufffd waves.", "character_lost"),
        ("Teh sign \ufffd waves.", "The sign \ufffd waves.", ""),
    ],
)
def test_the_default_checks(source, rewrite, expected):
    assert flags(source, rewrite, NO_LENGTH) == expected
    assert flags(source, rewrite, False) == ""


@pytest.mark.parametrize(
    ("settings", "source", "rewrite", "expected"),
    [
        (None, TEXTS[0], "Pay rent.", "much_shorter"),
        (None, "Short.", TEXTS[0], "much_longer"),
        (None, "Hi.", "Hello there.", ""),
        (None, "Hi.", " ", "much_shorter"),
        ({"negation": True}, "You may not go.", "You can\u2019t go.", ""),
        ({"negation": True}, "You may not go.", "You may go.", "negation_lost"),
        ({"negation": True}, "You may go.", "You may never go.", "negation_added"),
        ({"negation": True}, "I dont have No. 5.", "I don't have number 5.", ""),
        ({"parses": "json"}, '["a"]', "[NaN]", "invalid_json"),
        ({"unchanged": True}, "One\ntwo.", "One two.\n", "unchanged"),
        ({"max_changed": 0.25}, "a b c d", "a b c x", ""),
        ({"max_changed": 0.25}, "a b c d", "a b y x", "much_changed"),
        ({"max_changed": 0.25}, "今日は晴れです", "今日は曇れです", ""),
        (RENAMED, "def a.b(): 0", "def axb(): 0", ""),
        (RENAMED, "def a.b(): 0", "def a.b(): 0", "required_missing forbidden_found"),
        ({"parses": "python"}, "x = '\\d'", "```python\ny = '\\d'\n```", ""),
        ({"parses": "python"}, "x = (a)", "x = (a", "invalid_python"),
        ({"parses": "python"}, "x = (a", "y = (a", ""),
        ({"parses": "python", **NO_LENGTH}, "x", "-" * 20_000 + "x", "invalid_python"),
        ({"parses": "json"}, '{"a": "b"}', '{"a": "b",}', "invalid_json"),
        ({"parses": "json", **NO_LENGTH}, "[]", "[" * 20_000, "invalid_json"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_checks_with_settings(settings, source, rewrite, expected):
    assert flags(source, rewrite, settings, old="a.b") == expected


def test_a_character_is_lost_only_if_the_tokenizer_cannot_express_it():
    checker = Checker(
        Checks(), PromptTemplates.parse(None, "{text}", COLUMNS, "text"), lambda character: character != "☃"
    )
    assert list(checker.piece_flags("A ☃ — cold.", "A — cold.", {})) == ["character_lost"]
    assert list(checker.piece_flags("A ☃ — cold.", "A ☃, cold.", {})) == []


def test_plain_text_is_not_parsed(monkeypatch):
    monkeypatch.setattr(markup_checks, "Markup", None)
    assert flags("Pay $1,500 (or 5%) by teh end.\nThen go!", "Pay $1,500 (or 5%) by the end.\nThen go!") == ""


def test_what_the_prompt_gives_is_not_invented():
    assert flags("It is due.", "7 is due in 2031.", prompt="Add {old} and 2031: {text}", old="7") == ""


def test_code_is_parsed_and_never_run(tmp_path):
    assert flags("x", f"open('{tmp_path}/ran', 'w')", {"parses": "python", "numbers": False, **NO_LENGTH}) == ""
    assert not list(tmp_path.iterdir())


def test_a_pattern_that_lacks_its_field_or_never_ends_leaves_the_row_unchecked(monkeypatch):
    monkeypatch.setattr(checks, "_PATTERN_SECONDS", 0.01)
    assert flags("a", "a", {"forbidden": "{old}"}) == "unchecked"
    assert flags("a" * 99 + "!", "a" * 99 + "!", {"forbidden": "(a|aa)+$"}) == "unchecked"


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"required": ["a", "f("]}, r"checks.required must be regular expressions \(missing \)"),
        ({"forbidden": "{olde}"}, r"checks.forbidden has the field \{olde\}.*Did you mean 'old'"),
        ({"number": False}, "Did you mean 'checks.numbers'"),
    ],
)
def test_bad_settings_are_refused(settings, cause):
    with pytest.raises(JobError, match=cause):
        flags("a", "a", settings)


PARTS = [
    "MAY ",
    "Sept",
    " 3",
    "1st",
    ", ",
    "2025",
    "0000",
    "-",
    "/",
    ".",
    "٣",
    "²",
    "@",
    "a",
    "www.",
    ".com",
    " million",
    "(2)",
    ":00",
    "\n",
    "\0",
    "```",
]
UNTIDY = st.lists(st.sampled_from(PARTS) | st.text(max_size=3), max_size=12).map("".join)


@given(UNTIDY, UNTIDY)
def test_any_text_can_be_checked_and_a_faithful_copy_passes(source, rewrite):
    settings = {"negation": True, "max_changed": 0.1, "parses": "python"}
    assert set(flags(source, rewrite, settings).split()) <= set(FLAGS)
    assert flags(source, f"{source}\n", settings) == ""
