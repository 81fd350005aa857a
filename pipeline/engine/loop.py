"""The decode loop: continuous batching with chunked prefill and speculative decoding.

There are no phases. A prompt chunk, a decode token and a draft are all tokens not yet computed, and they share one
forward pass. Plain decoding is speculative decoding with an empty draft.
"""

import logging
import time
from collections import deque
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import torch

from ..drafting.chain import Chain
from ..drafting.protocol import DraftPrices, Drafts
from ..model.step import PAGE, Step
from ..requests import SOUND_FINISHES, FinishReason, Generation, Request
from .backoff import MemoryBackoff
from .batch import RunningBatch
from .budget import DraftBudget, DraftCut, prune
from .capacity import Capacity
from .constraint import Constraint
from .cost import StepCost, step_size
from .keep_bias import KeepBias
from .planning import Plan, plan_step
from .sampling import Sampler
from .scheduler import Schedule, Scheduler
from .stopping import StoppingCriteria
from .verification import VerifiedPass, commit, verify

log = logging.getLogger(__name__)

_IS_SOUND = np.array([reason in SOUND_FINISHES for reason in FinishReason])
_RUNNING = int(FinishReason.RUNNING)  # numpy compares with a plain integer faster
_NOT_A_NUMBER = int(FinishReason.NOT_A_NUMBER)


class Target(Protocol):
    """The job's model with its KV cache."""

    def forward(self, step: Step) -> torch.Tensor: ...

    def copy_pages(self, sources: np.ndarray, targets: np.ndarray) -> None: ...


class _Proposal(NamedTuple):
    """The drafts that are to be verified in a step."""

    drafts: Drafts
    strategy_ids: np.ndarray  # [rows] the strategy that drafted each
    seconds: float  # that the strategies took


