"""The one decode loop. Plain decoding is an empty draft, and a prompt is tokens not yet computed."""

import logging
import time
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Protocol

import numpy as np
import torch

from ..drafting.chain import Chain
from ..drafting.protocol import Drafts
from ..model.step import PAGE, Step, pages_for
from .budget import DraftBudget, prune
from .capacity import Capacity
from .cost import StepCost, load_of
from .endings import EndRules
from .planning import Plan, plan_step
from .rows import SOUND_ENDINGS, Ending, Finished, Request, Rows
from .sampling import Sampler
from .scheduler import Schedule, Scheduler
from .verification import commit, verify

log = logging.getLogger(__name__)

_IS_SOUND = np.array([ending in SOUND_ENDINGS for ending in Ending])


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
        self._rows = Rows(capacity.rows, len(chain.names))
        self._scheduler = Scheduler(capacity.rows, capacity.pages, max_context, np.array(prefix, np.int32))
        self._waiting: deque[Request] = deque()
        self.strategies, self.levels = chain.names, chain.levels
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

    def step(self) -> list[Finished]:
        started = time.perf_counter()
        self._admit(started)
        schedule = self._schedule()
        drafts, authors = self._draft(schedule)
        plan = plan_step(self._rows.history, self._scheduler.ledger, schedule, drafts)
        planned = time.perf_counter()
        drawn = self._forward(plan)
        if drawn is None:
            return []
        forwarded = time.perf_counter()
        endings = self._commit(schedule, plan, drawn, drafts, authors, forwarded)
        self._account(plan, (planned - started, forwarded - planned, time.perf_counter() - forwarded))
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

    def _draft(self, schedule: Schedule) -> tuple[Drafts, np.ndarray]:
        history, slots = self._rows.history, schedule.slots
        # The last token before a row's limit is sampled, never computed.
        depths = (self._rows.limits[slots] - history.lengths[slots] - 1) * schedule.samples
        drafts, authors = self._chain.draft(history, slots, depths, self._budget.floor if self._budget else 0.0)
        bar = -1.0
        if self._budget:
            load = load_of(self._scheduler.ledger.computed[slots], schedule.chunks, int(schedule.samples.sum()))
            bar = self._budget.least_chance(drafts, load, len(slots), self._pass_tokens)
        if drafts.counts.any():
            prune(drafts, bar, self._rules.is_end, self._pass_tokens)
            self._scheduler.reserve_drafts(history, slots, drafts.counts)
        return drafts, authors

    def _forward(self, plan: Plan) -> np.ndarray | None:
        """The sampled tokens, or None if the step must be made again, smaller. No row has advanced by then."""
        try:
            return self._sampler.sample(self._target.forward(plan.step), plan, self._rows.history, self._rows.keys)
        except torch.OutOfMemoryError:
            if self._pass_tokens == 1:
                raise
        self._pass_tokens = max(1, min(self._pass_tokens, len(plan.step.tokens)) // 2)
        self._most_rows = min(self._most_rows, self._pass_tokens)
        log.warning(f"Out of memory. Going on with {self._most_rows} rows and {self._pass_tokens} tokens in a pass.")
        return None

    def _commit(
        self, schedule: Schedule, plan: Plan, drawn: np.ndarray, drafts: Drafts, authors: np.ndarray, now: float
    ) -> np.ndarray:
        rows, slots = self._rows, schedule.slots
        paths = verify(plan, drawn, rows.history)
        endings = self._rules.cut(rows.history, rows.limits, slots, paths.counts)
        computed = self._scheduler.ledger.computed
        commit(
            slots, schedule.chunks, plan.sample_starts, paths, drafts, authors, rows.history, computed, rows.tally, now
        )
        self._chain.observe(rows.history, slots, paths.counts)
        if self._budget:
            sampling = int(schedule.samples.sum())
            self._budget.observe(sampling, int(drafts.counts.sum()), int(paths.counts.sum()) - sampling)
        return endings

    def _account(self, plan: Plan, phase_seconds: tuple[float, float, float]) -> None:
        """Divide the step's time among its rows by their tokens, and learn from it."""
        step = plan.step
        counts = step.row_starts[1:] - step.row_starts[:-1]
        self._rows.tally.phase_seconds[plan.slots] += np.outer(counts / len(step.tokens), phase_seconds)
        if self._cost:
            self._cost.add_step(load_of(step.row_cached, counts, len(step.sampled)), sum(phase_seconds))

    def _retire(self, slots: np.ndarray, endings: np.ndarray) -> list[Finished]:
        if not len(slots):
            return []
        self._chain.finish(self._rows.history, slots[_IS_SOUND[endings]])
        self._scheduler.release(slots)
        return self._rows.retire(slots, endings, time.perf_counter())
