import re
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pytest

from pipeline.cluster.placement import WorkerLayout
from pipeline.commands.lineage import Lineage
from pipeline.documents.edits import Edit, apply_edits
from pipeline.driver.plan import plan_run
from pipeline.output.parts import with_results
from pipeline.output.stats import ShardStats
from pipeline.output.status import finished_statistics
from pipeline.rewrite.completion import Completion

from ..export.runs import work
from ..tables import sentences, store_part, write

MARKUP = '</div><script>document.title = "ran"</script><img src="x.png"> {{ 7 * 7 }} [red]a[/red] \x1b[2J\x9b\u202e'


def completion_of(row, text):
    if row == 7:
        return Completion(text=None, status="too_long", error=f"too long {MARKUP}")
    return Completion(
        text=text.replace("shall", "must"),
        status="ok",
        flags={5: ("numbers",), 33: ("numbers", "length")}.get(row, ()),
        tokens=(1,) * 10,
        steps=5,
        drafted_by_strategy={"suffix": 10},
        accepted_by_strategy={"suffix": 5},
        drafted_by_level={"context": 10},
        accepted_by_level={"context": 5},
        seconds_by_phase={"forward": 0.1},
    )


def with_edits(completion, row, text):
    """As minimal edits give it. The rows of the last shard get none."""
    if completion.text is None:
        return completion
    new = {"shall": "must", "<script>": "<img src=x>"}
    found = re.finditer("|".join(new), text) if row < 30 else ()
    edits = tuple(Edit(*match.span(), match[0], new[match[0]]) for match in found)
    return replace(completion, text=apply_edits(text, edits), edits=edits)


class StoredRun:
    """40 rows in 4 shards, planned as any run is. Its parts are stored on request, with rewrites that are known."""

    def __init__(self, job):
        self.texts = sentences(40)
        self.texts[5] += MARKUP
        self.texts[7] = "x" * 100_000
        self.input = write(Path(job.input.paths[0]) / "<b>a.parquet", id=range(40), text=self.texts)
        run_plan = plan_run(job)
        self.folder, self.manifest = run_plan.folder, run_plan.manifest(WorkerLayout(2, 1, 0, 1))
        self.folder.write_manifest(self.manifest)
        self.url = self.folder.url
        self.lineage = Lineage(self.folder, self.manifest)
        self.is_minimal = job.editing.minimal

    def store(self, *shards):
        for shard in shards:
            rows = range(10 * shard, 10 * shard + 10)
            kept = pa.table({"id": rows, "text": [self.texts[row] for row in rows]}).select(self.manifest.kept.names)
            completions = [completion_of(row, self.texts[row]) for row in rows]
            if self.is_minimal:
                completions = [with_edits(completions[row % 10], row, self.texts[row]) for row in rows]
            sources = [(self.input.name, row) for row in rows]
            table = with_results(kept, completions, sources, "new", False, minimal=self.is_minimal)
            stats = ShardStats(
                shard=shard,
                worker=f"worker-{shard % 2}",
                device="cpu",
                started_at=1.0 + shard,
                finished_at=3.0 + shard,
                seconds_by_phase={"read": 0.1, "write": 0.1},
            )
            store_part(self.folder, self.manifest, table, stats.with_rows(completions))
        if len(finished_statistics(self.folder, self.manifest)) == 4:
            self.folder.mark_complete()
        return self


@pytest.fixture
def planned(job_with):
    base = {"workers.shard_rows": 10, "output.column": "new", "prompt.user": "<i>Fix:</i> {text}"}
    return lambda overrides=None: StoredRun(job_with(base | (overrides or {})))


@pytest.fixture
def with_variants(tmp_path, job_with):
    """Four rows in two shards, each with two samples of two variants. One row is too long for the second."""
    write(tmp_path / "in" / "a.parquet", text=["one", "two", "three", ""])
    values = {"prompt.user": None, "prompt.variants": {"faq": "{text}?", "loud one": "<b>{text}!!!."}}
    values |= {"sampling": {"n": 2, "temperature": 1, "max_new_tokens": 10}, "workers.shard_rows": 2}
    return work(job_with(values | {"output.extract": ".*[?.]", "checks": False}))
