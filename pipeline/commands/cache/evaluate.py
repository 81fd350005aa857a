"""`redraft cache evaluate`: replay a finished run without the model, to measure what the cache gains."""

import logging
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from ...cache.fetch import open_segments
from ...cache.versions import PinnedVersion
from ...checkpoints.resolve import PinnedModel, pin
from ...config.fields import PromptTemplates
from ...config.job import NOWHERE, Job
from ...config.speculation import Speculation
from ...drafting.registry import make_chain
from ...drafting.replay import MIN_ACCEPT_PROB, replay
from ...driver.cache_hooks import reuse_salt
from ...errors import JobError, listing
from ...model.loading import model_context
from ...ngram.levels import Levels
from ...ngram.passages import KnownRow
from ...ngram.static import Segment
from ...output.stats import ratio
from ...requests import BackendInfo
from ...rewrite.codec import RowCodec
from ...rewrite.group import RequestGroup
from ...worker.reuse import reusable_requests
from ..estimate import row_sizes
from .manage import open_store, refuse_other_tokenizers
from .runs import FinishedRun, WrittenRow, cached_tokenizer, find_runs, known_rows, written_rows

log = logging.getLogger(__name__)

_ANY_BACKEND = BackendInfo(batch_size=1, max_request_tokens=sys.maxsize, vocabulary=sys.maxsize)


def evaluate(job: Job, outputs: Sequence[str], max_rows: int) -> dict[str, Any]:
    if not outputs and job.output.path == NOWHERE:
        raise JobError("Name a finished run to replay with --from OUTPUT.")
    runs = find_runs(outputs or [job.output.path])
    version = None
    if job.cache.url:
        store, model = open_store(job)
        version = store.chosen()
        if version is None:
            refuse_other_tokenizers(store)
    else:
        model = pin(job.model, weights=False)

    started = time.perf_counter()
    rows = _first_rows(runs, model, max_rows)
    static = pinned = None
    rows_are_in_cache = False
    if version:
        pinned = store.pinned(version)
        static = open_segments(pinned)
        run_ids = {run.manifest.run_id for run in runs}
        rows_are_in_cache = any(source.id in run_ids for source in version.sources)
    if rows_are_in_cache:
        log.warning("The cache holds these very rows, which flatters it. Set an earlier cache.version.")
    results = _replay_by_level(job, rows, static) if rows else []
    return {
        "cache_version": version.number if version else None,
        "rows": len(rows),
        "output_tokens": sum(len(row.output) for row in rows),
        "rows_are_in_cache": rows_are_in_cache,
        "results": results,
        "reuse": _reuse(runs, model, pinned, max_rows),
        "seconds": time.perf_counter() - started,
    }


def _replay_by_level(job: Job, rows: Sequence[KnownRow], static: Sequence[Segment] | None) -> list[dict[str, Any]]:
    """Replay each strategy that needs no model: with the context alone, and then with one more level each time."""
    results = []
    lookups = [entry for entry in job.speculation.chain() if not entry.parts()[0].model]
    for strategy in lookups or Speculation().chain():
        levels_up_to = {"context": Levels(0), "dynamic": Levels(job.cache.dynamic_mb)}
        if static is not None:
            levels_up_to["static"] = Levels(job.cache.dynamic_mb, static)
        for count, levels in enumerate(levels_up_to.values(), 1):
            chain = make_chain(Speculation(strategies=(strategy,)), 1, levels)
            result = replay(chain, rows, MIN_ACCEPT_PROB if strategy.p_min is None else strategy.p_min)
            results.append(
                {
                    "strategy": chain.names[0],
                    "levels": list(levels_up_to)[:count],
                    "tokens_per_step": result.tokens_per_step,
                    "drafted_by_level": result.drafted,
                    "accepted_by_level": result.accepted,
                }
            )
    return results


def _reuse(
    runs: Sequence[FinishedRun], model: PinnedModel, pinned: PinnedVersion | None, max_rows: int
) -> dict[str, Any]:
    """What the runs' first rows would have reused, of the cache's results and of each other's."""
    rows = reused_rows = 0
    tokens = reused_tokens = 0.0
    for run in runs:
        written = list(islice(_written_rows(run), max_rows - rows))
        settings = run.manifest.settings[0]
        job = settings.without_later_checks(run.manifest.stored_job(run.url, {"cache.reuse": True}))
        group = _requests_of(written, job, run, model)
        salt = reuse_salt(job, settings.decisive)
        reusable = reusable_requests(group.requests, salt, pinned) if salt else set()
        for row, size in zip(written, row_sizes(group, _ANY_BACKEND, reusable), strict=True):
            own_tokens = row.stats["prompt_tokens"] + row.stats["output_tokens"]
            rows += 1
            reused_rows += size.reused_share == 1
            tokens += own_tokens
            reused_tokens += size.reused_share * own_tokens
    return {"rows": rows, "reused_rows": reused_rows, "share_of_tokens": ratio(reused_tokens, tokens)}


def _written_rows(run: FinishedRun) -> Iterator[WrittenRow]:
    return (row for shard in sorted(run.shards) for row in written_rows(run.shard(shard)) if row.fields)


def _requests_of(rows: Sequence[WrittenRow], job: Job, run: FinishedRun, model: PinnedModel) -> RequestGroup:
    """As the run made them."""
    fields = run.manifest.fields
    templates = PromptTemplates.parse(job.prompt.system, job.prompt.users_by_key, fields, fields[0])
    context = job.model.max_context
    codec = RowCodec(
        job,
        replace(templates, checked=job.checks.fields(fields)),
        cached_tokenizer(model),
        model_context(model.local_settings(weights=False)) if context == "auto" else context,
        today=run.manifest.settings[0].date,
        truncate=job.input.on_too_long == "truncate",
        sends_messages=job.backend.name == "endpoint",
    )
    chosen = [[row.variant * job.sampling.n] for row in rows]
    return codec.encode([row.fields for row in rows], [("", 0)] * len(rows), _ANY_BACKEND, chosen)


def _first_rows(runs: Sequence[FinishedRun], model: PinnedModel, max_rows: int) -> list[KnownRow]:
    rows: list[KnownRow] = []
    for run in runs:
        for shard in sorted(run.shards):
            if len(rows) < max_rows:
                rows += [row for row in known_rows(run.shard(shard), model) if len(row.prompt)]
    # A row that kept a piece's source isn't replayed, but it counts for reuse.
    if not rows and not any(any(_written_rows(run)) for run in runs):
        raise JobError(
            f"{listing(run.url for run in runs)} has no row to replay. "
            "That takes finished rows, and the prompt's columns in the output or the input still in place."
        )
    return rows[:max_rows]
