"""The estimate of `redraft preview`: from a sample to the whole job. Plain arithmetic."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..requests import BackendInfo
from ..rewrite.completion import Completion

if TYPE_CHECKING:
    from ..rewrite.group import RequestGroup

_NORMAL_95 = 1.96
_FEWEST_FOR_A_MARGIN = 20  # rewrites; fewer say too little about their spread


class RowSize(NamedTuple):
    """What the tokenizer alone tells of a row of the output."""

    pieces: int  # that would run
    prompt_tokens: int
    own_tokens: int  # without the start that it shares with other prompts, which a worker computes only once
    too_long: bool
    reused_share: float = 0.0  # of its prompt tokens


def row_sizes(group: "RequestGroup", backend: BackendInfo, reusable: Collection[int]) -> list[RowSize]:
    """`reusable` has the ids of the requests that a run wouldn't compute."""
    sizes = []
    # A prompt shares its instruction with the variant's last, and its document with the row's last rewrite.
    last_of_variant: dict[int, np.ndarray] = {}
    last_of_piece: dict[tuple[int, int], np.ndarray] = {}
    for at, (row, own) in enumerate(zip(group.rows, group.ids, strict=True)):
        requests = group.requests_of(at)
        own_tokens = 0
        for piece, request in enumerate(requests):
            prompt = request.prompt
            instruction = _shared_start(prompt, last_of_variant.get(own.variant))
            if instruction == len(prompt):  # an equal prompt is counted as reuse instead
                instruction = 0
            shared = max(backend.prefix_tokens, instruction, _shared_start(prompt, last_of_piece.get((own.row, piece))))
            own_tokens += len(prompt) if backend.name == "endpoint" else max(1, len(prompt) - shared)
            last_of_variant[own.variant] = last_of_piece[own.row, piece] = prompt
        prompt_tokens = sum(len(request.prompt) for request in requests)
        reused = sum(len(request.prompt) for request in requests if request.id in reusable)
        refusals = [row.refusal, *(piece.refusal for piece in row.pieces)]
        too_long = any(refusal and refusal.status == "too_long" for refusal in refusals)
        sizes.append(RowSize(len(requests), prompt_tokens, own_tokens, too_long, reused / max(1, prompt_tokens)))
    return sizes


def _shared_start(prompt: np.ndarray, other: np.ndarray | None) -> int:
    if other is None:
        return 0
    length = min(len(prompt), len(other))
    return int(np.append(prompt[:length] != other[:length], True).argmax())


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
    """For a job with `rows` of output. Without `workers` the speed wasn't measured, and there is no time or cost."""
    sizes = [size for own in findings for size in own.sizes]
    ran = [pair for own in findings for pair in zip(own.sizes, own.completions, strict=False)]
    scale = rows / max(1, len(sizes))
    output, margin = scaled_output(
        [(size.prompt_tokens, done.output_tokens) for size, done in ran if size.pieces],
        [size.prompt_tokens for size in sizes if size.pieces],
        scale,
    )
    prompt_tokens = scale * sum(size.prompt_tokens for size in sizes)
    own_tokens = scale * sum(size.own_tokens for size in sizes)
    reused_share = scale * sum(size.reused_share * size.prompt_tokens for size in sizes) / max(1, prompt_tokens)

    seconds = worker_hours = seconds_without_reuse = None
    if workers:
        paces = [own.pace for own in findings]
        for_a_token = sum(pace.seconds for pace in paces) / max(1, sum(pace.tokens for pace in paces))
        seconds_without_reuse = for_a_token * (own_tokens + output)
        draining_seconds = max(pace.draining_seconds for pace in paces) if reused_share < 1 else 0.0
        seconds = (1 - reused_share) * seconds_without_reuse / workers + draining_seconds
        worker_hours = workers * seconds / 3600
    cost = None if price is None or worker_hours is None else price * worker_hours

    completions = [done for _, done in ran]
    computed_share = 1 - reused_share
    accepted_share = sum(done.accepted_tokens for done in completions) / max(1, _output_tokens(completions))
    saved_tokens = {
        "reuse": reused_share * (prompt_tokens + output),
        "prefixes": computed_share * (prompt_tokens - own_tokens),
        "drafts": computed_share * output * accepted_share,
    }
    return {
        "rows": rows,
        "rows_too_long": round(scale * sum(size.too_long for size in sizes)),
        "prompt_tokens": round(prompt_tokens),
        "output_tokens": round(output),
        "output_tokens_margin": margin,
        "workers": workers,
        "device": findings[0].device,
        "hours": None if seconds is None else seconds / 3600,
        "worker_hours": worker_hours,
        "cost": cost,
        "savings": _savings(saved_tokens, completions, reused_share, seconds_without_reuse),
        "sample": {"rows_tokenized": len(sizes), "rows_rewritten": len(ran), **_outcomes(completions)},
        "variants": _by_variant(ran, worker_hours, cost),
    }


def _savings(
    tokens: dict[str, float], sample: Sequence[Completion], reused_share: float, seconds_without_reuse: float | None
) -> dict[str, dict[str, Any]]:
    """A token that a prefix or a draft saves is worth as much time as it was in the `sample`."""
    if seconds_without_reuse is None:
        return {name: {"tokens": round(count), "worker_seconds": None} for name, count in tokens.items()}
    tokens_in_sample = {
        "prefixes": sum(done.prompt_tokens - done.prefill_tokens for done in sample),
        "drafts": sum(done.accepted_tokens for done in sample),
    }
    seconds = {"reuse": reused_share * seconds_without_reuse}
    for name, count in tokens_in_sample.items():
        saved = max(0.0, sum(done.saved_seconds.get(name, 0.0) for done in sample))  # drafts may not have paid
        seconds[name] = tokens[name] * saved / max(1, count)
    return {name: {"tokens": round(count), "worker_seconds": seconds[name]} for name, count in tokens.items()}


def _by_variant(
    ran: Sequence[tuple[RowSize, Completion]], worker_hours: float | None, cost: float | None
) -> list[dict[str, Any]]:
    """Empty for a job with one rewrite. The prefill that variants share is divided by the lengths of their prompts."""
    prefill_share = sum(size.own_tokens for size, _ in ran) / max(1, sum(size.prompt_tokens for size, _ in ran))
    all_tokens = sum(size.own_tokens + done.output_tokens for size, done in ran)
    variants = []
    for name in dict.fromkeys(done.prompt for _, done in ran if done.prompt is not None):
        own = [done for _, done in ran if done.prompt == name]
        share = (prefill_share * sum(done.prompt_tokens for done in own) + _output_tokens(own)) / max(1, all_tokens)
        variants.append(
            {
                "name": name,
                "rows_rewritten": len(own),
                **_outcomes(own),
                "mean_output_tokens": _output_tokens(own) / max(1, sum(bool(done.tokens) for done in own)),
                "share_of_work": share,
                "worker_hours": worker_hours and share * worker_hours,
                "cost": cost and share * cost,
            }
        )
    return variants


def _output_tokens(completions: Sequence[Completion]) -> int:
    return sum(done.output_tokens for done in completions)


def _outcomes(completions: Sequence[Completion]) -> dict[str, dict[str, int]]:
    return {
        "rows_by_status": dict(Counter(done.status for done in completions).most_common()),
        "rows_by_flag": dict(Counter(flag for done in completions for flag in done.flags).most_common()),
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
