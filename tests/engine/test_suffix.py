from pipeline.drafting.protocol import CONTEXT, DYNAMIC, STATIC

from .dictation import SOURCE, Row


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
    assert trusting.accept_probs[0] > 2 * doubting.accept_probs[0]


def test_nothing_of_a_row_reaches_the_next_in_its_slot():
    row = Row().write(SOURCE[:30])
    row.start([40, 41])
    assert not set(row.write(SOURCE[:3]).draft()) & set(SOURCE[3:])


def test_lengths_and_p_min_are_honoured():
    assert len(Row(n_max=9).write(SOURCE[:20]).draft()) == 9
    assert Row(n_min=4, p_min=0.99).write(SOURCE[:20]).draft() == []
    row = Row(n_max=30, p_min=0.5).write(SOURCE[:20])
    assert 0 < len(row.draft()) < 30 and min(row.accept_probs) >= 0.5


def test_a_finished_row_teaches_the_next():
    row = Row().write(range(300, 320)).finish().start([40, 41])
    assert row.write(range(305, 309)).draft() == [309, 310, 311, 312] and row.levels[0] == DYNAMIC


def test_the_start_of_the_source_finds_the_earlier_rewrite_of_a_like_document():
    earlier = [([n, *SOURCE], range(n * 10, n * 10 + 9)) for n in range(30, 60)]
    row = Row([42, *SOURCE[:20], 7], earlier)
    assert row.draft() == [420, 421, 422, 423] and row.levels[0] == STATIC


def test_a_longer_match_in_the_corpus_does_not_overrule_the_document_but_becomes_a_branch():
    row = Row(earlier=[([9], [1, 1, 1, *SOURCE[:6], 999])], n_max=200).write([1, 1, 1, *SOURCE[:6]])
    tokens = row.draft()
    assert (tokens[0], row.levels[0]) == (SOURCE[6], CONTEXT) and (tokens[-1], row.depths[-1]) == (999, 1)


def test_a_corpus_that_keeps_being_right_earns_the_draft():
    sources = [list(range(start, start + 12)) for start in range(1000, 3000, 20)]
    row = Row(earlier=[([9], [*source[:8], 999]) for source in sources])
    for source in sources[:-1]:
        row.start(source).write([*source[:8], 999])
    assert row.start(sources[-1]).write(sources[-1][:8]).draft()[0] == 999
