"""The scheduler against a KV cache that holds, for each token, all the tokens up to it."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pipeline.drafting.page_pool import FREE, IDLE
from pipeline.engine.batch import RunningBatch
from pipeline.engine.scheduler import Scheduler
from pipeline.model.step import PAGE, pages_for
from pipeline.requests import Request

from .harness import check_pages, related_prompts


class Simulation:
    def __init__(self, slots, pool, max_idle=10**6):
        self.rows = RunningBatch(slots, [])
        self.scheduler = Scheduler(slots, pool, 400, max_idle)
        self.table = self.scheduler.block_table
        self.memory = [[None] * PAGE for _ in range(pool)]
        self.computed = 0

    def add(self, prompts, new=1):
        self.rows.admit([Request(0, np.array(prompt, np.int32), new) for prompt in prompts], 0, 0)

    def step(self, max_tokens=10**6, drafted=0, fails=False):
        rows, table, history = self.rows, self.table, self.rows.history
        oldest = rows.live[0]
        schedule = self.scheduler.schedule(history, rows.live, max_tokens)
        counts = (drafted * schedule.samples).astype(np.int32)
        self.scheduler.reserve_drafts(history, schedule.slots, counts)

        assert schedule.slots[0] == oldest and 0 < schedule.chunks.sum() <= max_tokens
        assert (table.held[schedule.slots] * PAGE >= history.lengths[schedule.slots] + counts).all()
        check_pages(table)
        if fails:
            self.scheduler.cancel(schedule)
            return
        for source, target in schedule.copies.T:
            self.memory[target] = list(self.memory[source])
        for slot, chunk, count in zip(schedule.slots, schedule.chunks, counts, strict=True):
            self._compute(slot, chunk, count)
        history.lengths[schedule.slots] += schedule.samples
        ended = rows.live[history.lengths[rows.live] == rows.limits[rows.live]]
        self.scheduler.release(ended)
        rows.retire(ended, np.ones_like(ended), 0)

    def _compute(self, slot, chunk, drafted):
        tokens, cached = self.rows.history.tokens[slot].tolist(), self.table.computed[slot]
        for at in range(cached + chunk + drafted):
            page = self.table.pages[slot, at // PAGE]
            if at < cached:
                assert self.memory[page][at % PAGE] == tokens[: at + 1]
            else:
                assert self.table.pool.references[page] == 1
                self.memory[page][at % PAGE] = tokens[: at + 1] if at < cached + chunk else "a wrong draft"
        self.table.computed[slot] += chunk
        self.computed += chunk

    def run(self, *prompts, **options):
        """Returns the tokens that were computed."""
        self.computed = 0
        self.add(prompts)
        while len(self.rows.live):
            self.step(**options)
        return self.computed


@given(
    prompts=related_prompts(),
    new=st.integers(1, 30),
    slots=st.integers(1, 8),
    spare_pages=st.integers(0, 12),
    max_idle=st.sampled_from([0, 3, 100]),
    max_tokens=st.integers(5, 200),
    drafted=st.integers(0, 40),
    failing=st.sets(st.integers(0, 30)),
)
def test_every_row_finishes_on_its_own_keys_and_no_page_is_lost_or_written_while_shared(
    prompts, new, slots, spare_pages, max_idle, max_tokens, drafted, failing
):
    simulation = Simulation(slots, pages_for(max(map(len, prompts)) + new) + spare_pages, max_idle)
    waiting = list(prompts)
    for step in range(sum(len(prompt) + new for prompt in prompts) * len(prompts) + len(failing)):
        if waiting and (room := slots - len(simulation.rows.live)):
            simulation.add(waiting[:room], new)
            del waiting[:room]
        if not len(simulation.rows.live):
            break
        simulation.step(max_tokens, drafted, fails=step in failing)
    assert not waiting and not len(simulation.rows.live)
    assert not simulation.table.pool.references.any()
    check_pages(simulation.table)


@given(prompts=related_prompts(), max_tokens=st.integers(5, 500))
def test_rows_that_arrive_together_compute_each_prefix_once(prompts, max_tokens):
    prompts = sorted(prompts, key=len, reverse=True)
    starts = {tuple(prompt[:end]) for prompt in prompts for end in range(1, len(prompt) + 1)}
    # A prompt that lies wholly within an earlier one still needs the logits of its last token.
    repeated = sum(any(own[: len(prompt)] == prompt for own in prompts[:at]) for at, prompt in enumerate(prompts))
    assert Simulation(len(prompts), 200).run(*prompts, max_tokens=max_tokens) == len(starts) + repeated


def test_a_row_that_waits_for_a_prefix_holds_up_no_other():
    simulation = Simulation(4, 20)
    simulation.add([[1] * 40, [1] * 40, [2] * 40, [2] * 40])
    simulation.step()
    assert simulation.computed == 80
    simulation.step()
    assert simulation.computed == 82 and not len(simulation.rows.live)


def test_the_least_recently_used_prompt_is_evicted_and_from_its_end():
    simulation = Simulation(1, 8)
    first, second, third = ([token] * (2 * PAGE) + [0] for token in (1, 2, 3))
    assert [simulation.run(prompt) for prompt in (first, second, first)] == [33, 33, 1]
    assert simulation.run(third + [0] * PAGE) == 49  # two free pages, and the last two of the second
    assert [simulation.run(prompt) for prompt in (first, second)] == [1, 33 - PAGE]


def test_beyond_the_limit_of_idle_pages_no_fresh_memory_is_touched():
    simulation = Simulation(1, 100, max_idle=6)
    for token in range(20):
        simulation.run([token] * (3 * PAGE))
    counts = simulation.table.pool.counts
    assert counts[IDLE] == 9 and counts[FREE] == 91
    assert simulation.run([18] * (3 * PAGE)) == 1
