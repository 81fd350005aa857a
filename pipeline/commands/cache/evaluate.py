"""`redraft cache evaluate`: replay a finished run without the model, to measure what each cache level gains."""

import logging
import time
from collections.abc import Sequence
from typing import Any

from ...cache.fetch import open_segments
from ...checkpoints.resolve import PinnedModel, pin
from ...config.job import NOWHERE, Job
from ...config.speculation import Speculation
from ...drafting.registry import make_chain
from ...drafting.replay import MIN_ACCEPT_PROB, replay
from ...errors import JobError, listing
from ...ngram.levels import Levels
from ...ngram.passages import KnownRow
from ...ngram.static import Segment
from .manage import open_store, refuse_other_tokenizers
from .runs import FinishedRun, find_runs, known_rows

log = logging.getLogger(__name__)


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
    static = None
    rows_are_in_cache = False
    if version:
        static = open_segments(store.pinned(version))
        run_ids = {run.manifest.run_id for run in runs}
        rows_are_in_cache = any(source.id in run_ids for source in version.sources)
    if rows_are_in_cache:
        log.warning("The cache holds these very rows, which flatters the static level. Set an earlier cache.version.")
    results = _replay_by_level(job, rows, static)
    return {
        "cache_version": version.number if version else None,
        "rows": len(rows),
        "output_tokens": sum(len(row.output) for row in rows),
        "rows_are_in_cache": rows_are_in_cache,
        "results": results,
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


def _first_rows(runs: Sequence[FinishedRun], model: PinnedModel, max_rows: int) -> list[KnownRow]:
    rows: list[KnownRow] = []
    for run in runs:
        for shard in sorted(run.shards):
            if len(rows) < max_rows:
                rows += [row for row in known_rows(run.shard(shard), model) if len(row.prompt)]
    if not rows:
        raise JobError(
            f"{listing(run.url for run in runs)} has no row to replay. "
            "That takes finished rows, and the prompt's columns in the output or the input still in place."
        )
    return rows[:max_rows]
