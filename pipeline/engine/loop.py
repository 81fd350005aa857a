"""The one decode loop. Plain decoding is an empty draft, and a prompt is tokens not yet computed."""

import logging
import time
from collections import deque
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Protocol

import numpy as np
import torch

from ..drafting.protocol import DraftPrices, Drafts
from ..drafting.stack import Chain
from ..model.step import PAGE, Step, pages_for
from ..requests import SOUND_FINISHES, FinishReason, Generation, Request
from .batch import RunningBatch
from .budget import DraftBudget, prune
from .capacity import Capacity
from .cost import StepCost, load_of
from .planning import Plan, plan_step
from .sampling import Sampler
from .scheduler import Schedule, Scheduler
from .stopping import EndRules
from .verification import Outcome, commit, verify

log = logging.getLogger(__name__)

_IS_SOUND = np.array([ending in SOUND_FINISHES for ending in FinishReason])


class Target(Protocol):
    """The model with its KV cache."""

    def forward(self, step: Step) -> torch.Tensor: ...

    def copy_pages(self, sources: np.ndarray, targets: np.ndarray) -> None: ...


class DecodeLoop:
    """Tokens in, tokens out. The target's first pages must hold `prefix`. Without a `cost`, drafts have no budget."""

    def __init__(
        self,
        target: Target,
        capacity: Capacity,
        sampler: Sampler,
        rules: EndRules,
        chain: Chain,
        cost: StepCost | None,
        prefix: Sequence[int],
        max_context: int,
    ) -> None:
        self._target, self._sampler, self._rules, self._chain, self._cost = target, sampler, rules, chain, cost
        self._budget = DraftBudget(cost) if cost else None
        self._most_rows, self._pass_tokens = capacity.rows, capacity.pass_tokens
        self.source_start = len(prefix)  # about where a prompt's document begins
        self._rows = RunningBatch(capacity.rows, chain.names)
        self._scheduler = Scheduler(capacity.rows, capacity.pages, max_context, np.array(prefix, np.int32))
        self._waiting: deque[Request] = deque()
        self.strategies, self.levels, self.notes, self.pauses = chain.names, chain.levels, chain.notes, chain.pauses
        self.longest_row = min(max_context, (capacity.pages - pages_for(len(prefix))) * PAGE)

    @property
    def busy(self) -> bool:
        return bool(self._waiting or len(self._rows.live))

    def add(self, requests: Iterable[Request]) -> None:
        for request in requests:
            assert 0 < len(request.prompt) < len(request.prompt) + request.max_new_tokens <= self.longest_row
            self._waiting.append(request)

    def clear(self) -> None:
        """Abandon all rows."""
        self._waiting.clear()
        self._retire(self._rows.live, np.zeros_like(self._rows.live))

    def step(self) -> list[Generation]:
        started = time.perf_counter()
        self._admit(started)
        schedule = self._schedule()
        drafts, authors, drafting_seconds = self._draft(schedule)
        plan = plan_step(self._rows.history, self._scheduler.block_table, schedule, drafts)
        planned = time.perf_counter()
        sampled = self._forward(plan)
        if sampled is None:
            return []
        forwarded = time.perf_counter()
        endings, added = self._commit(schedule, plan, *sampled, drafts, authors, forwarded)
        phase_seconds = planned - started, forwarded - planned, time.perf_counter() - forwarded
        self._account(plan, added, phase_seconds, drafting_seconds)
        return self._retire(schedule.slots[endings != 0], endings[endings != 0])

    def _admit(self, now: float) -> None:
        count = min(len(self._waiting), self._most_rows - len(self._rows.live))
        if count > 0:
            slots = self._rows.admit([self._waiting.popleft() for _ in range(count)], self.source_start, now)
            self._scheduler.begin(self._rows.history, slots)
            self._chain.begin(self._rows.history, slots)
            self._sampler.begin(slots)

    def _schedule(self) -> Schedule:
        schedule = self._scheduler.schedule(self._rows.history, self._rows.live, self._pass_tokens)
        if schedule.copies.size:
            self._target.copy_pages(*schedule.copies)
        return schedule

    def _draft(self, schedule: Schedule) -> tuple[Drafts, np.ndarray, float]:
        """The drafts that are to be verified, their authors, and the seconds that the strategies took."""
        history, slots = self._rows.history, schedule.slots
        # The last token before a row's limit is sampled, never computed.
        depths = (self._rows.limits[slots] - history.lengths[slots] - 1) * schedule.samples
        load = load_of(self._scheduler.block_table.computed[slots], schedule.chunks, int(schedule.samples.sum()))
        terms = self._budget.terms(load, len(slots)) if self._budget else DraftPrices()
        if not self._sampler.takes_the_best:
            terms = terms._replace(
                sample_like_target=partial(self._sampler.sample_like_target, history, self._rows.keys)
            )
        started = time.perf_counter()
        drafts, authors = self._chain.draft(history, slots, depths, terms)
        seconds = time.perf_counter() - started
        if drafts.counts.any():
            bar = (
                self._budget.least_chance(drafts, load, len(slots), terms, self._pass_tokens) if self._budget else -1.0
            )
            prune(drafts, bar, self._rules.is_end, self._pass_tokens)
            self._scheduler.reserve_drafts(history, slots, drafts.counts)
        return drafts, authors, seconds

    def _forward(self, plan: Plan) -> tuple[torch.Tensor, np.ndarray] | None:
        """The logits and their samples, or None if the step must be made again, smaller. No row has advanced."""
        try:
            logits = self._target.forward(plan.step)
            return logits, self._sampler.sample(logits, plan, self._rows.history, self._rows.keys)
        except torch.OutOfMemoryError:
            if self._pass_tokens == 1:
                raise
        self._pass_tokens = max(1, min(self._pass_tokens, len(plan.step.tokens)) // 2)
        self._most_rows = min(self._most_rows, self._pass_tokens)
        log.warning(f"Out of memory. Going on with {self._most_rows} rows and {self._pass_tokens} tokens in a pass.")
        return None

    def _commit(
        self, schedule: Schedule, plan: Plan, logits: torch.Tensor, drawn: np.ndarray, drafts: Drafts,
        authors: np.ndarray, now: float,
    ) -> tuple[np.ndarray, np.ndarray]:  # fmt: skip
        """Each row's ending, and the tokens that it gained."""
        rows, slots, computed = self._rows, schedule.slots, self._scheduler.block_table.computed
        paths = verify(plan, drawn, rows.history)
        endings = self._rules.cut(rows.history, rows.limits, slots, paths.counts)
        commit(
            slots, schedule.chunks, plan.sample_starts, paths, drafts, authors, rows.history, computed, rows.tally, now
        )
        self._chain.observe(rows.history, slots, paths.counts, Outcome(plan, schedule.chunks, paths, logits))
        return endings, paths.counts

    def _account(self, plan: Plan, added: np.ndarray, phase_seconds: Sequence[float], drafting_seconds: float) -> None:
        """Divide the step's time among its rows by their tokens, and learn from it."""
        step = plan.step
        counts = step.row_starts[1:] - step.row_starts[:-1]
        self._rows.tally.phase_seconds[plan.slots] += np.outer(counts / len(step.tokens), phase_seconds)
        if self._cost and self._budget:
            load, rows = load_of(step.row_cached, counts, len(step.sampled)), int(np.count_nonzero(added))
            self._cost.add_step(load, sum(phase_seconds) - drafting_seconds)
            self._budget.observe(rows, load.samples - rows, int(added.sum()) - rows, drafting_seconds)

    def _retire(self, slots: np.ndarray, endings: np.ndarray) -> list[Generation]:
        if not len(slots):
            return []
        self._chain.finish(self._rows.history, slots[_IS_SOUND[endings]])
        self._scheduler.release(slots)
        return self._rows.retire(slots, endings, time.perf_counter())
