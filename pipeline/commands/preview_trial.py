"""A worker that tokenizes its share of the sample, and rewrites as much of it as its time allows."""

import time
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from ..cluster.placement import WorkerResources
from ..engine.batch import Generation
from ..engine.loop import DecodeLoop
from ..model.step import PAGE
from ..rewrite.completion import Completion
from ..rewrite.pieces import SplitRow
from ..worker.config import ResolvedJob
from ..worker.loading import load
from ..worker.worker import Warnings
from .estimate import Findings, Round, Row, Size, Task, steady_pace

_FIRST_PIECES = 4


class Trial:
    def __init__(self, setup: ResolvedJob, resources: WorkerResources) -> None:
        self._warnings, loaded = Warnings(), load(setup, resources)
        self._rewriter, self._device = loaded.rewriter, loaded.device_name
        self._loop, self._splitter = self._rewriter.new_loop(loaded.speculations[0]), self._rewriter.codec.splitter

    def __call__(self, task: Task) -> Findings:
        split = self._splitter.split([row.fields for row in task.rows])
        sizes = list(map(self._size, split))
        prompts = [[self._splitter.prompt_text(row, piece) for piece in row.pieces] for row in split[: task.shown]]
        completions, rounds = self._rewrite_in_rounds(task, sizes)
        return Findings(self._device, sizes, completions, prompts, steady_pace(rounds), self._warnings.take())

    def _size(self, row: SplitRow) -> Size:
        lengths = [len(piece.prompt) for piece in row.pieces if not piece.refusal]
        refusals = [row.refusal, *(piece.refusal for piece in row.pieces)]
        return Size(
            pieces=len(lengths),
            prompt_tokens=sum(lengths),
            own_tokens=sum(max(1, length - len(self._rewriter.prefix)) for length in lengths),
            too_long=any(refusal and refusal.status == "too_long" for refusal in refusals),
        )

    def _rewrite_in_rounds(self, task: Task, sizes: list[Size]) -> tuple[list[Completion], list[Round]]:
        """A few rows show how many fit the time. Every row runs to its end, or short rewrites would count too often."""
        ends = [0, *accumulate(size.own_tokens for size in sizes)]
        stop = bisect_left(list(accumulate(size.pieces for size in sizes)), _FIRST_PIECES) + 1
        stop = stop if task.seconds else max(stop, task.shown)
        completions: list[Completion] = []
        rounds: list[Round] = []
        while not rounds or stop > len(completions):
            start = len(completions)
            done, timing = self._round(task.rows[start:stop], sizes[start:stop])
            completions += done
            rounds.append(timing)
            stop, left = max(task.shown, len(completions)), task.seconds - sum(own.seconds for own in rounds[1:])
            if left > task.seconds / 2 and (pace := steady_pace(rounds)).tokens and pace.seconds:
                read, written = ends[len(completions)], sum(row.output_tokens for row in completions)
                affordable = left * pace.tokens / pace.seconds * read / (read + written)
                stop = max(stop, bisect_right(ends, read + affordable) - 1)
        return completions, rounds

    def _round(self, rows: Sequence[Row], sizes: Sequence[Size]) -> tuple[list[Completion], Round]:
        loop: Any = _TimedLoop(self._loop)
        completions = self._rewriter.rewrite(loop, [row.fields for row in rows], [row.source for row in rows])
        capacity = self._rewriter.capacity
        own, steps = sum(size.own_tokens for size in sizes), sum(done.steps for done in completions)
        tokens = own + sum(done.output_tokens for done in completions)
        in_flight = min(capacity.rows, capacity.pages * PAGE * sum(size.pieces for size in sizes) / max(1, tokens))
        full_steps = max(steps / max(1, in_flight), (own + steps) / capacity.pass_tokens)
        return completions, Round(loop.step_seconds, tokens, full_steps)


class _TimedLoop:
    """Only steps count: a run tokenizes and checks on a second thread."""

    def __init__(self, loop: DecodeLoop) -> None:
        self._loop = loop
        self.step_seconds: list[float] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loop, name)

    def step(self) -> list[Generation]:
        started = time.perf_counter()
        finished = self._loop.step()
        self.step_seconds.append(time.perf_counter() - started)
        return finished
