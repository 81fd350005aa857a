"""Stored rows, decoded again without speculation and with the settings that made them."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import pyarrow as pa

from ..cluster.oneshot import call_here_or_there
from ..cluster.placement import WorkerResources
from ..config.job import Job
from ..config.sections import Cache
from ..config.speculation import Speculation
from ..errors import JobError
from ..input.reader import ShardReader
from ..output.manifest import Manifest, PlannedFile
from ..worker.config import ResolvedJob, job_of_settings, stored_setup
from ..worker.messages import ShardTask
from .stored import planned_input


class StoredRow(NamedTuple):
    shard: int
    file: int
    row: int
    settings: int
    text: str | None
    reasoning: str | None


def recompute_rows(
    job: Job, manifest: Manifest, rows: Sequence[StoredRow], address: str | None
) -> dict[StoredRow, str]:
    """The verdict on each: equal, near_tie or different."""
    extension, files = planned_input(job, manifest)
    readable = [row for row in rows if extension.is_readable(row.file)]
    if rows and not readable:
        raise JobError(
            "No row can be recomputed, since the input has changed. Name the old one with --set input.paths."
        )
    plain = {"speculation": Speculation.model_validate({"strategies": "none"}), "cache": Cache()}
    verdicts: dict[StoredRow, str] = {}
    for index in sorted({row.settings for row in readable}):
        own = [row for row in readable if row.settings == index]
        setup = stored_setup(
            job_of_settings(job, manifest, index).model_copy(update=plain), manifest.settings[index], files
        )
        errand = partial(_judge, setup, own, [extension.files[row.file] for row in own])
        verdicts |= dict(
            zip(own, call_here_or_there(address, job.workers, setup.weight_bytes_hint, errand), strict=True)
        )
    return verdicts


def _judge(
    setup: ResolvedJob, rows: Sequence[StoredRow], files: Sequence[PlannedFile], resources: WorkerResources | None
) -> list[str]:
    from ..worker.loading import load  # these import torch
    from .ties import parts_at_a_tie

    spans = tuple((file, row.row, row.row + 1) for file, row in zip(files, rows, strict=True))
    read = ShardReader(pa.schema([]), setup.templates.fields).read(ShardTask(0, spans, 1))
    rewriter = load(setup, resources).rewriter
    work = rewriter.codec.prepare(read.fields, read.sources)
    completions = rewriter.finish(rewriter.new_loop(setup.job.speculation), work)
    return [
        "equal"
        if (done.text, done.reasoning) == (row.text, row.reasoning)
        else "near_tie"
        if parts_at_a_tie(rewriter, setup.job, work, at, row.text, row.reasoning)
        else "different"
        for at, (row, done) in enumerate(zip(rows, completions, strict=True))
    ]
