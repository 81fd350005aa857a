"""A worker's helper process, without Ray. `test_runs.py` has a run in which workers and helpers die."""

import os
import pickle
import threading
from datetime import date
from functools import partial

import psutil
import pytest

from pipeline import JobError, heartbeat
from pipeline.cluster.placement import WorkerResources
from pipeline.config.fields import PromptTemplates
from pipeline.driver.plan import plan_run
from pipeline.model.loading import load_tokenizer
from pipeline.requests import BackendInfo, FinishReason, Generation
from pipeline.rewrite.codec import RowCodec
from pipeline.worker.config import WorkerConfig
from pipeline.worker.helper import HelperError, HelperProcess
from pipeline.worker.messages import ShardTask
from pipeline.worker.worker import Worker
from testbed.stand_in import load_stand_in

from ..input.steps import start
from .conftest import rows
from .doubles import load_with_moody_codec


@pytest.mark.parametrize("gpus", [0, 1])
def test_only_a_gpu_worker_has_a_helper_and_a_bisected_shard_comes_out_the_same(stage, gpus):
    stage.write("a", rows(4), id=range(4))
    manifest, plan = start(stage.job()), plan_run(stage.job())
    load = partial(load_with_moody_codec, load_stand_in, stage.folder)
    task = ShardTask(0, manifest.ranges(manifest.shards[0]), groups=((3,), (0, 2)), poison_rows={1: "it died"})
    with plan.folder.leased() as lease:
        config = WorkerConfig(plan.resolve(manifest, 0), load, manifest.run_id, 0, manifest.kept, lease)
        worker = Worker(config, WorkerResources("here", 1, gpus, 1))
        statuses = [worker.advance([task], [])]
        while not statuses[-1].receipts:
            statuses.append(worker.advance([], []))
    assert list(dict.fromkeys(status.next_group for status in statuses if status.next_group)) == [(3,), (0, 2)]
    assert stage.column() == ["ROW 0", None, "ROW 2", "ROW 3"] and stage.column("id") == [0, 1, 2, 3]
    assert (stage.decoders() == {os.getpid()}) == (gpus == 0)


def test_a_helper_passes_on_beats_warnings_and_errors_and_serves_until_it_is_killed(monkeypatch, caplog):
    helper = HelperProcess()
    namespace = helper.build(__import__, "builtins")
    namespace.print("This is no answer.", "x" * 10_000)
    has_beaten = threading.Event()
    monkeypatch.setattr(heartbeat, "beat", has_beaten.set)
    namespace.exec("import logging; logging.getLogger('pipeline.storage').warning('It is %s.', 'slow')", {})
    assert caplog.messages == ["It is slow."] and not has_beaten.is_set()
    namespace.exec("import pipeline.heartbeat; pipeline.heartbeat.beat()", {})
    assert has_beaten.is_set()

    with pytest.raises(JobError, match="Mend this"):
        namespace.exec("raise error", {"error": JobError("Mend this.")})
    with pytest.raises(HelperError, match="ValueError: invalid literal"):
        namespace.int("x")
    helper.require_alive()

    psutil.Process(namespace.eval("__import__('os').getpid()", {})).kill()
    with pytest.raises(HelperError, match="signal 9"):
        namespace.len(bytes(10**7))  # more than the connection holds
    with pytest.raises(HelperError, match="signal 9"):
        helper.require_alive()


def test_a_real_codec_works_the_same_after_its_way_to_a_helper(job_with):
    job = job_with({"editing.minimal": True, "chunking.max_tokens": 64, "checks.forbidden": ["dollars"]})
    templates = PromptTemplates.parse(None, job.prompt.user, ["text"], "text")
    codec = RowCodec(job, templates, load_tokenizer(job.model), 256, today=date.today())
    info = BackendInfo(batch_size=1, max_request_tokens=256, vocabulary=10**6)
    results = []
    for own in pickle.loads(pickle.dumps(codec)), codec:
        group = own.encode([{"text": "See `this`.\n\nPay teh 7 dollars."}], [("a", 0)], info)
        for request in pickle.loads(pickle.dumps(group.requests)):
            reply = request.messages[-1]["content"].removeprefix("Fix: ").replace("teh", "the")
            group.record(Generation(request.id, request.prompt, FinishReason.END_TOKEN, reply))
        results += own.decode(group)
    assert results[0] == results[1] and results[0].text == "See `this`.\n\nPay the 7 dollars."
