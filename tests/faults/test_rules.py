"""The integer logic of bisecting, hangs and limits, and the lease."""

import json
import random
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline import JobError, RedraftError
from pipeline.config.sections import Limits
from pipeline.driver.bisect import Bisection
from pipeline.driver.health import Watchdog
from pipeline.driver.limits import RowLimits
from pipeline.output import lease
from pipeline.output.folder import OutputFolder
from pipeline.output.stats import ShardStats


@given(st.data(), st.integers(1, 3000))
def test_exactly_the_poisoned_rows_are_found_after_few_deaths(data, count):
    poisoned = data.draw(st.sets(st.integers(0, count - 1), min_size=1, max_size=3))
    bisection = Bisection(count)
    while not bisection.is_active:
        bisection.note_death((), "died", had_worked=True)
    while True:
        groups = bisection.groups()
        assert sorted([row for group in groups for row in group] + list(bisection.poison_rows)) == list(range(count))
        fatal = next((group for group in groups if poisoned.intersection(group)), None)
        if not fatal:
            break
        bisection.note_death(fatal, "died", had_worked=True)
        assert bisection.deaths <= 2 + 6 * len(poisoned)
    assert set(bisection.poison_rows) == poisoned


def test_a_worker_that_never_worked_blames_no_row():
    bisection = Bisection(3, deaths=2)
    for _ in range(20):
        bisection.note_death(bisection.groups()[0], "died", had_worked=False)
    assert not bisection.poison_rows


@given(st.floats(0, 3000), st.floats(0.01, 500), st.lists(st.floats(0.1, 9), max_size=20))
def test_a_slow_worker_is_never_taken_for_hung_and_a_silent_one_is(loading, first_step, slowdowns):
    watchdog, now = Watchdog("auto"), loading
    watchdog.watch(["worker"], 0)
    assert not watchdog.hung(now, knows_pace=True)
    watchdog.note_ready("worker", now)
    watchdog.note_answer("worker", now, first_step, has_progressed=True)
    for step in (first_step * slowdown for slowdown in slowdowns):
        now += step
        assert not watchdog.hung(now, knows_pace=True)
        watchdog.note_answer("worker", now, step, has_progressed=True)
    assert list(watchdog.hung(now + max(60, loading, 90 * first_step) + 1, knows_pace=True)) == ["worker"]


def shard(rows, failed):
    return ShardStats(shard=0, rows_by_status={"ok": rows - failed, "error": failed})


def test_a_few_failed_rows_fail_a_job_only_if_none_is_allowed():
    assert not RowLimits(Limits(), 20, [shard(20, 5)]).breach()
    assert "max_failed_fraction" in RowLimits(Limits(), 2000, [shard(2000, 21)]).breach()
    assert RowLimits(Limits(max_failed_fraction=0), 20, [shard(20, 1)]).breach()


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("clustered", [False, True])
def test_a_run_within_its_limit_is_never_stopped_early(seed, clustered):
    failed = [100] * 9 + [0] * 991 if clustered else [0] * 400 + [1] * 300 + [2] * 300
    random.Random(seed).shuffle(failed)
    limits = RowLimits(Limits(), 100_000, [])
    for count in failed:
        limits.add(shard(100, count), is_random=True)
        assert not limits.foreseen_breach()


def test_the_claim_of_a_killed_driver_is_taken_over_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "_SILENCE_SECONDS", 3600)
    program = "import os, sys, pipeline.output.folder as f\nwith f.OutputFolder(sys.argv[1]).leased(): os._exit(0)"
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)
    assert list(tmp_path.rglob("*.claim"))
    with OutputFolder(str(tmp_path)).leased() as held:
        held.confirm()
    assert not list(tmp_path.rglob("*.claim"))


def test_a_silent_driver_on_another_machine_loses_its_claim_and_a_living_one_keeps_it(tmp_path, monkeypatch):
    folder = OutputFolder(str(tmp_path))
    monkeypatch.setattr(lease, "_BEAT_SECONDS", 0.05)
    with folder.leased(), pytest.raises(JobError, match="Another run"), folder.leased():
        pass
    monkeypatch.setattr(lease, "_BEAT_SECONDS", 3600)
    monkeypatch.setattr(lease, "_SILENCE_SECONDS", 0.6)
    with folder.leased() as silent:
        [claim] = tmp_path.rglob("*.claim")
        claim.write_text(json.dumps(json.loads(claim.read_text()) | {"machine": "another"}))
        with folder.leased(), pytest.raises(RedraftError, match="taken the folder over"):
            silent.confirm()
