"""`redraft cache evaluate`: what each level would have given on a finished run, without the model."""

import logging
import time
from collections.abc import Sequence
from typing import Any

from ...cache.fetch import open_segments
from ...checkpoints.resolve import PinnedModel, pin
from ...config.job import NOWHERE, Job
from ...config.speculation import Speculation
from ...drafting.registry import make_chain
from ...drafting.replay import LEAST_CHANCE, replay
from ...errors import JobError, listing
from ...ngram.levels import Levels
from ...ngram.passages import KnownRow
from .access import open_store, refuse_other_tokenizers
from .runs import FinishedRun, find_runs, known_rows

log = logging.getLogger(__name__)


def evaluate(job: Job, outputs: Sequence[str], most_rows: int) -> dict[str, Any]:
    if not outputs and job.output.path == NOWHERE:
        raise JobError("Name a finished run to replay with --from OUTPUT.")
    runs = find_runs(outputs or [job.output.path])
    store, model = open_store(job) if job.cache.url else (None, pin(job.model))
    version = store.chosen() if store else None
    if store and not version:
        refuse_other_tokenizers(store)
    started, rows = time.perf_counter(), _first_rows(runs, model, most_rows)
    static = open_segments(store.pinned(version)) if store and version else None
    seen = {source.id for source in version.sources} & {run.manifest.run_id for run in runs} if version else None
    if seen:
        log.warning("The cache holds these very rows, which flatters the static level. Set an earlier cache.version.")
    results = []
    lookups = [entry for entry in job.speculation.chain() if not entry.parts()[0].model]  # a replay runs no model
    for strategy in lookups or Speculation().chain():
        levels = {"context": Levels(0), "dynamic": Levels(job.cache.dynamic_mb)}
        levels |= {} if static is None else {"static": Levels(job.cache.dynamic_mb, static)}
        for count, own in enumerate(levels.values(), 1):
            chain = make_chain(Speculation(strategies=(strategy,)), 1, own)
            result = replay(chain, rows, LEAST_CHANCE if strategy.p_min is None else strategy.p_min)
            results.append(
                {
                    "strategy": chain.names[0],
                    "levels": list(levels)[:count],
                    "tokens_per_step": result.tokens_per_step,
                    "drafted_by_level": result.drafted,
                    "accepted_by_level": result.accepted,
                }
            )
    return {
        "cache_version": version.number if version else None,
        "rows": len(rows),
        "output_tokens": sum(len(row.output) for row in rows),
        "rows_are_in_cache": bool(seen),
        "results": results,
        "seconds": time.perf_counter() - started,
    }


def _first_rows(runs: Sequence[FinishedRun], model: PinnedModel, most: int) -> list[KnownRow]:
    rows: list[KnownRow] = []
    for run in runs:
        for shard in sorted(run.shards):
            if len(rows) < most:
                rows += [row for row in known_rows(run.shard(shard), model) if len(row.prompt)]
    if not rows:
        raise JobError(
            f"{listing(run.url for run in runs)} has no row to replay. "
            "That takes finished rows, and the prompt's columns in the output or the input still in place."
        )
    return rows[:most]
