import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pipeline.engine.batch import RunningBatch
from pipeline.engine.scheduler import Scheduler
from pipeline.model.step import PAGE, pages_for
from pipeline.requests import Request


@given(
    sizes=st.lists(st.tuples(st.integers(1, 70), st.integers(1, 50)), min_size=1, max_size=8),
    prefix=st.integers(0, 40),
    spare_pages=st.integers(0, 12),
    max_tokens=st.integers(1, 100),
    drafted=st.integers(0, 40),
)
def test_every_row_finishes_and_no_page_is_lost_or_held_twice(sizes, prefix, spare_pages, max_tokens, drafted):
    reserved = pages_for(prefix)
    pool = reserved + pages_for(max(map(sum, sizes))) + spare_pages
    rows, scheduler = RunningBatch(len(sizes), []), Scheduler(len(sizes), pool, 200, np.zeros(prefix, np.int32))
    slots = rows.admit([Request(at, np.zeros(prompt, np.int32), new) for at, (prompt, new) in enumerate(sizes)], 0, 0)
    scheduler.begin(rows.history, slots)
    block_table, lengths = scheduler.block_table, rows.history.lengths

    for _ in range(sum(map(sum, sizes)) * len(sizes)):
        if not len(rows.live):
            break
        schedule = scheduler.schedule(rows.history, rows.live, max_tokens)
        counts = (drafted * schedule.samples).astype(np.int32)
        scheduler.reserve_drafts(rows.history, schedule.slots, counts)

        assert schedule.slots[0] == rows.live[0] and 0 < schedule.chunks.sum() <= max_tokens
        assert (block_table.held[schedule.slots] * PAGE >= lengths[schedule.slots] + counts).all()
        own = [
            page
            for slot in rows.live
            for page in block_table.pages[slot, block_table.shared[slot] // PAGE : block_table.held[slot]]
        ]
        assert sorted([*own, *block_table.free[: block_table.free_count[0]]]) == list(range(reserved, pool))

        block_table.computed[schedule.slots] += schedule.chunks
        lengths[schedule.slots] += schedule.samples
        ended = rows.live[lengths[rows.live] == rows.limits[rows.live]]
        scheduler.release(ended)
        rows.retire(ended, np.ones_like(ended), 0)
    assert not len(rows.live)
