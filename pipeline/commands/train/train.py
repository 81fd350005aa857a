"""The command: check its arguments, sample the rows, and train a head or resume its training."""

import hashlib
import logging
import os
import time
from collections.abc import Sequence
from typing import Any

from ...checkpoints.resolve import pin
from ...config.job import NOWHERE, Job, load_job
from ...errors import JobError
from ...storage.files import is_within, locate
from ..cache.runs import find_runs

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
    finished = find_runs([os.fspath(run) for run in runs] or [job.output.path])
    model = pin(job.model)
    for run in finished:
        if is_within(locate(os.fspath(to)), locate(run.url)):
            raise JobError(f"--to lies in the output {run.url}, whose readers would trip over it. Choose a new folder.")
        if not model.has_revision(run.manifest.settings[0].revision):
            log.warning(f"{run.url} was written by another model, so it teaches less about this one.")

    # These import torch, which a refusal shouldn't wait for.
    from ...model.loading import Checkpoint, fingerprint, local_device
    from .dataset import sample_rows
    from .folder import HeadFolder
    from .teacher import Teacher
    from .trainer import Trainer

    checkpoint = Checkpoint(model.local_settings())
    known, left_out = sample_rows(finished, checkpoint, rows)
    digest = hashlib.sha256(b"".join(row.prompt.tobytes() + row.output.tobytes() for row in known)).hexdigest()
    recipe = {"model": model.revision, "rows": digest, "epochs": epochs, "temperature": job.sampling.temperature}
    folder = HeadFolder(os.fspath(to), recipe, restart=restart, is_same_model=model.has_revision)
    if folder.result is not None:  # an earlier call finished it
        result = folder.result
        resumed_at = result["steps"]
    else:
        resumed_at = folder.saved.step if folder.saved else 0
        log.info(f"Training on {len(known):,} rows. The first epoch is the longest, since the model must read them.")
        teacher = Teacher(checkpoint, local_device(job.workers.gpus), known, job.sampling.temperature)
        trainer = Trainer(teacher, fingerprint(checkpoint.tokenizer), [len(row.output) for row in known], epochs)
        result = trainer.run(folder, job.model.name, recipe)
    return {
        "head": folder.url,
        **result,
        "left_out": left_out,
        "resumed_at_step": resumed_at,
        "seconds": time.monotonic() - started,
    }
