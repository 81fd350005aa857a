"""`redraft bench`: compares speed settings on a job's own rows."""

import logging
import os
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from functools import partial
from statistics import fmean, median
from typing import Any, NamedTuple

import numpy as np
import yaml

from ..cluster.executor import call_once
from ..cluster.placement import WorkerResources
from ..config.job import Job, load_job
from ..config.lint import lint_speculation
from ..config.speculation import Speculation, strategy_name
from ..driver.cache_hooks import with_cache_version
from ..errors import JobError, RedraftError, listing
from ..input.sample import Sample, take_sample
from ..output.stats import ratio
from ..requests import BackendInfo, BackendStats
from ..rewrite.completion import SOUND, Completion, add_up
from ..worker.config import Loader, ResolvedJob, resolve_job
from ..worker.loading import load_rewriter

log = logging.getLogger(__name__)

PLAIN = "none"
_MOST_ROWS_IN_FLIGHT = 65536

Setting = tuple[str, int]  # a speculation's label, and the rows in flight


@dataclass(frozen=True)
class BenchPlan:
    speculations: dict[str, Speculation]  # by label, plain decoding first
    batch_sizes: tuple[int, ...]  # empty: what the job would use
    repeats: int


class Run(NamedTuple):
    """The sample, rewritten once with one setting."""

    seconds: float
    completions: list[Completion]
    stats: BackendStats

    @property
    def tokens_per_second(self) -> float:
        return sum(done.output_tokens for done in self.completions) / self.seconds


class Timings(NamedTuple):
    backend: BackendInfo
    load_seconds: float
    rows: list[int]  # of the sample, that were timed: those whose rewrites are all sound
    left_out: dict[str, int]  # by status
    runs: dict[Setting, list[Run]]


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
    if job.backend.is_server:
        raise JobError(
            f"`redraft bench` compares settings of the native backend, and the job has {job.backend.name}. "
            "`redraft preview` measures a server's speed."
        )
    plan = plan_bench(job, strategies, batch_sizes, rows, repeats)
    sample = take_sample(job, rows, expected)
    speculations = list(plan.speculations.values())
    compared = tuple(entry for own in speculations for entry in own.strategies if entry.name != PLAIN)
    together = job.speculation.model_copy(update={"strategies": compared or speculations[0].strategies})
    for warning in lint_speculation(together, job.cache, is_chain=False):
        log.warning(warning)
    resolved = with_cache_version(resolve_job(job, sample.templates, speculations=speculations))
    if resolved.cache_version:
        number = resolved.cache_version.version.number
        log.info(f"Drafting from cache version {number}. If it holds these rows, it flatters them.")

    measure = partial(time_settings, resolved, load_rewriter, sample, plan)
    timings = call_once(measure, address, job.workers, resolved.weight_bytes)
    if job.cache.lookup_dynamic:  # only now, so that every setting started from the same file
        _write_back(job.cache.lookup_dynamic, timings)

    timed = [at for at in timings.rows for _ in job.rewrites]  # the row of each rewrite
    answers = None if sample.answers is None else [sample.answers[at] for at in timed]
    settings = [
        {"strategy": label, "batch_size": size, **figures(runs, timings.runs[PLAIN, size], answers)}
        for (label, size), runs in timings.runs.items()
    ]
    advice = _recommend(plan, settings, len(timed))
    return {
        "model": job.model.name,
        "device": timings.backend.device_name,
        "threads": timings.backend.threads,
        "cache_version": timings.backend.cache_version,
        "load_seconds": timings.load_seconds,
        "rows": len(timed),
        "rows_left_out": timings.left_out,
        "repeats": repeats,
        "settings": settings,
        "recommended": advice,
        "job_lines": "".join(_lines(section, keys) for section, keys in advice.items()),
    }


def plan_bench(
    job: Job,
    strategies: Sequence[str] | None,
    batch_sizes: Sequence[int] | None,
    rows: int,
    repeats: int,
) -> BenchPlan:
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


def time_settings(
    resolved: ResolvedJob, load: Loader, sample: Sample, plan: BenchPlan, resources: WorkerResources | None
) -> Timings:
    """Load the backend once, and rewrite the sample with each setting in turn."""
    log.info("Loading the model")
    started = time.perf_counter()
    job = resolved.job
    changes = {
        "workers": job.workers.model_copy(update={"batch_size": max(plan.batch_sizes, default="auto")}),
        "sampling": job.sampling.model_copy(update={"stop_loops": True}),  # to tell looping rows from the others
    }
    rewriter = load(replace(resolved, job=job.model_copy(update=changes)), resources)
    load_seconds = time.perf_counter() - started
    backend = rewriter.backend
    sizes = plan.batch_sizes or (backend.info.batch_size,)

    def run(label: str, size: int, rows: Sequence[int]) -> Run:
        backend.reconfigure(plan.speculations[label], size)
        started = time.perf_counter()
        completions = rewriter.rewrite([sample.rows[at] for at in rows], [sample.sources[at] for at in rows])
        return Run(time.perf_counter() - started, completions, backend.stats())

    # The warm-up touches the KV cache's memory, and finds the rows that loop.
    log.info("Warming up")
    first = run(list(plan.speculations)[-1], max(sizes), range(len(sample.rows))).completions
    unsound = {at: done for at, done in enumerate(first) if done.status not in SOUND}
    rows = sorted(set(range(len(sample.rows))) - {at // len(job.rewrites) for at in unsound})
    left_out = dict(Counter(done.status for done in unsound.values()))
    if not rows:
        causes = listing(dict.fromkeys(str(done.error) for done in unsound.values()), 3)
        raise RedraftError(f"No row of the sample can be timed: {causes}. Raise --rows, or mend the job.")

    runs: dict[Setting, list[Run]] = {(label, size): [] for size in sizes for label in plan.speculations}
    order = list(runs)
    for repeat in range(plan.repeats):
        for label, size in order:
            log.info(f"Repeat {repeat + 1} of {plan.repeats}: {'plain' if label == PLAIN else label}, batch {size}")
            runs[label, size].append(run(label, size, rows))
        order.reverse()  # so that a machine that drifts favours none
    return Timings(backend.info, load_seconds, rows, left_out, runs)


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
        "pauses_by_strategy": dict(runs[0].stats.pauses_by_strategy),
        "strategy_notes": dict(runs[0].stats.strategy_notes),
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


def _recommend(plan: BenchPlan, settings: Sequence[dict[str, Any]], rows: int) -> dict[str, dict[str, Any]]:
    """The job's keys for the fastest setting."""
    best = max(settings, key=lambda setting: setting["tokens_per_second"])
    size: Any = best["batch_size"] if plan.batch_sizes else "auto"
    if plan.batch_sizes and size >= rows:  # larger batches ran just the same
        size = max(plan.batch_sizes)
        log.warning(f"{rows} rows don't keep a batch of {size} full. Raise --rows to compare such sizes.")
    return {
        "speculation": {"strategies": strategy_entries(plan.speculations[best["strategy"]])},
        "workers": {"batch_size": size},
    }


def _write_back(url: str, timings: Timings) -> None:
    """Each row's output counts once, however often it was decoded. A failure must not cost the measurements."""
    from ..cache.lookup_files import add_to_lookup_file  # these import numba
    from ..ngram.passages import KnownRow, shard_passages

    completions = next(iter(timings.runs.values()))[0].completions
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
