"""From timed runs to the figures of a report."""

from collections.abc import Sequence
from difflib import SequenceMatcher
from statistics import fmean, median
from typing import Any, NamedTuple

from ..output.stats import ratio
from ..rewrite.completion import Completion, add_up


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