class DecodeLoop:
    """Tokens in, tokens out. Without a `cost`, drafts have no budget, and savings aren't estimated.

    `source_start` is about where a prompt's document begins.
    """

    def __init__(
        self,
        target: Target,
        capacity: Capacity,
        sampler: Sampler,
        stopping: StoppingCriteria,
        chain: Chain,
        cost: StepCost | None,
        source_start: int,
        max_context: int,
        keep_bias: KeepBias | None = None,
        constraint: Constraint | None = None,
        *,
        has_budget: bool = True,
    ) -> None:
        self._target = target
        self._sampler = sampler
        self._keep_bias = keep_bias
        self._constraint = constraint
        self._stopping = stopping
        self._chain = chain
        self._cost = cost
        self._budget = DraftBudget(cost) if cost and has_budget else None
        self._max_rows = capacity.rows
        self._pass_tokens = capacity.pass_tokens
        self._max_samples = capacity.samples
        self._backoff = MemoryBackoff(capacity.pass_tokens)
        self._has_warned_of_drafting = False
        self._waiting: deque[Request] = deque()
        self._rows = RunningBatch(capacity.rows, chain.names)
        self._new_scheduler = partial(Scheduler, capacity.rows, capacity.pages, max_context, capacity.idle_pages)
        self._scheduler = self._new_scheduler()

        self.source_start = source_start
        self.longest_row = min(max_context, capacity.pages * PAGE)
        self.strategies = chain.names
        self.levels = chain.levels
        self.notes = chain.notes
        self.pauses = chain.pauses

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
        self._retire(self._rows.live, np.full_like(self._rows.live, _RUNNING))

    def forget_prefixes(self) -> None:
        """Call it, while no row runs, if anything else has written to the target's KV cache."""
        assert not len(self._rows.live)
        self._scheduler = self._new_scheduler()

    def step(self) -> list[Generation]:
        """Admit, schedule, draft, run one forward pass, and verify. Returns the rows that have finished."""
        started = time.perf_counter()
        self._admit(started)
        schedule = self._scheduler.schedule(self._rows.history, self._rows.live, self._token_limit)
        proposal = self._draft(schedule)
        plan = plan_step(self._rows.history, self._scheduler.block_table, schedule, proposal.drafts)
        planned = time.perf_counter()

        output = self._forward_and_sample(schedule, plan)
        if output is None:
            return []
        logits, drawn = output
        forwarded = time.perf_counter()

        finish_reasons, added = self._verify_and_commit(schedule, plan, proposal, logits, drawn, forwarded)
        phase_seconds = (planned - started, forwarded - planned, time.perf_counter() - forwarded)
        self._record_times(plan, added, phase_seconds, proposal)
        finished = finish_reasons != _RUNNING
        return self._retire(schedule.slots[finished], finish_reasons[finished])

    @property
    def _token_limit(self) -> int:
        return min(self._pass_tokens, self._backoff.limit)

    def _admit(self, now: float) -> None:
        count = min(len(self._waiting), min(self._max_rows, self._backoff.limit) - len(self._rows.live))
        if count > 0:
            requests = [self._waiting.popleft() for _ in range(count)]
            slots = self._rows.admit(requests, self.source_start, now)
            self._chain.begin(self._rows.history, slots)
            self._sampler.begin(slots)
            if self._keep_bias:
                self._keep_bias.begin(self._rows.history, slots, requests)
            if self._constraint:
                self._constraint.begin(self._rows.history, slots)

    def _draft(self, schedule: Schedule) -> _Proposal:
        """Ask the strategies for drafts, and prune them to what the budget and the KV cache allow."""
        history = self._rows.history
        slots = schedule.slots
        # The last token before a row's limit is sampled, never computed. A row in mid-prefill gets no draft.
        depths = (self._rows.limits[slots] - history.lengths[slots] - 1) * schedule.samples
        size = step_size(self._scheduler.block_table.computed[slots], schedule.chunks, int(schedule.samples.sum()))
        prices = self._budget.prices(size, len(slots)) if self._budget else DraftPrices()
        if not self._sampler.is_greedy:
            sample_like_target = partial(self._sampler.sample_like_target, history, self._rows.keys)
            prices = prices._replace(sample_like_target=sample_like_target)

        started = time.perf_counter()
        drafts, strategy_ids = self._chain.draft(history, slots, depths, prices)
        seconds = time.perf_counter() - started

        if drafts.counts.any():
            max_tokens = max(0, min(self._token_limit, self._max_samples - size.samples))
            cut = self._budget.cut(drafts, size, len(slots), prices, max_tokens) if self._budget else DraftCut()
            prune(drafts, cut, self._stopping.is_end, max_tokens)
            self._scheduler.reserve_drafts(history, slots, drafts.counts)
        return _Proposal(drafts, strategy_ids, seconds)

    def _forward_and_sample(self, schedule: Schedule, plan: Plan) -> tuple[torch.Tensor, np.ndarray] | None:
        """Return the logits and the tokens drawn from them.

        Out of memory, it lowers the limits and returns None. No row has advanced, so the next step tries again.
        """
        try:
            if schedule.copies.size:
                self._target.copy_pages(*schedule.copies)
            logits = self._target.forward(plan.step)
            if self._constraint:
                self._constraint.apply(logits, plan, self._rows.history)
            if self._keep_bias:
                self._keep_bias.apply(logits, plan, self._rows.history)
            drawn = self._sampler.sample(logits, plan, self._rows.history, self._rows.keys)
        except torch.OutOfMemoryError:
            if self._token_limit == 1:
                raise
            self._scheduler.cancel(schedule)
            self._backoff.note_failure(len(plan.step.tokens))
            return None
        self._backoff.note_success()
        return logits, drawn

    def _verify_and_commit(
        self, schedule: Schedule, plan: Plan, proposal: _Proposal, logits: torch.Tensor, drawn: np.ndarray, now: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Accept the draft tokens that the target drew too. Returns each row's finish reason and added tokens."""
        history = self._rows.history
        paths = verify(plan, drawn, history)
        finish_reasons = self._stopping.apply(history, self._rows.limits, schedule.slots, paths.counts)
        commit(
            schedule.slots,
            schedule.chunks,
            plan.sample_starts,
            paths,
            proposal.drafts,
            proposal.strategy_ids,
            history,
            self._scheduler.block_table.computed,
            self._rows.counters,
            now,
        )
        if self._keep_bias:
            self._keep_bias.follow(history, schedule.slots)
        self._observe(schedule.slots, paths.counts, VerifiedPass(schedule, plan, paths, logits))
        return finish_reasons, paths.counts

    def _observe(self, slots: np.ndarray, added: np.ndarray, verified: VerifiedPass) -> None:
        """The tokens are committed by now, so a strategy that runs out of memory costs only drafts."""
        try:
            self._chain.observe(self._rows.history, slots, added, verified)
        except torch.OutOfMemoryError:
            if not self._has_warned_of_drafting:
                log.warning("A strategy ran out of memory, so some rows get fewer drafts. Lower workers.kv_cache_mb.")
            self._has_warned_of_drafting = True

    def _record_times(self, plan: Plan, added: np.ndarray, phase_seconds: Sequence[float], proposal: _Proposal) -> None:
        """Divide the step's time among its rows by their tokens, and update the estimates that rest on it."""
        step = plan.step
        counts = step.row_starts[1:] - step.row_starts[:-1]
        self._rows.counters.phase_seconds[plan.slots] += np.outer(counts / len(step.tokens), phase_seconds)
        if not self._cost:
            return
        size = step_size(step.row_cached, counts, len(step.sampled))
        self._cost.add_step(size, sum(phase_seconds) - proposal.seconds)
        if self.strategies:
            saved = self._cost.saved_by_drafts(size, proposal.drafts.counts, added, proposal.seconds)
            self._rows.counters.saved_by_drafts[plan.slots] += saved
        if self._budget:
            rows = int(np.count_nonzero(added))
            self._budget.observe(rows, size.samples - rows, int(added.sum()) - rows, proposal.seconds)

    def _retire(self, slots: np.ndarray, finish_reasons: np.ndarray) -> list[Generation]:
        if not len(slots):
            return []
        if self._cost:
            counters = self._rows.counters
            shared = np.maximum(self._rows.history.prompt_lengths[slots] - counters.prefill_tokens[slots], 0)
            counters.saved_by_prefixes[slots] = self._cost.saved_by_prefixes(shared, self._pass_tokens)
        self._chain.finish(self._rows.history, slots[_IS_SOUND[finish_reasons]])
        # Within a pass, an overflow also spreads to earlier tokens, since attention's weight of 0 doesn't cancel it.
        self._scheduler.spoil(slots[finish_reasons == _NOT_A_NUMBER])
        self._scheduler.release(slots)
        return self._rows.retire(slots, finish_reasons, time.perf_counter())
