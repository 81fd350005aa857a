"""Finished runs whose rewrites are known, made without Ray or a model."""

import json
from dataclasses import replace

from click.testing import CliRunner

from pipeline.cli.export import export_command
from pipeline.cluster.placement import WorkerResources
from pipeline.driver.plan import plan_run
from pipeline.input.reader import ShardReader
from pipeline.output.folder import OutputFolder
from pipeline.output.parts import with_results
from pipeline.output.stats import ShardStats
from pipeline.rewrite.completion import Completion
from pipeline.worker.config import WorkerConfig
from pipeline.worker.messages import ShardTask
from pipeline.worker.worker import Worker
from testbed.stand_in import load_stand_in

from ..input.steps import start
from ..tables import store_part


def finish(job, answer=str.upper):
    """Store a run in which each row is rewritten in capitals, and an empty one fails. Two texts fare worse."""
    manifest, folder = start(job), OutputFolder(job.output.path)
    reader = ShardReader(manifest.kept, manifest.fields)
    for shard, spans in enumerate(manifest.shards):
        rows = reader.read(manifest.ranges(spans))
        texts = [answer(row["text"].decode()) for row in rows.fields]
        completions = [Completion(text=text or None, status="ok" if text else "empty_input") for text in texts]
        worse = {"CUT": {"status": "truncated"}, "CHATTY": {"flags": ("preamble",)}}
        completions = [replace(done, **worse.get(done.text, {})) for done in completions]
        table = with_results(rows.kept, completions, rows.sources, "output", False)
        store_part(folder, manifest, table, ShardStats(shard=shard).with_rows(completions))
    return job.output.path


def work(job, load=load_stand_in):
    """Have a real worker do the job in this process. By default, each rewrite is its prompt in capitals."""
    manifest, folder = start(job), OutputFolder(job.output.path)
    tasks = [ShardTask(shard, manifest.ranges(spans)) for shard, spans in enumerate(manifest.shards)]
    with folder.leased() as lease:
        config = WorkerConfig(plan_run(job).resolve(manifest, 0), load, manifest.run_id, 0, manifest.kept, lease)
        worker = Worker(config, WorkerResources(name="here", threads=1, gpus=0, memory_share=1))
        receipts = worker.advance(tasks, []).receipts
        while len(receipts) < len(tasks):
            receipts += worker.advance([], []).receipts
    folder.mark_complete()
    return job.output.path


def printed_by_export(*arguments):
    result = CliRunner().invoke(export_command, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
