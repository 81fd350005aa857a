"""A preview from start to end."""

import logging
import math
import os
import random
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ..cluster.demand import request_resources
from ..cluster.oneshot import call_workers
from ..cluster.start import connect
from ..config.job import Job, load_job
from ..driver.cache_hooks import chosen_version
from ..errors import JobError
from ..input.sample import take_sample
from ..worker.config import fresh_setup
from .estimate import Findings, Row, Task, estimate
from .report.examples import as_text

log = logging.getLogger(__name__)

_MOST_SHOWN = 1000
_MOST_TOKENIZED = 4096
_FEWEST_TOKENIZED = 64


def preview_job(
    job: Job | str | os.PathLike[str],
    *,
    rows: int = 3,
    seconds: float = 60,
    price: float | None = None,
    show_prompt: bool = False,
    address: str | None = None,
) -> dict[str, Any]:
    """Rewrite `rows` from across the input, and return what `redraft preview --json` prints. Writes nothing.

    For about `seconds`, more rows are rewritten to measure the speed; 0 skips that. `price` is for a worker hour.
    """
    job = job if isinstance(job, Job) else load_job(job, None, ["output"])
    _require_valid(rows, seconds, price)
    sample = take_sample(job, _MOST_TOKENIZED, at_least=max(rows, _FEWEST_TOKENIZED))
    templates, total, drawn = sample.templates, sample.total, list(map(Row, sample.rows, sample.sources))
    random.Random(0).shuffle(drawn)
    setup = fresh_setup(job, templates)
    setup = replace(setup, static=chosen_version(job, setup.model.revision))
    shards = total if job.workers.shard_rows == "auto" else math.ceil(total / job.workers.shard_rows)

    log.info("Loading the model" + (f", then measuring for up to about {seconds:g} s" if seconds else ""))
    with connect(address) as cluster:
        demand = request_resources(cluster, job.workers, setup.weight_bytes_hint, shards if seconds else 1)
        layout = demand.layout
        # Workers on one machine's CPUs share its memory bus, so one alone would look too fast.
        count = 1 if address or layout.gpus == 1 else min(layout.count, len(drawn))
        tasks = [Task(drawn[at::count], len(drawn[at:rows:count]), seconds) for at in range(count)]
        findings = call_workers(demand, partial(_build_trial, setup), [(task,) for task in tasks])
    for warning in dict.fromkeys(warning for own in findings for warning in own.warnings):
        log.warning(warning)
    return {
        "model": job.model.name,
        "rows": _shown(tasks, findings, templates.text_field, show_prompt),
        "estimate": estimate(findings, total, layout.count if seconds else None, price),
    }


def _require_valid(rows: int, seconds: float, price: float | None) -> None:
    if not isinstance(rows, int) or not 1 <= rows <= _MOST_SHOWN:
        raise JobError(
            f"--rows takes a whole number from 1 to {_MOST_SHOWN}; got {rows!r}. For more, run with --limit."
        )
    for option, value in ("--seconds", seconds), ("--price", price or 0):
        if not isinstance(value, int | float) or not 0 <= value < math.inf:
            raise JobError(f"{option} takes a number that is 0 or more; got {value!r}.")
    if price is not None and not seconds:
        raise JobError("--price needs the speed, which --seconds 0 doesn't measure. Leave out one of them.")


def _build_trial(*arguments: Any) -> Any:
    from .preview_trial import Trial  # imports torch, which only the worker needs

    return Trial(*arguments)


def _shown(
    tasks: Sequence[Task], findings: Sequence[Findings], text_field: str, show_prompt: bool
) -> list[dict[str, Any]]:
    rows = [
        {
            "file": row.source[0],
            "row": row.source[1],
            "source": as_text(row.fields[text_field]),
            "output": done.text,
            "reasoning": done.reasoning,
            "status": done.status,
            "error": done.error,
            "flags": list(done.flags),
            "prompt_tokens": done.prompt_tokens,
            "output_tokens": done.output_tokens,
            **({"prompts": prompts} if show_prompt else {}),
        }
        for task, own in zip(tasks, findings, strict=True)
        for row, done, prompts in zip(task.rows, own.completions, own.prompts, strict=False)
    ]
    return sorted(rows, key=lambda row: (row["file"], row["row"]))
