"""Which of a reply's changes minimal edits take, and that no reply can harm a text's markup."""

import re
from pathlib import Path
from random import Random

import pytest

from pipeline.documents import original
from pipeline.documents.edits import apply_edits
from pipeline.documents.markup import protected_spans, structure
from pipeline.requests import FinishReason

from .scripted import scripted

SHARED = Path(__file__).parents[3] / "shared"
BEFORE, AFTER = "The harbour is open all year. ", " Tickets are sold on the pier."


def edited(source, reply, **editing):
    done = scripted(editing={"minimal": True, **editing}, chunking={"max_tokens": None})(source, reply)
    assert done.text == apply_edits(source, done.edits)
    return done.text


def lines(table):
    """Each line of `table` is a text with `[old>new]` for a change. Gives the text before and after."""
    change = r"\[([^\[\]>]*)>([^\[\]]*)\]"
    return [(re.sub(change, r"\1", line), re.sub(change, r"\2", line)) for line in re.findall(r"\S.*", table)]


TAKEN = """
    [Teh>The] ferry leaves at noon.
    [Pasengers>Passengers] must wait behind the line.
    You will [recieve>receive] a [seperate>separate] ticket for the car.
    The [pyment proecssing>payment processing] takes a day.
    Wait for [the the>the] signal before you board.
    Wait for [the a>a] signal before you board.
    You need [a>an] umbrella on the deck.
    The ferries [leaves>leave] from the north pier.
    The captain [have>has] the last word.
    We ask you [>to ]wait behind the line.
    Now let's [we >]look at the map.
    If it rains, [>we ]stay inside.
    Come [erly>early]. [the>The] ferry won't wait, and [i>I] won't.
    The ship has lost [it's>its] anchor.
    It [doesnt>doesn't] sail in a storm.
    There is [alot>a lot] of room on the deck.
    Drive [in to>into] the hold and stop.
    It is faster [then>than] the train.
    If it rains[,,>,] we stay inside.
    The **[schedual>schedule]** is on _the [baord>board]_ outside.
    Die Fähre fährt [warscheinlich>wahrscheinlich] am Mittag ab.
    Le bateau part de la [jettée>jetée] du nord.
"""
LEFT_OUT = """
    The fare is [15>50] euros for a car.
    The fare is [fifteen>fifty] euros for a car.
    The fare is [4>four] euros for a car.
    The bag may weigh 5 [kg>g] at most.
    The ferry does [not >]sail in a storm.
    The ferry does [>not ]sail in a storm.
    The ferry is [now>not] ready for boarding.
    The ferry [can>can't] sail in a storm.
    The trip is [possible>impossible] in winter.
    The trip is [safe>unsafe] in winter.
    You [may>must] wear a vest on the deck.
    You may [import>export] the goods by sea.
    Ask for [Jon>John] at the desk.
    [Jonsson>Johnson] runs the desk on the pier.
    The desk is in [Hambourg>Hamburg] near the pier.
    It runs on [macOS>MacOS] and on [HTTP>HTTPS] alone.
    Call [get_tiket>get_ticket] or open [ferry.cfg>ferry.conf] with [--forse>--force] first.
    Call `[tiket>ticket]` to book a seat on the boat.
    See [the page](https://example.org/[tiket>ticket]) for the fares.
    Dear {[custmer>customer]}, your seat is booked.
    The <span title="[tiket>ticket]">seat</span> is booked for you.
    The area is $[widht>width] + 1$ in all.
    The [colour>color] of the ship was [standardised>standardized] long ago.
    The ferry is [big>large] and quiet.
    The ferry leaves [at noon>when the tide has come in] from the pier.
    The ferry[ > \t ]leaves at ["noon">“noon”] from the [pier>**pier**].
    The ferry leaves at noon.[> It is never late.]
    [The ferry leaves at noon. >]It is never late.
"""


