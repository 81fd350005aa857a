"""A benchmark from start to end."""

import logging
import os
from collections.abc import Sequence
from datetime import date
from functools import partial
from typing import Any

import numpy as np
import yaml

from ..checkpoints.drafters import find_assistants
from ..checkpoints.resolve import pin
from ..cluster.oneshot import call_here_or_there
from ..config.job import Job, load_job
from ..config.remarks import remarks_on
from ..driver.cache_hooks import chosen_version
from ..errors import RedraftError
from ..input.sample import take_sample
from ..worker.config import Setup
from .bench_figures import Trials, figures
from .bench_settings import PLAIN, make_request, strategy_entries

log = logging.getLogger(__name__)


def bench(
    job: Job | str | os.PathLike[str],
    *,
    strategies: Sequence[str] | None = None,
    batch_sizes: Sequence[int] | None = None,
    rows: int = 32,
    repeats: int = 3,
    expected: str | None = None,
    address: str | None = None,
) -> dict[str, Any]:
    """Time one worker on a sample of the job's rows, and return what `redraft bench --json` prints.

    It writes nothing but `cache.lookup_dynamic`.
    """
    job = job if isinstance(job, Job) else load_job(job, None, ["output"])
    request = make_request(job, strategies, batch_sizes, rows, repeats)
    sample = take_sample(job, rows, expected)
    model, speculations = pin(job.model, None), list(request.speculations.values())
    compared = tuple(entry for own in speculations for entry in own.strategies if entry.name != PLAIN)
    together = job.speculation.model_copy(update={"strategies": compared or speculations[0].strategies})
    for remark in remarks_on(together, job.cache, is_chain=False):
        log.warning(remark)
    if static := chosen_version(job, model.revision):
        log.info(f"Drafting from cache version {static.version.number}. If it holds these rows, it flatters them.")
    setup = Setup(job, model, date.today(), sample.templates, find_assistants(job, speculations, model), static)
    trials = call_here_or_there(address, job.workers, setup.weight_bytes_hint, partial(_run, setup, sample, request))
    if job.cache.lookup_dynamic:  # only now, so that every setting started from the same file
        _write_back(job.cache.lookup_dynamic, trials)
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
        "cache_version": trials.cache_version,
        "load_seconds": trials.load_seconds,
        "rows": len(trials.rows),
        "rows_left_out": trials.left_out,
        "repeats": repeats,
        "settings": settings,
        "recommended": advice,
        "job_lines": "".join(_lines(section, keys) for section, keys in advice.items()),
    }


def _run(*arguments: Any) -> Trials:
    from .bench_trials import run_trials  # imports torch, which a refusal shouldn't wait for

    return run_trials(*arguments)


def _write_back(url: str, trials: Trials) -> None:
    """Each row's output counts once, however often it was decoded. A failure must not cost the measurements."""
    from ..cache.lookup_files import add_to_lookup_file  # these import numba
    from ..ngram.rows import KnownRow, shard_passages

    completions = next(iter(trials.runs.values()))[0].completions
    rows = [KnownRow(np.zeros(0, np.int32), 0, np.array(done.tokens, np.int32)) for done in completions]
    try:
        add_to_lookup_file(url, [shard_passages(rows)])
    except RedraftError as error:
        log.warning(f"{str(error).rstrip('.')}. The dynamic lookup cache is as it was.")
    else:
        log.info(f"Added these rows' outputs to {url}, so it would flatter another benchmark of the same rows.")


def _lines(section: str, keys: dict[str, Any]) -> str:
    [(key, value)] = keys.items()
    text = yaml.safe_dump(value, default_flow_style=True, sort_keys=False).strip() if isinstance(value, list) else value
    return f"{section}:\n  {key}: {text}\n"
