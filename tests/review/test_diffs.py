import unicodedata

from hypothesis import given
from hypothesis import strategies as st

from pipeline.commands.report.diffs import short_diff, word_diff
from pipeline.commands.report.wording import escape_controls, share

texts = st.text() | st.lists(st.sampled_from(["a", "the", " ", "\n", "\r\n", ",", "日", "é"])).map("".join)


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
    assert changes("a b", "a\nb") == [(" ", "\n")]


def test_a_long_document_shows_its_changes_and_stays_short():
    filler = "Nothing happens here. " * 500
    diff = short_diff(f"{filler}old {filler}", f"{filler}new {filler}", 3000)
    assert [part.kind for part in diff] == ["same", "gap", "same", "changed", "same", "gap", "same"]
    cut = short_diff("a " * 500_000, "b " * 500_000, 3000)
    assert sum(len(part.before) for part in cut) < 3100 and cut[-1].before == "the rest is not shown"


@given(st.text(st.characters()))
def test_no_control_code_is_left(text):
    assert all(unicodedata.category(sign) not in ("Cc", "Cs") or sign in "\t\n" for sign in escape_controls(text))
    assert escape_controls(text) == text or not text.isprintable()


def test_a_share_is_never_rounded_to_none_or_all():
    assert list(map(share, [0, 1e-6, 0.5, 1 - 1e-6, 1])) == ["0%", "<1%", "50%", ">99%", "100%"]


def test_windows_line_endings_are_no_change_for_the_eye():
    assert short_diff("One.\r\nTwo.", "One.\nTwo.", 100) == [("same", "One.\nTwo.", "One.\nTwo.")]
