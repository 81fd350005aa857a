"""A benchmark from start to end."""

import logging
import os
from collections.abc import Sequence
from typing import Any

import yaml

from ..batch.caching import chosen_version
from ..batch.checkpoint import localise, pin
from ..config.job import Job, load_job
from ..domain.fetching import open_static
from .figures import figures
from .sample import take_sample
from .settings import PLAIN, make_request, strategy_entries

log = logging.getLogger(__name__)


def bench(
    job: Job | str | os.PathLike[str],
    *,
    strategies: Sequence[str] | None = None,
    batch_sizes: Sequence[int] | None = None,
    rows: int = 32,
    repeats: int = 3,
    expected: str | None = None,
) -> dict[str, Any]:
    """Time one worker on a sample of the job's rows, and return what `redraft bench --json` prints. Writes nothing."""
    job = job if isinstance(job, Job) else load_job(job, None, ["output"])
    request = make_request(job, strategies, batch_sizes, rows, repeats)
    sample = take_sample(job, rows, expected)
    revision = pin(job.model, None).revision
    model, pinned = localise(job.model, revision), chosen_version(job, revision)
    static, cache_version = open_static(pinned)
    if static:
        log.info(f"Drafting from cache version {cache_version}. If it was built from these rows, it flatters them.")

    from .trials import run_trials  # imports torch, which a refusal shouldn't wait for

    trials = run_trials(job.model_copy(update={"model": model}), sample, request, static, log.info)
    answers = None if sample.answers is None else [sample.answers[at] for at in trials.rows]
    settings = [
        {"strategy": label, "batch_size": size, **figures(runs, trials.runs[PLAIN, size], answers)}
        for (label, size), runs in trials.runs.items()
    ]
    best = max(settings, key=lambda setting: setting["tokens_per_second"])
    size: Any = best["batch_size"] if request.batch_sizes else "auto"
    if size != "auto" and size >= len(trials.rows):  # larger batches ran just the same
        size = max(request.batch_sizes)
        log.warning(f"{len(trials.rows)} rows don't keep a batch of {size} full. Raise --rows to compare such sizes.")
    advice: dict[str, dict[str, Any]] = {
        "speculation": {"strategies": strategy_entries(request.speculations[best["strategy"]])},
        "workers": {"batch_size": size},
    }
    return {
        "model": job.model.name,
        "device": trials.device,
        "threads": trials.threads,
        "cache_version": cache_version,
        "load_seconds": trials.load_seconds,
        "rows": len(trials.rows),
        "rows_left_out": trials.left_out,
        "repeats": repeats,
        "settings": settings,
        "recommended": advice,
        "job_lines": "".join(_lines(section, keys) for section, keys in advice.items()),
    }


def _lines(section: str, keys: dict[str, Any]) -> str:
    [(key, value)] = keys.items()
    text = yaml.safe_dump(value, default_flow_style=True, sort_keys=False).strip() if isinstance(value, list) else value
    return f"{section}:\n  {key}: {text}\n"
