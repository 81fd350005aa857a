"""The pages of a draft model's own KV cache."""

import numpy as np

from pipeline.drafting.models.pages import DraftPages
from pipeline.drafting.protocol import History
from pipeline.model.step import PAGE


def ints(*values):
    return np.array(values, np.int32)


def three_rows(pool_pages):
    """The first two rows start with the prefix, of which one page is whole. The third differs within that page."""
    tokens = np.ones((3, 4 * PAGE), np.int32)
    tokens[2, 5] = 9
    lengths = ints(2 * PAGE, 2 * PAGE, 2 * PAGE)
    history = History(tokens, lengths, lengths, ints(0, 0, 0), ints(-1, -1, -1))
    pages = DraftPages(3, pool_pages, 4 * PAGE, [1] * (PAGE + 3))
    pages.begin(history, ints(0, 1, 2))
    return pages, history


def test_rows_share_the_whole_pages_of_the_prefix_and_no_others():
    pages, history = three_rows(pool_pages=5)
    slots = ints(0, 1, 2)
    for _ in range(2):  # new rows in the same slots get the pages of the old ones
        assert pages.computed.tolist() == [PAGE, PAGE, 0]
        assert pages.reserve(history, slots, history.lengths, slots).all()
        assert sorted(pages.row_pages(slots).ravel()) == [0, 0, 1, 2, 3, 4]
        pages.begin(history, slots)


def test_a_row_shares_another_rows_pages_once_they_are_computed():
    pages, history = three_rows(pool_pages=9)
    history.tokens[1] = history.tokens[2]
    slots = ints(2, 1)
    pages.begin(history, slots)
    assert pages.reserve(history, slots, history.lengths[slots], slots).all() and not pages.computed[1]
    pages.computed[2] = 2 * PAGE
    assert pages.reserve(history, slots, history.lengths[slots], slots).all() and pages.computed[1] == PAGE
    assert len(set(pages.row_pages(slots).ravel())) == 3


def test_a_row_takes_the_pages_of_idle_rows_but_not_of_running_ones():
    pages, history = three_rows(pool_pages=4)
    assert pages.reserve(history, ints(0, 1), ints(3 * PAGE, 3 * PAGE), ints(0, 1)).tolist() == [True, False]
    pages.computed[0] = 3 * PAGE

    assert not pages.reserve(history, ints(1), ints(3 * PAGE), ints(0, 1)).any()
    assert pages.computed[0] == 3 * PAGE
    assert pages.reserve(history, ints(1), ints(3 * PAGE), ints(1)).all()
    assert pages.computed[0] == 0
    assert pages.reserve(history, ints(0), ints(2 * PAGE), ints(0, 1)).all() and pages.computed[0] == PAGE