@pytest.mark.parametrize(("source", "reply"), lines(TAKEN))
def test_a_correction_is_taken(source, reply):
    assert edited(source, reply) == reply
    assert edited(BEFORE + source + AFTER, BEFORE + reply + AFTER) == BEFORE + reply + AFTER


@pytest.mark.parametrize(("source", "reply"), lines(LEFT_OUT))
def test_another_change_is_left_out(source, reply):
    assert edited(source, reply) == source
    assert edited(BEFORE + source + AFTER, BEFORE + reply + AFTER) == BEFORE + source + AFTER


@pytest.mark.parametrize(
    "reply",
    [
        "Sure! Here is the corrected text:\n\n{}\n\nI changed 'teh' to 'the'. Let me know if that helps.",
        "```markdown\n{}\n```",
        '"{}"',
        "{0}\n\n{0}",
    ],
)
def test_wrapping_and_markup_stay_the_sources_whatever_surrounds_the_reply(reply):
    source = "> * Teh ferry  leaves\r\n>   at noon from teh\r\n>   *north* pier.  \r\n"
    answer = reply.format("- The ferry leaves at noon from the **north** pier.")
    assert edited(source, answer) == source.replace("Teh", "The").replace("teh", "the")


def test_a_dropped_sentence_stays_and_the_typos_beside_it_are_mended():
    source = "Come to the peir. Bring a coat and a hat. Teh ferry waits there."
    assert edited(source, "Come to the pier. The ferry waits there.") == source.replace("peir", "pier").replace(
        "eh", "he"
    )


@pytest.mark.parametrize("reply", ["", "I'm sorry, but I can't help with that.", "A fairy lives at the moon pie shop."])
def test_a_reply_about_something_else_changes_nothing(reply):
    assert edited("The ferry leaves at noon from the pier.", reply) == "The ferry leaves at noon from the pier."


def test_a_reply_that_goes_on_from_a_lone_line_changes_nothing():
    assert edited("- the ticket", "The tickets are sold on the pier.") == "- the ticket"


def test_a_slip_is_mended_beside_a_rewording_that_is_left_out():
    source = "On most days of the year the ferry lands at the harbuor long before the sun sets, and it waits there."
    assert edited(source, source.replace("harbuor long before the sun sets", "harbour by day")) == source.replace(
        "uo", "ou"
    )


def test_a_name_or_a_variant_is_respelled_only_as_the_document_has_it_elsewhere():
    source = "We land in Hambrug, where the colour of the sea is dull."
    reply = "We land in Hamburg, where the color of the sea is dull."
    assert edited(source, reply) == source
    assert edited(f"{source} Hamburg has color.", f"{reply} Hamburg has color.") == f"{reply} Hamburg has color."


def test_other_words_are_taken_on_request_up_to_the_limit_but_no_number_name_or_negation():
    source = "We sail on a big ship with three masts in order to reach the island, "
    source += "and Ann does not pay two euros for the long trip there."
    reply = source.replace("big", "large").replace("in order to reach", "for")
    careless = reply.replace("Ann", "she").replace("does not", "will").replace("two", "some")
    assert edited(source, careless, reword=True) == source.replace("big", "large")
    assert edited(source, careless, max_edit_words=4) == reply
    assert edited(source, careless, max_edit_words=4, reword=False) == source
    assert edited("It has alot of room.", "It has a lot of room.", max_edit_words=1) == "It has alot of room."


def test_what_is_protected_can_be_chosen(monkeypatch):
    source = "Run `the tiket tool` to see the coluor of teh boat."
    reply = "Run `the ticket tool` to see the colour of the boat."
    assert edited(source, reply, protect=[]) == reply
    assert edited(source, reply, protect_patterns=r"col\w+") == source.replace("teh", "the")
    monkeypatch.setattr(original, "_PATTERN_SECONDS", 0.01)
    done = scripted(editing={"minimal": True, "protect_patterns": "(a|aa)+$"})(f"{source} {'a' * 60}!", reply)
    assert (done.edits, done.flags) == ((), ("unchecked",))


