import numpy as np

from pipeline.config.sections import DraftSettings
from pipeline.drafting.chain import Chain
from pipeline.drafting.suffix import SuffixDrafter
from pipeline.engine.rows import Request, Rows

INSTRUCTION, SOURCE, TURN = [1, 2, 3], list(range(100, 160)), [4, 5]


class Row:
    """One row whose output the test dictates."""

    def __init__(self, source=SOURCE, **settings):
        self.rows, self.chain = (
            Rows(1, 1),
            Chain([SuffixDrafter(DraftSettings(**{"n_max": 4, "p_min": 0, **settings}), 1)], 1),
        )
        self.start(source)

    def start(self, source):
        self.rows.retire(self.rows.live, self.rows.live, 0)
        self.slots = self.rows.admit(
            [Request(0, np.array([*INSTRUCTION, *source, *TURN], np.int32), 500)], len(INSTRUCTION), 0
        )
        self.chain.begin(self.rows.history, self.slots)

    def draft(self):
        drafts, _ = self.chain.draft(self.rows.history, self.slots, np.array([100], np.int32))
        self.chances = drafts.chances[0, : drafts.counts[0]].tolist()
        return drafts.tokens[0, : drafts.counts[0]].tolist()

    def write(self, tokens):
        history = self.rows.history
        for token in tokens:
            self.draft()
            history.tokens[0, history.lengths[0]] = token
            history.lengths[0] += 1
            self.chain.observe(history, self.slots, np.ones(1, np.int32))
        return self


def test_the_first_guess_is_the_start_of_the_document():
    assert Row().draft() == SOURCE[:4]


def test_the_longest_match_wins_and_then_the_commonest_follower():
    far = [*SOURCE, 7, 8, 20, 0, 8, 21, 0, 6, 8, 22, 9, 8, 21]
    assert Row(far).write([7, 8]).draft()[0] == 20
    assert Row(far).write([55, 8]).draft()[0] == 21


def test_the_place_in_the_source_is_found_again_after_an_edit():
    source = [*SOURCE[:10], 77, 78, 9, 30, *SOURCE[10:], 9, 31, 9, 31]
    assert Row(source).write([*SOURCE[:10], 999, 9]).draft() == [30, *SOURCE[10:13]]


def test_guesses_that_were_never_sent_still_calibrate():
    trusting, doubting = Row(), Row()
    for _ in range(5):
        trusting.write(SOURCE).start(SOURCE)
        doubting.write(SOURCE[::2]).start(SOURCE)
    for row in trusting, doubting:
        row.write(SOURCE[:1]).draft()
    assert trusting.chances[0] > 2 * doubting.chances[0]


def test_nothing_of_a_row_reaches_the_next_in_its_slot():
    row = Row().write(SOURCE[:30])
    row.start([40, 41])
    assert not set(row.write(SOURCE[:3]).draft()) & set(SOURCE[3:])


def test_lengths_and_the_least_chance_are_honoured():
    assert len(Row(n_max=9).write(SOURCE[:20]).draft()) == 9
    assert Row(n_min=4, p_min=0.99).write(SOURCE[:20]).draft() == []
    row = Row(n_max=30, p_min=0.5).write(SOURCE[:20])
    assert 0 < len(row.draft()) < 30 and min(row.chances) >= 0.5
