"""The estimate of `redraft preview`: from a sample to the whole job. Plain arithmetic."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..rewrite.completion import Completion

_NORMAL_95 = 1.96
_FEWEST_FOR_A_MARGIN = 20  # rewrites; fewer say too little about their spread


class RowSize(NamedTuple):
    """What the tokenizer alone tells of a row."""

    pieces: int  # that would run
    prompt_tokens: int
    own_tokens: int  # without the instruction, which a worker computes only once
    too_long: bool


class Pace(NamedTuple):
    tokens: int  # the rows' own prompt tokens and their output
    seconds: float  # that they would take in a batch that stays full
    draining_seconds: float  # lost while the batch empties, as it does once at a run's end


@dataclass(frozen=True)
class Findings:
    """What one worker has found."""

    device: str
    sizes: list[RowSize]  # of each row
    completions: list[Completion]  # of the first rows
    prompts: list[list[str]]  # for each piece of the shown rows
    pace: Pace
    warnings: list[str]


class Round(NamedTuple):
    """Rows that ran together to their ends."""

    step_seconds: list[float]
    tokens: int
    full_steps: float  # that these rows would need in a batch that stays full

    @property
    def seconds(self) -> float:
        return sum(self.step_seconds)


def steady_pace(rounds: Sequence[Round]) -> Pace:
    """A step costs a fixed time, for reading the weights, and more for each token. A batch that isn't full does the
    same work in more steps, so the surplus steps' fixed time is taken off. The quickest step shows that time.

    The first round is left out where there are others: it touches fresh memory, and its drafts have learnt nothing.
    """
    fixed = min((seconds for own in rounds for seconds in own.step_seconds), default=0.0)
    timed = [own for own in rounds[1:] if own.tokens] or rounds[:1]
    lost = [fixed * max(0.0, len(own.step_seconds) - own.full_steps) for own in timed]
    return Pace(sum(own.tokens for own in timed), sum(own.seconds for own in timed) - sum(lost), max(lost))


def estimate(
    findings: Sequence[Findings], rows: int, workers: int | None, price: float | None = None
) -> dict[str, Any]:
    """For a job of `rows`. Without `workers` the speed wasn't measured, and there is no time or cost."""
    sizes = [size for own in findings for size in own.sizes]
    ran = [pair for own in findings for pair in zip(own.sizes, own.completions, strict=False)]
    scale = rows / max(1, len(sizes))
    output, margin = scaled_output(
        [(size.own_tokens, done.output_tokens) for size, done in ran if size.pieces],
        [size.own_tokens for size in sizes if size.pieces],
        scale,
    )
    seconds = worker_hours = None
    if workers:
        paces = [own.pace for own in findings]
        for_a_token = sum(pace.seconds for pace in paces) / max(1, sum(pace.tokens for pace in paces))
        tokens = scale * sum(size.own_tokens for size in sizes) + output
        seconds = for_a_token * tokens / workers + max(pace.draining_seconds for pace in paces)
        worker_hours = workers * seconds / 3600
    return {
        "rows": rows,
        "rows_too_long": round(scale * sum(size.too_long for size in sizes)),
        "prompt_tokens": round(scale * sum(size.prompt_tokens for size in sizes)),
        "output_tokens": round(output),
        "output_tokens_margin": margin,
        "workers": workers,
        "device": findings[0].device,
        "hours": None if seconds is None else seconds / 3600,
        "worker_hours": worker_hours,
        "cost": None if price is None or worker_hours is None else price * worker_hours,
        "sample": {
            "rows_tokenized": len(sizes),
            "rows_rewritten": len(ran),
            "rows_by_status": dict(Counter(done.status for _, done in ran).most_common()),
            "rows_by_flag": dict(Counter(flag for _, done in ran for flag in done.flags).most_common()),
        },
    }


def scaled_output(
    rewritten: Sequence[tuple[int, int]], lengths: Sequence[int], scale: float
) -> tuple[float, int | None]:
    """The job's output tokens, and their 95% margin. `rewritten` has the tokens in and out of some of the rows whose
    `lengths` are known, each of which stands for `scale` rows.

    A line through the rewritten rows corrects for their being longer or shorter than the others.
    """
    if not rewritten:
        return 0.0, 0
    read, written = np.array(rewritten, float).T
    slope = float(np.cov(read, written, bias=True)[0, 1] / read.var()) if read.var() else math.inf
    slope = min(max(slope, 0.0), written.mean() / read.mean())  # no row gets a negative length
    rows = scale * len(lengths)
    total = float(rows * (written.mean() + slope * (np.mean(lengths) - read.mean())))
    if len(read) < _FEWEST_FOR_A_MARGIN:
        return total, 0 if len(read) >= rows else None
    from_rewriting = np.var(written - slope * read, ddof=2) * (1 / len(read) - 1 / rows)
    from_tokenizing = slope**2 * np.var(lengths) * (1 / len(lengths) - 1 / rows)
    return total, round(_NORMAL_95 * rows * math.sqrt(from_rewriting + from_tokenizing))
