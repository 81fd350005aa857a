import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.commands.report.alignment import pair_paragraphs
from pipeline.commands.report.diffs import Fold, Passage, describe_changes, short_diff, word_diff
from pipeline.commands.report.wording import escape_controls, share

texts = st.text() | st.lists(st.sampled_from(["a", "the", " ", "\n", "\r\n", ",", "日", "é"])).map("".join)
documents = st.lists(st.sampled_from(["a ", "the ", "b", "\n", "\n\n", "\n- ", " ", "7", "so " * 200])).map("".join)
FILLER = [f"Clause {number} says what clause {number + 1} leaves open." for number in range(2000)]


def shown_changes(diff):
    return [(span.before, span.after) for part in diff if isinstance(part, Passage) for span in part.changes]


def changes(source, rewrite):
    return [(before, after) for kind, before, after in word_diff(source, rewrite) if kind == "changed"]


@given(texts, texts)
def test_a_diff_holds_both_texts_whole(source, rewrite):
    diff = word_diff(source, rewrite)
    assert ("".join(part.before for part in diff), "".join(part.after for part in diff)) == (source, rewrite)
    assert all(part.before == part.after for part in diff if part.kind == "same")
    assert not changes(source, source)


def test_only_the_changed_words_are_marked():
    assert changes("The comittee meets, untill six.", "The committee meets, until six.") == [
        ("comittee", "committee"),
        ("untill", "until"),
    ]
    assert changes("今日は晴れです。", "今日は雨です。") == [("晴れ", "雨")]
    assert changes("यह किताब है", "यह किताबें है") == [("किताब", "किताबें")]
    assert changes("a b", "a\nb") == [(" ", "\n")]


@given(documents, documents)
def test_the_pairs_hold_both_texts_in_order_at_their_lines(source, rewrite):
    pairs = list(pair_paragraphs(source, rewrite))
    assert " ".join(pair.source for pair in pairs).split() == source.split()
    assert " ".join(pair.rewrite for pair in pairs).split() == rewrite.split()
    lines = source.split("\n")
    assert all("\n".join(lines[pair.line - 1 :]).startswith(pair.source) for pair in pairs)


@given(documents, documents, st.integers(1, 3000))
def test_each_change_is_shown_or_counted(source, rewrite, room):
    whole, short = short_diff(source, rewrite, 10**9), short_diff(source, rewrite, room)
    assert not any(part.changes for part in whole if isinstance(part, Fold))
    assert describe_changes(source, rewrite, short) == describe_changes(source, rewrite, whole)
    assert shown_changes(short) or source.split() == rewrite.split()


def test_paragraphs_stand_beside_their_rewrites():
    pairs = [
        ("", "Sure! Here it is:"),
        ("The tenant shall pay the rent monthly.", "The tenant pays the rent each month."),
        ("## Repairs", ""),
        ("Report any damage at once.\n\nWe send someone within days.", "Report damage at once, and we send someone."),
        ("Keys stay ours.", "Keys stay ours."),
        ("", "Voilà :"),
        ("Pets need written consent from the landlord.", "Les animaux exigent un accord écrit du bailleur."),
    ]
    source, rewrite = ("\n\n".join(filter(None, side)) for side in zip(*pairs, strict=True))
    assert [pair[1:] for pair in pair_paragraphs(source, rewrite)] == pairs


@pytest.mark.parametrize("between", ["\n\n", " "])
def test_changes_deep_in_a_long_document_are_shown_and_the_rest_is_folded(between):
    filler = between.join(FILLER)
    source, rewrite = (between.join([filler, word, filler, word, filler]) for word in ("old", "new"))
    diff = short_diff(source, rewrite, 3000)
    assert [type(part) for part in diff] == [Fold, Passage, Fold, Passage, Fold]
    assert shown_changes(diff) == [("old", "new")] * 2
    assert diff[3].line == source[: source.rindex("old")].count("\n") + 1 and len(str(diff)) < 2000


def test_of_too_many_changes_the_ends_the_numbers_and_the_largest_are_shown():
    source = FILLER
    rewrite = [paragraph.replace("says", "states") for paragraph in source]
    rewrite[1200] = source[1200].replace("1201", "7")
    del rewrite[1500]
    diff = short_diff("\n\n".join(source), "\n\n".join(rewrite), 1000)
    assert {("1201", "7"), (source[1500], "")} < set(shown_changes(diff)) and len(diff) < 20
    assert (diff[0].line, diff[-1].line) == (1, 3999)
    assert describe_changes("", "", diff) == "2,000 changes"


def test_texts_that_are_too_different_to_align_stay_short():
    [passage] = short_diff("a " * 50_000, "b " * 50_000, 3000)
    [(before, after)] = shown_changes([passage])
    assert len(before) == len(after) < 1000 and "more characters" in before


@given(st.text(st.characters()))
def test_no_control_code_is_left(text):
    assert all(unicodedata.category(sign) not in ("Cc", "Cs") or sign in "\t\n" for sign in escape_controls(text))
    assert escape_controls(text) == text or not text.isprintable()


def test_a_share_is_never_rounded_to_none_or_all():
    assert list(map(share, [0, 1e-6, 0.5, 1 - 1e-6, 1])) == ["0%", "<1%", "50%", ">99%", "100%"]


def test_windows_line_endings_are_no_change_for_the_eye():
    diff = short_diff("One.\r\nTwo.", "One.\nTwo.", 100)
    assert diff == [Passage(1, [("same", "One.\nTwo.", "One.\nTwo.")])]
    assert describe_changes("One.\r\nTwo.", "One.\nTwo.", diff) == "only blank lines or line ends differ"
