"""`redraft preview`: a few rewrites, and what the whole job would take."""

import logging
import math
import os
import random
import time
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple

from ..cluster.executor import call_workers
from ..cluster.placement import WorkerResources, request_resources
from ..cluster.start import connect
from ..config.job import Job, load_job
from ..driver.cache_hooks import with_cache_version
from ..errors import JobError
from ..input.sample import take_sample
from ..rewrite.completion import Completion
from ..worker.config import Loader, ResolvedJob, resolve_job
from ..worker.loading import load_rewriter
from ..worker.worker import WarningBuffer
from .estimate import Findings, Round, RowSize, estimate, steady_pace
from .report.examples import as_text

if TYPE_CHECKING:
    from ..rewrite.pieces import SplitRow

log = logging.getLogger(__name__)

_MOST_SHOWN = 1000
_MOST_TOKENIZED = 4096
_FEWEST_TOKENIZED = 64
_FIRST_PIECES = 4  # that are rewritten to learn how many more fit the time


class SampledRow(NamedTuple):
    fields: dict[str, Any]
    source: tuple[str, int]  # file name and row


@dataclass(frozen=True)
class PreviewTask:
    rows: list[SampledRow]  # in random order, so that the first so many are a fair sample too
    shown: int  # the first so many are rewritten, however long that takes
    seconds: float  # to spend on more of them


def preview_job(
    job: Job | str | os.PathLike[str],
    *,
    rows: int = 3,
    seconds: float = 60,
    price: float | None = None,
    show_prompt: bool = False,
    address: str | None = None,
) -> dict[str, Any]:
    """Rewrite `rows` from across the input, and return what `redraft preview --json` prints. Writes nothing.

    For about `seconds`, more rows are rewritten to measure the speed; 0 skips that. `price` is for a worker hour.
    """
    job = job if isinstance(job, Job) else load_job(job, None, ["output"])
    _require_valid(rows, seconds, price)
    sample = take_sample(job, _MOST_TOKENIZED, at_least=max(rows, _FEWEST_TOKENIZED))
    drawn = list(map(SampledRow, sample.rows, sample.sources))
    random.Random(0).shuffle(drawn)
    resolved = with_cache_version(resolve_job(job, sample.templates))
    shards = sample.total if job.workers.shard_rows == "auto" else math.ceil(sample.total / job.workers.shard_rows)

    log.info("Loading the model" + (f", then measuring for up to about {seconds:g} s" if seconds else ""))
    with connect(address) as cluster:
        request = request_resources(cluster, resolved.workers, resolved.weight_bytes, shards if seconds else 1)
        layout = request.layout
        # Workers on one machine's CPUs share its memory bus, so one alone would look too fast.
        count = 1 if address or layout.gpus >= 1 else min(layout.count, len(drawn))
        tasks = [PreviewTask(drawn[at::count], len(drawn[at:rows:count]), seconds) for at in range(count)]
        findings = call_workers(request, partial(PreviewWorker, resolved, load_rewriter), [(task,) for task in tasks])
    for warning in dict.fromkeys(warning for own in findings for warning in own.warnings):
        log.warning(warning)
    return {
        "model": job.model.name,
        "rows": _shown(tasks, findings, sample.templates.text_field, show_prompt),
        "estimate": estimate(findings, sample.total, layout.count if seconds else None, price),
    }


