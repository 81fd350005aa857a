"""A benchmark from start to end."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from difflib import SequenceMatcher
from functools import partial
from statistics import fmean, median
from typing import Any, NamedTuple

import numpy as np
import yaml

from ..checkpoints.drafters import resolve_drafters
from ..checkpoints.resolve import pin
from ..cluster.oneshot import call_here_or_there
from ..config.job import Job, load_job
from ..config.remarks import remarks_on
from ..config.speculation import Speculation
from ..config.strategies import strategy_name
from ..driver.cache_hooks import chosen_version
from ..errors import JobError, RedraftError
from ..input.sample import take_sample
from ..output.stats import ratio
from ..rewrite.completion import Completion, add_up
from ..worker.config import ResolvedJob

log = logging.getLogger(__name__)


PLAIN = "none"
_MOST_ROWS_IN_FLIGHT = 65536


@dataclass(frozen=True)
class BenchPlan:
    speculations: dict[str, Speculation]  # by label, plain decoding first
    batch_sizes: tuple[int, ...]  # empty: what the job would use
    repeats: int


def plan_bench(
    job: Job, strategies: Sequence[str] | None, batch_sizes: Sequence[int] | None, rows: int, repeats: int,
) -> BenchPlan:  # fmt: skip
    """An entry of `strategies` is a name, or a chain of names joined by `+`."""
    if isinstance(strategies, str):
        raise JobError(f"strategies must be a list of names, such as ['{strategies}'].")
    for option, values in ("--rows", [rows]), ("--repeats", [repeats]), ("--batch-sizes", batch_sizes or ()):
        for value in values:
            if not isinstance(value, int) or not 1 <= value <= _MOST_ROWS_IN_FLIGHT:
                raise JobError(f"{option} takes whole numbers from 1 to {_MOST_ROWS_IN_FLIGHT}; got {value!r}.")
    if not strategies:
        strategies = [label(job.speculation) if job.speculation.chain() else "auto"]
    chosen = (_speculation(job, [strategy_name(name) for name in chain.split("+")]) for chain in [PLAIN, *strategies])
    sizes = batch_sizes or ([] if job.workers.batch_size == "auto" else [job.workers.batch_size])
    return BenchPlan({label(entry): entry for entry in chosen}, tuple(sorted(set(sizes))), repeats)


def label(speculation: Speculation) -> str:
    return "+".join(entry.name for entry in speculation.strategies)


def strategy_entries(speculation: Speculation) -> list[Any]:
    """As a job file has them."""
    entries = (entry.model_dump(exclude_unset=True) for entry in speculation.strategies)
    return [entry["name"] if len(entry) == 1 else {"name": entry["name"], **entry} for entry in entries]


def _speculation(job: Job, names: list[str]) -> Speculation:
    """The job's own section with another chain. A strategy that the job names keeps its settings."""
    if names == [PLAIN]:
        return Speculation.model_validate({"strategies": names})
    if "+".join(names) == label(job.speculation):
        return job.speculation
    own = dict(zip(label(job.speculation).split("+"), strategy_entries(job.speculation), strict=True))
    values = job.model_dump(exclude_unset=True)
    values["speculation"] = values.get("speculation", {}) | {"strategies": [own.get(name, name) for name in names]}
    try:
        return Job(**values).speculation
    except JobError as error:
        raise JobError(f"--strategies {'+'.join(names)}: {error}") from None


class Run(NamedTuple):
    seconds: float
    completions: list[Completion]
    notes: dict[str, str]
    pauses: dict[str, int]

    @property
    def tokens_per_second(self) -> float:
        return sum(done.output_tokens for done in self.completions) / self.seconds


Setting = tuple[str, int]  # a speculation's label, and the rows in flight


class Trials(NamedTuple):
    device: str
    threads: int
    cache_version: int | None
    load_seconds: float
    rows: list[int]  # of the sample, that were timed
    left_out: dict[str, int]  # by status
    runs: dict[Setting, list[Run]]


def figures(runs: Sequence[Run], plain: Sequence[Run], answers: Sequence[Any] | None) -> dict[str, Any]:
    """`plain` has plain decoding's run for each of `runs`."""

    def total(name: str) -> int:
        return sum(getattr(done, name) for run in runs for done in run.completions)

    speeds = [run.tokens_per_second for run in runs]
    every = [done for run in runs for done in run.completions]
    by_row = zip(plain[0].completions, *(run.completions for run in runs), strict=True)
    return {
        "tokens_per_second": median(speeds),
        "tokens_per_second_min": min(speeds),
        "tokens_per_second_max": max(speeds),
        "speedup": median(speeds) / median(run.tokens_per_second for run in plain),
        "seconds": median(run.seconds for run in runs),
        "seconds_by_repeat": [run.seconds for run in runs],
        "first_token_seconds": median(done.first_token_seconds for done in every),
        "generation_seconds": median(done.generation_seconds for done in every),
        "output_tokens": round(total("output_tokens") / len(runs)),
        "tokens_per_step": ratio(total("output_tokens"), total("steps")),
        "acceptance_rate": ratio(total("accepted_tokens"), total("drafted_tokens")),
        "accepted_by_strategy": add_up(done.accepted_by_strategy for done in runs[0].completions),
        "pauses_by_strategy": runs[0].pauses,
        "strategy_notes": runs[0].notes,
        "equal_to_plain": sum(all(done.text == first.text for done in others) for first, *others in by_row),
        "score": None if answers is None else score([done.text for done in runs[0].completions], answers),
    }


def score(texts: Sequence[str | None], answers: Sequence[Any]) -> dict[str, Any]:
    """Exact matches, but for space at the ends, and the mean share of words in common. Null answers don't count."""
    pairs = [
        (text or "", answer.decode(errors="replace") if isinstance(answer, bytes) else answer)
        for text, answer in zip(texts, answers, strict=True)
        if answer is not None
    ]
    shares = [SequenceMatcher(None, text.split(), answer.split(), autojunk=False).ratio() for text, answer in pairs]
    return {
        "rows": len(pairs),
        "exact": sum(text.strip() == answer.strip() for text, answer in pairs),
        "similarity": fmean(shares) if shares else None,
    }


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
    request = plan_bench(job, strategies, batch_sizes, rows, repeats)
    sample = take_sample(job, rows, expected)
    model, speculations = pin(job.model, None), list(request.speculations.values())
    compared = tuple(entry for own in speculations for entry in own.strategies if entry.name != PLAIN)
    together = job.speculation.model_copy(update={"strategies": compared or speculations[0].strategies})
    for remark in remarks_on(together, job.cache, is_chain=False):
        log.warning(remark)
    if static := chosen_version(job, model.revision):
        log.info(f"Drafting from cache version {static.version.number}. If it holds these rows, it flatters them.")
    setup = ResolvedJob(job, model, date.today(), sample.templates, resolve_drafters(job, speculations, model), static)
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