def test_a_correction_that_would_make_a_link_is_left_out():
    source = "See teh [timetabel] on the pier.\n\n[timetable]: /times\n"
    assert edited(source, "See the [timetable] on the pier.") == source.replace("teh", "the")


WORDS = re.findall(r"\S+", "the a to of ferry leaves from north pier with its captain and is not late I 12 Ann été 船")
MARKUP = [
    *("*{}*", "**{}**", "_{}_", "`{}`", "[{}](/pier)", "[pier]({})", "[{}]", "![{}](a.png)", "<b>{}</b>", "<{}>"),
    *("{{{}}}", "&{};", "\\{}", "~~{}~~", "{}.", "{},", "{}  \n", "| {} |", "https://{}.org", "<!-- {} -->", "%s{}"),
    *("${}$", "\n{}", "\n\n{}", "\n# {}", "\n- {}", "\n1. {}", "\n> {}", "\n\n    {}", "\n```\n{}", "{}\n---\n"),
    "\n[{}]: /x\n",
]


def generated(random):
    forms = (random.choice(MARKUP) if random.random() < 0.3 else "{}" for _ in range(random.randrange(1, 50)))
    return " ".join(form.format(random.choice(WORDS)) for form in forms)


def careless(text, random):
    """Mostly a copy, so that many of its changes pass for corrections."""

    def changed(match):
        old = match[0]
        if random.random() > rate:
            return old
        at = random.randrange(len(old))
        alike = [old[: at + 1] + old[at:], old[:at] + old[at + 1 :], old + "s", old[:at] + " " + old[at:]]
        other = ["", f"{old},", f"the {old}", f"{old} to", old.title(), random.choice(WORDS), generated(random)]
        return random.choice([*alike, *alike, *other, random.choice(MARKUP).format(old)])

    rate = random.choice([0.05, 0.15, 0.4])
    reply = re.sub(r"\w+|\s+|.", changed, text)
    if random.random() < 0.1:
        return reply[: random.randrange(len(reply) + 1)], FinishReason.LIMIT
    return random.choice(["{}", "{}", "Here it is:\n{}", "```\n{}\n```"]).format(reply)


def markup_of(text):
    protected = [text[start:stop] for start, stop in protected_spans(text)]
    return structure(text), protected, re.findall(r"[^\w ,.;'\u2019-]|_|^ +| +$", text, re.MULTILINE)


def edits_without_harm(texts):
    """Asserts that no careless reply changes any markup or line break. Returns how many edits were taken."""
    random, count = Random(0), 0
    for editing in {}, {"max_edit_words": 6}:
        complete = scripted(editing={"minimal": True, **editing}, chunking={"max_tokens": 60})
        for text in filter(str.strip, texts):
            done = complete(text, lambda piece: careless(piece, random))
            assert markup_of(done.text) == markup_of(text), (text, done.edits)
            assert done.text == apply_edits(text, done.edits)
            assert all(text[edit.start : edit.end] == edit.old != edit.new for edit in done.edits)
            edges = [edge for edit in done.edits for edge in edit[:2]]
            assert edges == sorted(edges)
            count += len(done.edits)
    return count


def test_no_reply_harms_generated_markdown():
    assert edits_without_harm([generated(Random(seed)) for seed in range(200)]) > 60


@pytest.mark.skipif(not (SHARED / "commonmark").exists(), reason="needs ../shared/commonmark")
def test_no_reply_harms_an_example_of_commonmark():
    spec = (SHARED / "commonmark" / "spec.txt").read_text().replace("→", "\t")
    examples = re.findall(r"^`{32} example\n(.*?)^\.$", spec, re.DOTALL | re.MULTILINE)
    assert len(examples) == 655 and edits_without_harm(examples) > 30


@pytest.mark.skipif(not (SHARED / "docs-tree").exists(), reason="needs ../shared/docs-tree")
def test_no_reply_harms_real_documentation():
    pages = [path.read_text() for path in sorted((SHARED / "docs-tree").rglob("*.md"))]
    assert edits_without_harm(pages) > 300