class PreviewWorker:
    """Tokenizes its share of the sample, and rewrites as much of it as its time allows."""

    def __init__(self, resolved: ResolvedJob, load: Loader, resources: WorkerResources | None) -> None:
        self._warnings = WarningBuffer()
        self._rewriter = load(resolved, resources)
        self._backend = self._rewriter.backend.info

    def __call__(self, task: PreviewTask) -> Findings:
        splitter = self._rewriter.codec.splitter
        split = splitter.split([row.fields for row in task.rows])
        sizes = [self._size(row) for row in split]
        prompts = [[splitter.prompt_text(row, piece) for piece in row.pieces] for row in split[: task.shown]]
        completions, rounds = self._rewrite_in_rounds(task, sizes)
        pace = steady_pace(rounds)
        return Findings(self._backend.device_name, sizes, completions, prompts, pace, self._warnings.take())

    def _size(self, row: "SplitRow") -> RowSize:
        lengths = [len(piece.prompt) for piece in row.pieces if not piece.refusal]
        refusals = [row.refusal, *(piece.refusal for piece in row.pieces)]
        return RowSize(
            pieces=len(lengths),
            prompt_tokens=sum(lengths),
            own_tokens=sum(max(1, length - self._backend.prefix_tokens) for length in lengths),
            too_long=any(refusal and refusal.status == "too_long" for refusal in refusals),
        )

    def _rewrite_in_rounds(self, task: PreviewTask, sizes: list[RowSize]) -> tuple[list[Completion], list[Round]]:
        """A few rows show how many fit the time. Every row runs to its end, or short rewrites would count too often."""
        tokens_before = [0, *accumulate(size.own_tokens for size in sizes)]
        stop = bisect_left(list(accumulate(size.pieces for size in sizes)), _FIRST_PIECES) + 1
        if not task.seconds:
            stop = max(stop, task.shown)
        completions: list[Completion] = []
        rounds: list[Round] = []
        while not rounds or stop > len(completions):
            start = len(completions)
            done, timing = self._round(task.rows[start:stop], sizes[start:stop])
            completions += done
            rounds.append(timing)

            stop = max(task.shown, len(completions))
            seconds_left = task.seconds - sum(own.seconds for own in rounds[1:])
            pace = steady_pace(rounds)
            if seconds_left > task.seconds / 2 and pace.tokens and pace.seconds:
                read = tokens_before[len(completions)]
                written = sum(completion.output_tokens for completion in completions)
                affordable = seconds_left * pace.tokens / pace.seconds * read / (read + written)
                stop = max(stop, bisect_right(tokens_before, read + affordable) - 1)
        return completions, rounds

    def _round(self, rows: Sequence[SampledRow], sizes: Sequence[RowSize]) -> tuple[list[Completion], Round]:
        """Only the steps are timed, since a run tokenizes and checks on a second thread."""
        rewriter, backend = self._rewriter, self._backend
        group = rewriter.prepare([row.fields for row in rows], [row.source for row in rows])
        rewriter.start(group)
        step_seconds = []
        while rewriter.busy:
            started = time.perf_counter()
            rewriter.step()
            step_seconds.append(time.perf_counter() - started)
        completions = rewriter.complete(group)

        prompt_tokens = sum(size.own_tokens for size in sizes)
        tokens = prompt_tokens + sum(completion.output_tokens for completion in completions)
        row_steps = sum(completion.steps for completion in completions)
        pieces = sum(size.pieces for size in sizes)
        in_flight = min(backend.batch_size, backend.kv_cache_tokens * pieces / max(1, tokens))
        full_steps = max(row_steps / max(1, in_flight), (prompt_tokens + row_steps) / backend.step_tokens)
        return completions, Round(step_seconds, tokens, full_steps)


def _require_valid(rows: int, seconds: float, price: float | None) -> None:
    if not isinstance(rows, int) or not 1 <= rows <= _MOST_SHOWN:
        raise JobError(
            f"--rows takes a whole number from 1 to {_MOST_SHOWN}; got {rows!r}. For more, run with --limit."
        )
    for option, value in ("--seconds", seconds), ("--price", price or 0):
        if not isinstance(value, int | float) or not 0 <= value < math.inf:
            raise JobError(f"{option} takes a number that is 0 or more; got {value!r}.")
    if price is not None and not seconds:
        raise JobError("--price needs the speed, which --seconds 0 doesn't measure. Leave out one of them.")


def _shown(
    tasks: Sequence[PreviewTask], findings: Sequence[Findings], text_field: str, show_prompt: bool
) -> list[dict[str, Any]]:
    rows = [
        {
            "file": row.source[0],
            "row": row.source[1],
            "source": as_text(row.fields[text_field]),
            "output": done.text,
            **({} if done.edits is None else {"edits": [edit._asdict() for edit in done.edits]}),
            "reasoning": done.reasoning,
            "status": done.status,
            "error": done.error,
            "flags": list(done.flags),
            "prompt_tokens": done.prompt_tokens,
            "output_tokens": done.output_tokens,
            **({"prompts": prompts} if show_prompt else {}),
        }
        for task, own in zip(tasks, findings, strict=True)
        for row, done, prompts in zip(task.rows, own.completions, own.prompts, strict=False)
    ]
    return sorted(rows, key=lambda row: (row["file"], row["row"]))
