"""The rows that a head learns from."""

import logging
import random
from collections import Counter
from collections.abc import Sequence

from ...errors import JobError, listing
from ...model.loading import Checkpoint
from ...ngram.passages import KnownRow
from ..cache.runs import FinishedRun
from .recovery import ShardRecovery
from .teacher import LONGEST_ROW

log = logging.getLogger(__name__)


def sample_rows(runs: Sequence[FinishedRun], checkpoint: Checkpoint, most: int) -> tuple[list[KnownRow], int]:
    """Rows in a fixed random order, each cut to what the teacher reads; and how many were left out on the way."""
    longest = min(LONGEST_ROW, checkpoint.max_context)
    shards, chance = [(run, shard) for run in runs for shard in sorted(run.shards)], random.Random(0)
    chance.shuffle(shards)
    rows, left_out = list[KnownRow](), Counter[str]()
    for run, shard in shards:
        if len(rows) >= most:
            break
        for row in ShardRecovery(run.shard(shard), checkpoint, left_out).rows():
            if len(row.prompt) + 1 >= longest:
                left_out[f"rows whose prompt alone fills the {longest:,} tokens that are read of a row"] += 1
            elif len(row.output) > 1:
                rows.append(row._replace(output=row.output[: longest - len(row.prompt)]))
    remarks = [f"Left out {cause} ({count:,})." for cause, count in left_out.most_common() if count]
    if not rows:
        causes = " ".join(remarks) or "That takes finished rows with an output of more than one token."
        raise JobError(f"{listing(run.url for run in runs)} has no row to learn from. {causes}")
    for remark in remarks:
        log.warning(remark)
    chance.shuffle(rows)
    return rows[:most], left_out.total()
