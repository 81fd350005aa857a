"""The commands need no more of a backend than the protocol. Runs and retries on the stand-in are in `faults`."""

import subprocess
import sys

import numpy as np
import pytest

from pipeline import JobError
from pipeline.commands.bench import plan_bench, time_settings
from pipeline.commands.preview import PreviewTask, PreviewWorker, SampledRow
from pipeline.commands.recompute import StoredRow, recompute_rows
from pipeline.input.sample import take_sample
from pipeline.requests import FinishReason, Generation, row_key
from pipeline.worker.config import resolve_job
from testbed.stand_in import StandIn, load_stand_in, model_folder

from .input.test_formats import start
from .tables import write

TEXTS = ["one", "two 2", "", "more than twelve letters"]


@pytest.fixture
def job(tmp_path, job_with):
    write(tmp_path / "in" / "a.parquet", text=TEXTS)
    return job_with({"model.name": model_folder(tmp_path), "prompt.user": "{text}"})


@pytest.fixture
def sample(job):
    return take_sample(job, len(TEXTS))


def test_chunking_statuses_and_checks_come_with_any_backend(job, sample, job_with):
    changes = {"model.name": job.model.name, "prompt.user": "{text}", "chunking.max_tokens": 2, "checks.forbidden": "D"}
    rewriter = load_stand_in(resolve_job(job_with(changes), sample.templates), None)
    whole, partly = rewriter.rewrite([{"text": "a b\n\nc d"}, {"text": "a b\n\nthirteen+letters"}], [("", 0), ("", 1)])
    assert (whole.text, whole.status, len(whole.flags)) == ("A B\n\nC D", "ok", 1)
    assert (partly.text, partly.status, partly.flags) == ("A B\n\nthirteen+letters", "truncated", ("source_kept",))


def test_a_request_that_fails_marks_its_own_row_alone(job, sample):
    class Picky(StandIn):
        def answer(self, request):
            if "2" in request.messages[-1]["content"]:
                return Generation(request.id, np.zeros(0, np.int32), FinishReason.ERROR, error="no digits")
            return super().answer(request)

    first, second, *_ = load_stand_in(resolve_job(job, sample.templates), None, Picky).rewrite(
        sample.rows, sample.sources
    )
    assert (first.text, second.text, second.status, second.error) == ("ONE", None, "error", "no digits")


def test_an_interrupted_rewrite_leaves_nothing_behind(job, sample):
    class Interrupted(StandIn):
        def step(self):
            self.step = super().step
            raise KeyboardInterrupt

    rewriter = load_stand_in(resolve_job(job, sample.templates), None, Interrupted)
    with pytest.raises(KeyboardInterrupt):
        rewriter.rewrite(sample.rows, sample.sources)
    assert [done.text for done in rewriter.rewrite([{"text": "next"}], [("", 0)])] == ["NEXT"]


def test_preview(job, sample):
    worker = PreviewWorker(resolve_job(job, sample.templates), load_stand_in, None)
    findings = worker(PreviewTask(list(map(SampledRow, sample.rows, sample.sources)), shown=4, seconds=0))
    assert [done.text for done in findings.completions] == ["ONE", "TWO 2", None, "MORE THAN TW"]
    assert [size.prompt_tokens for size in findings.sizes] == [1, 2, 0, 4]


def test_recompute(job):
    rows = [StoredRow(0, 0, 0, 0, "ONE", None), StoredRow(0, 0, 1, 0, "TWO 3", None)]
    assert list(recompute_rows(job, start(job), rows, None, load_stand_in).values()) == ["equal", "different"]


@pytest.mark.parametrize(("ties", "verdict"), [(set(), "different"), ({1}, "near_tie")])
def test_recompute_seeks_a_tie_in_a_reply_that_minimal_edits_have_discarded(job, job_with, ties, verdict):
    class Tied(StandIn):
        def near_ties(self, request, output):
            return {0} | ties

    job = job_with({"model.name": job.model.name, "prompt.user": "{text}", "editing.minimal": True})
    rows = [StoredRow(0, 0, 0, 0, "one", None), StoredRow(0, 0, 1, 0, "too 2", None)]
    verdicts = recompute_rows(job, start(job), rows, None, lambda *given: load_stand_in(*given, Tied))
    assert list(verdicts.values()) == ["equal", verdict]


def test_bench_times_a_backend_that_can_be_reconfigured_and_refuses_another(job, sample):
    sizes = []

    class Tunable(StandIn):
        def reconfigure(self, speculation, batch_size):
            sizes.append(batch_size)

    resolved, plan = resolve_job(job, sample.templates), plan_bench(job, ["none"], [1, 3], rows=4, repeats=1)
    timings = time_settings(resolved, lambda *given: load_stand_in(*given, Tunable), sample, plan, None)
    assert (timings.rows, timings.left_out, sizes) == ([0, 1, 3], {"empty_input": 1}, [3, 1, 3])
    with pytest.raises(JobError, match="can't change its speed settings"):
        time_settings(resolved, load_stand_in, sample, plan, None)


def test_a_rows_key_is_what_stored_runs_were_sampled_with():
    assert [row_key(3, "a.parquet", 7), row_key(0, "é.md", 0, 2)] == [1014582591982725428, 11142090094478562398]


def test_redraft_offers_what_pipeline_offers_and_imports_as_little(tmp_path):
    program = (
        "import sys, redraft, pipeline\n"
        "assert redraft.Job and not {'torch', 'ray'} & sys.modules.keys()\n"
        "from redraft import *\n"
        "assert dir(redraft) == sorted(pipeline.__all__) and not hasattr(redraft, 'engine')\n"
        "assert all(globals()[name] is getattr(pipeline, name) for name in pipeline.__all__)"
    )
    subprocess.run([sys.executable, "-c", program], check=True, cwd=tmp_path)

    (tmp_path / "pipeline.py").touch()
    hidden = subprocess.run([sys.executable, "-c", "from redraft import Job"], cwd=tmp_path, capture_output=True)
    assert hidden.returncode and b"pipeline.py hides" in hidden.stderr
