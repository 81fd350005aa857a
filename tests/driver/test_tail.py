"""Workers end together: how shards are cut and dealt. `benchmarks.tail` measures it in real runs."""

import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline import Job
from pipeline.driver.backlog import Backlog
from pipeline.input import sizes as sizes_module
from pipeline.input.discovery import discover_input
from pipeline.input.sharding import InputPlan, auto_shards, cut_shards, match_input
from pipeline.input.sizes import RowSizes, even_out, longest_first, measure_rows
from pipeline.output.manifest import Span
from pipeline.output.pending import count_rows, rows_of

from ..input.steps import put
from ..tables import write


def backlog_of(shards, sizes):
    return Backlog(dict(enumerate(map(count_rows, shards))), dict(enumerate(map(sizes.total, shards))))


def planned(lengths, workers):
    """The shards of one file, with the sizes that the driver knows."""
    plan = InputPlan((), (Span(0, 0, len(lengths)),), sum(lengths), {0: [(len(lengths), 0)]}, (), (), frozenset())
    sizes = RowSizes({}, {0: np.array(lengths, float)})
    return list(auto_shards(plan, workers, sizes, on_gpu=False)), sizes


def test_a_row_with_eight_rewrites_counts_as_eight_rows_of_a_shard():
    plan = InputPlan((), (Span(0, 0, 10_000),), 10_000, {0: [(10_000, 0)]}, (), (), frozenset())
    first = [count_rows(next(auto_shards(plan, 1, on_gpu=False, rewrites=count))) for count in (1, 8)]
    assert first == [256, 32]


def simulate(backlog, seconds_by_shard, workers):
    """When each worker ends, if it runs one row at a time and wants to hold 128."""
    clocks, ends = dict.fromkeys(map(str, range(workers)), 0.0), []
    held = {worker: {} for worker in clocks}
    while clocks:
        worker = min(clocks, key=clocks.get)
        own = held[worker]
        backlog.note_done(worker, {shard: len(seconds_by_shard[shard]) - len(left) for shard, left in own.items()})
        wanted = max(0, 128 - sum(map(len, own.values())))
        for shard in backlog.deal(worker, wanted, len(clocks), bisect_first=False):
            own[shard] = list(seconds_by_shard[shard])
        if not own:
            backlog.take_back(worker)
            ends.append(clocks.pop(worker))
            continue
        shard = next(iter(own))
        clocks[worker] += own[shard].pop()
        if not own[shard]:
            del own[shard]
    assert backlog.is_done and backlog.attempts == dict.fromkeys(range(len(seconds_by_shard)), 1)
    return ends


@pytest.mark.parametrize("order", [sorted, lambda lengths: sorted(lengths, reverse=True), list])
@pytest.mark.parametrize(
    ("rows", "scatter", "workers"), [(8, 0.1, 2), (64, 0.4, 2), (200, 1, 2), (3000, 1, 2), (3000, 1, 7)]
)
def test_workers_end_together_whatever_the_order_of_the_rows(order, rows, scatter, workers):
    for chance in map(random.Random, range(10 if rows < 1000 else 1)):
        shards, sizes = planned(order([600 * chance.lognormvariate(0, scatter) for _ in range(rows)]), workers)
        ends = simulate(backlog_of(shards, sizes), [sizes.each(shard) for shard in shards], workers)
        assert min(ends) > 0.93 * max(ends)


def test_the_last_shards_are_small_enough_for_a_sorted_input_that_is_too_large_to_measure():
    chance = random.Random(0)
    real = RowSizes({}, {0: np.sort([chance.uniform(100, 1100) for _ in range(4000)])})
    shards, known = planned([600] * 4000, 2)
    ends = simulate(backlog_of(shards, known), [real.each(shard) for shard in shards], 2)
    assert min(ends) > 0.97 * max(ends)


def test_a_row_that_only_looks_long_does_not_send_all_others_to_one_worker():
    shards, sizes = planned([10**6] + [500] * 63, 2)
    backlog = backlog_of(shards, sizes)
    for worker in "ab":
        backlog.note_done(worker, {})
        backlog.deal(worker, 128, 2, bisect_first=False)
    assert backlog.held["a"] == {0: 1} and sum(backlog.held["b"].values()) <= 48


def test_long_shards_are_dealt_first_and_those_of_one_size_in_order():
    assert longest_first({0: 1100, 1: 0, 2: 1900, 3: 9000, 4: 1500}) == [3, 0, 2, 4, 1]
    backlog = Backlog(dict.fromkeys(range(40), 10), {shard: 3000 if shard > 37 else 1100 for shard in range(40)})
    backlog.note_done("a", {})
    assert backlog.deal("a", 30, 2, bisect_first=False) == [38, 39, 0]


@given(st.lists(st.lists(st.integers(0, 10**5), max_size=30), max_size=5), st.integers(1, 40), st.integers(2, 9))
def test_evening_out_keeps_each_row_once_and_in_order(files, shard_rows, workers):
    spans = [Span(file, 0, len(lengths)) for file, lengths in enumerate(files)]
    sizes = RowSizes({}, dict(enumerate(map(np.array, files))))
    shards = list(even_out(list(cut_shards(spans, shard_rows)), sizes, workers, shard_rows))
    assert [row for shard in shards for row in rows_of(shard)] == list(rows_of(spans))
    assert all(0 < count_rows(shard) <= shard_rows for shard in shards)


def text_bytes(folder, **settings):
    """Of each row, as the driver takes them to be."""
    values = {"input.paths": folder, "output.path": folder.parent / "out", "model.name": "any", "prompt.user": "{text}"}
    job = Job.load(None, values | {f"input.{key}": value for key, value in settings.items()})
    found = discover_input(job)
    plan = match_input(job, None, found)
    sizes = measure_rows(plan.files, range(len(plan.files)), found, "text")
    return (sizes.each(plan.new_spans) - sizes_module._ROW_BYTES).tolist()


def test_a_small_input_is_measured_row_by_row_and_a_large_one_by_its_files(tmp_path, monkeypatch):
    write(tmp_path / "in" / "a.parquet", text=["é", None, "x" * 900])
    put(tmp_path / "lines", {"a.jsonl": '{"text": "abc"}\n{"text": null}\n{"text": ""}'})
    assert text_bytes(tmp_path / "in") == [2, 0, 900] and text_bytes(tmp_path / "lines") == [3, 0, 0]
    monkeypatch.setattr(sizes_module, "_MOST_ROWS", 2)
    [average] = set(text_bytes(tmp_path / "in"))
    assert average > 300 and text_bytes(tmp_path / "in", limit=2) == [2, 0]


def test_an_input_that_cannot_be_read_is_left_for_a_worker_to_report(tmp_path):
    path = write(tmp_path / "in" / "a.parquet", text=["a", "b" * 50])
    path.write_bytes(b"PAR1" + bytes(20) + path.read_bytes()[24:])
    [average] = set(text_bytes(tmp_path / "in"))
    assert average > 0
