"""A training from start to end."""

import hashlib
import logging
import os
import random
import time
from collections.abc import Sequence
from typing import Any

from ..batch.checkpoint import localise
from ..config.job import NOWHERE, Job, load_job
from ..errors import JobError, listing
from ..ngram.rows import KnownRow
from ..nightly.access import PinnedModel, pinned_model
from ..nightly.runs import FinishedRun, find_runs, known_rows

log = logging.getLogger(__name__)


def train_draft(
    job: Job | str | os.PathLike[str],
    to: str | os.PathLike[str],
    *,
    runs: Sequence[str | os.PathLike[str]] = (),
    epochs: int = 8,
    rows: int = 50_000,
    restart: bool = False,
) -> dict[str, Any]:
    """Train a head for the job's model, or go on training it, and return what `redraft train-draft --json` prints."""
    started = time.monotonic()
    job = job if isinstance(job, Job) else load_job(job, None, ["input", "output", "prompt"])
    if isinstance(runs, str | os.PathLike) or not (runs or job.output.path != NOWHERE):
        raise JobError("Name the finished runs to learn from, each with --from OUTPUT.")
    if min(epochs, rows) < 1:
        raise JobError(f"--epochs and --rows must be at least 1; got {epochs} and {rows}.")
    finished, model = find_runs([os.fspath(run) for run in runs] or [job.output.path]), pinned_model(job)

    # These import torch, which a refusal shouldn't wait for.
    from ..model.loading import Checkpoint, local_device
    from ..model.tokenizer import fingerprint
    from .course import Course
    from .folder import HeadFolder
    from .teacher import LONGEST_ROW, Teacher

    checkpoint = Checkpoint(localise(model.settings, model.revision))
    known = _sample(finished, model, rows, min(LONGEST_ROW, checkpoint.max_context))
    digest = hashlib.sha256(b"".join(row.prompt.tobytes() + row.output.tobytes() for row in known)).hexdigest()
    recipe = {"model": model.revision, "rows": digest, "epochs": epochs, "temperature": job.sampling.temperature}
    folder = HeadFolder(os.fspath(to), recipe, restart=restart)
    if (result := folder.result) is None:
        log.info(f"Training on {len(known):,} rows. The first epoch is the longest, since the model must read them.")
        teacher = Teacher(checkpoint, local_device(job.workers.gpus), known, job.sampling.temperature)
        course = Course(teacher, fingerprint(checkpoint.tokenizer), [len(row.output) for row in known], epochs)
        result = course.run(folder, job.model.name, recipe)
    resumed_at = result["steps"] if folder.result else folder.saved.step if folder.saved else 0
    return {"head": folder.url, **result, "resumed_at_step": resumed_at, "seconds": time.monotonic() - started}


def _sample(runs: Sequence[FinishedRun], model: PinnedModel, most: int, longest: int) -> list[KnownRow]:
    """Rows in a fixed random order, each cut to `longest` tokens."""
    for run in runs:
        if run.manifest.settings[0].decisive["model.revision"] != model.revision:
            log.warning(f"{run.url} was written by another model, so it teaches less about this one.")
    shards, chance = [(run, shard) for run in runs for shard in sorted(run.shards)], random.Random(0)
    chance.shuffle(shards)
    rows: list[KnownRow] = []
    for run, shard in shards:
        if len(rows) < most:
            whole = [row for row in known_rows(run.shard(shard), model) if 0 < len(row.prompt) < longest]
            cut = (row._replace(output=row.output[: longest - len(row.prompt)]) for row in whole)
            rows += [row for row in cut if len(row.output) > 1]
    if not rows:
        raise JobError(
            f"{listing(run.url for run in runs)} has no row to learn from. That takes finished rows with a prompt "
            f"under {longest:,} tokens, and the prompt's columns in the output or the input still in place."
        )
    chance.shuffle(rows)
    return rows[:most]
