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
from itertools import accumulate, islice
from typing import TYPE_CHECKING, Any, NamedTuple

from ..cluster.executor import call_workers
from ..cluster.placement import WorkerResources, request_resources
from ..cluster.start import connect
from ..config.fields import Unusable
from ..config.job import Job, load_job
from ..driver.cache_hooks import reuse_salt, with_cache_version
from ..driver.plan import lint_job
from ..errors import JobError
from ..input.sample import take_sample
from ..output.identity import decisive_settings
from ..rewrite.completion import Completion
from ..worker.config import Loader, ResolvedJob, resolve_job
from ..worker.loading import load_rewriter
from ..worker.reuse import reusable_requests
from ..worker.warning_buffer import WarningBuffer
from .estimate import Findings, Round, RowSize, estimate, row_sizes, steady_pace
from .report.examples import as_text

if TYPE_CHECKING:
    from ..rewrite.group import RequestGroup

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
    reuse_salt: bytes | None = None  # to count what a run would reuse; a preview computes its rows all the same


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
    for warning in lint_job(job):
        log.warning(warning)
    sample = take_sample(job, _MOST_TOKENIZED // len(job.rewrites), at_least=max(rows, _FEWEST_TOKENIZED))
    drawn = list(map(SampledRow, sample.rows, sample.sources))
    random.Random(0).shuffle(drawn)
    drawn, shown = _with_examples_first(drawn, rows, sample.templates.text_field)
    resolved = with_cache_version(resolve_job(job, sample.templates))
    shards = sample.total if job.workers.shard_rows == "auto" else math.ceil(sample.total / job.workers.shard_rows)

    log.info("Loading the model" + (f", then measuring for up to about {seconds:g} s" if seconds else ""))
    with connect(address) as cluster:
        request = request_resources(cluster, resolved.workers, resolved.weight_bytes, shards if seconds else 1)
        layout = request.layout
        # Workers on one machine's CPUs share its memory bus, so one alone would look too fast.
        count = 1 if address or layout.gpus >= 1 else min(layout.count, len(drawn))
        dtype = resolved.model.dtype(on_gpu=bool(layout.gpus), has_bfloat16=cluster.has_bfloat16())
        salt = reuse_salt(job, decisive_settings(job, resolved.model, dtype))
        tasks = [PreviewTask(drawn[at::count], len(drawn[at:shown:count]), seconds, salt) for at in range(count)]
        findings = call_workers(request, partial(PreviewWorker, resolved, load_rewriter), [(task,) for task in tasks])
    for warning in dict.fromkeys(warning for own in findings for warning in own.warnings):
        log.warning(warning)
    return {
        "model": job.model.name,
        "rows": _shown(tasks, findings, sample.templates.text_field, show_prompt),
        "estimate": estimate(findings, sample.total * len(job.rewrites), layout.count if seconds else None, price),
    }


def _with_examples_first(rows: list[SampledRow], count: int, text_field: str) -> tuple[list[SampledRow], int]:
    """Moves `count` rows with a usable text to the front, and says how many there are. Without any, others do."""

    def is_usable(text: Any) -> bool:
        return not isinstance(text, Unusable) and bool(as_text(text).strip())

    examples = list(islice((at for at, row in enumerate(rows) if is_usable(row.fields[text_field])), count))
    order = dict.fromkeys([*examples, *range(len(rows))])
    return [rows[at] for at in order], len(examples) or min(count, len(rows))


class PreviewWorker:
    """Tokenizes its share of the sample, and rewrites as much of it as its time allows."""

    def __init__(self, resolved: ResolvedJob, load: Loader, resources: WorkerResources | None) -> None:
        self._warnings = WarningBuffer()
        self._rewriter = load(resolved, resources)
        self._backend = self._rewriter.backend.info
        self._cache_version = resolved.cache_version
        self._rewrites = len(resolved.job.rewrites)  # of each row

    def __call__(self, task: PreviewTask) -> Findings:
        group = self._prepare(task.rows)
        reusable = reusable_requests(group.requests, task.reuse_salt, self._cache_version) if task.reuse_salt else set()
        sizes = row_sizes(group, self._backend, reusable)
        shown = islice(zip(group.rows, group.ids, strict=True), task.shown * self._rewrites)
        prompts = [self._rewriter.codec.prompt_texts(row, own.variant) for row, own in shown]
        completions, rounds = self._rewrite_in_rounds(task, sizes)
        pace = steady_pace(rounds)
        return Findings(self._backend.device_name, sizes, completions, prompts, pace, self._warnings.take())

    def _prepare(self, rows: Sequence[SampledRow]) -> "RequestGroup":
        return self._rewriter.prepare([row.fields for row in rows], [row.source for row in rows])

    def _rewrite_in_rounds(self, task: PreviewTask, sizes: list[RowSize]) -> tuple[list[Completion], list[Round]]:
        """A few rows show how many fit the time. Every row runs to its end, or short rewrites would count too often."""
        each = self._rewrites
        tokens_before = [0, *accumulate(size.own_tokens for size in sizes)][::each]  # each row of the input
        pieces_before = [0, *accumulate(size.pieces for size in sizes)][::each]
        start, stop = 0, bisect_left(pieces_before, _FIRST_PIECES)
        if not task.seconds:
            stop = max(stop, task.shown)
        completions: list[Completion] = []
        rounds: list[Round] = []
        while not rounds or min(stop, len(task.rows)) > start:
            done, timing = self._round(task.rows[start:stop], sizes[start * each : stop * each])
            completions += done
            rounds.append(timing)

            start = len(completions) // each
            stop = max(task.shown, start)
            seconds_left = task.seconds - sum(own.seconds for own in rounds[1:])
            pace = steady_pace(rounds)
            if seconds_left > task.seconds / 2 and pace.tokens and pace.seconds:
                read = tokens_before[start]
                written = sum(completion.output_tokens for completion in completions)
                affordable = seconds_left * pace.tokens / pace.seconds * read / (read + written)
                stop = max(stop, bisect_right(tokens_before, read + affordable) - 1)
        return completions, rounds

    def _round(self, rows: Sequence[SampledRow], sizes: Sequence[RowSize]) -> tuple[list[Completion], Round]:
        """Only the steps are timed, since a run tokenizes and checks on a second thread."""
        rewriter, backend = self._rewriter, self._backend
        group = self._prepare(rows)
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
    rows = []
    for task, own in zip(tasks, findings, strict=True):
        rewrites_per_row = len(own.prompts) // max(1, task.shown)
        for at, (done, prompts) in enumerate(zip(own.completions, own.prompts, strict=False)):
            row = _described(task.rows[at // rewrites_per_row], done, text_field)
            rows.append({**row, "prompts": prompts} if show_prompt else row)
    return sorted(rows, key=lambda row: (row["file"], row["row"]))


def _described(row: SampledRow, done: Completion, text_field: str) -> dict[str, Any]:
    return {
        "file": row.source[0],
        "row": row.source[1],
        **({} if done.prompt is None else {"prompt": done.prompt, "sample": done.sample}),
        "source": as_text(row.fields[text_field]),
        "output": done.text,
        **({} if done.edits is None else {"edits": [edit._asdict() for edit in done.edits]}),
        "reasoning": done.reasoning,
        "status": done.status,
        "error": done.error,
        "flags": list(done.flags),
        "prompt_tokens": done.prompt_tokens,
        "output_tokens": done.output_tokens,
    }
